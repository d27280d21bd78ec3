"""The command `python -m infer.perplexity`."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

if __name__ == "__main__":
    from pallas_kernels.shadowing import exit_if_hidden

    exit_if_hidden()

import pallas_kernels as pk
from configs.command import implementation, note, plain_errors, track
from configs.parse import parse
from infer.chat.template import parsed_flag
from infer.data import tables
from infer.data.reader import ChatReader, looks_like_chats
from infer.data.render import Example
from infer.engine.api import keep_compiled_programs
from infer.text.files import Reader, pieces
from infer.text.tokenizer import Tokenizer
from models.loading import load_with_folders
from models.text.base import LanguageModel
from models.text.layouts import PagedLayout
from models.text.state import pages_for

_IGNORED = -100  # A label that the loss leaves out.
_TOKENS_AT_ONCE = 2048
_TEXT_WINDOW = 512
_CHAT_WINDOW = 8192

type _Batch = tuple[np.ndarray, np.ndarray]  # Tokens and their labels.


@dataclasses.dataclass(frozen=True)
class Command:
    """Prints a model's perplexity on a text, or on the answers in a file of chats.

    Args:
      text: A UTF-8 file, or chats in any form that training reads.
      model: A Hugging Face hub id, or a folder.
      window: Tokens that are scored together. By default 512 of a text and 8192 of a chat, or the
        model's context if less.
      max_tokens: Read no more than these.
      quantize: int8, int4 or fp8, to round the weights as they load. Join activations, cache or
        head to it with +, or give those alone, to round them too.
      adapter: A LoRA adapter to put on the model: a hub id, or a folder.
      dtype: bfloat16, float16 or float32; auto suits the device.
      implementation: auto, pallas (the kernels, or an error), interpret or xla.
      format: text or chats. By default chats if the file looks like them.
      template_arguments: For the chat template, such as {"enable_thinking": false}.
    """

    text: str = ""
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    window: int | None = None
    max_tokens: int | None = None
    quantize: str | None = None
    adapter: str = ""
    dtype: str = "auto"
    implementation: str = "auto"
    format: str = ""
    template_arguments: str = ""

    @property
    def file(self) -> Path:
        return Path(self.text).expanduser()

    @property
    def has_chats(self) -> bool:
        return self.format.lower() == "chats" if self.format else looks_like_chats(self.file)

    def check(self) -> None:
        if not self.text:
            raise ValueError("give the file to score with --text")
        for name in "window", "max_tokens":
            if (value := getattr(self, name)) is not None and not 2 <= value < 2**62:
                raise ValueError(f"{name} must be at least 2, not {value}")
        if self.format.lower() not in ("", "text", "chats"):
            raise ValueError(f"format must be text or chats, not {self.format!r}")
        parsed_flag("template_arguments", self.template_arguments)
        # A bad file should cost no loading.
        next(tables.read(self.file) if self.has_chats else pieces(self.file), None)
        if self.template_arguments and not self.has_chats:
            raise ValueError(f"template_arguments is for chats, and {self.text} is read as text")


def main(arguments: Sequence[str] | None = None) -> None:
    with plain_errors():
        command = parse(Command, "perplexity", arguments)
        command.check()
        with implementation(command.implementation):
            print(f"{_run(command):.4f}")


def _run(command: Command) -> float:
    note(f"Loading {command.model} on {jax.devices()[0].device_kind}")
    keep_compiled_programs()
    model, folders = load_with_folders(
        command.model, command.dtype, command.quantize, command.adapter
    )
    window = command.window or min(
        _CHAT_WINDOW if command.has_chats else _TEXT_WINDOW, model.context
    )
    if window > model.context:
        raise ValueError(f"window {window} exceeds the model's context of {model.context}")
    batches = _chat_batches if command.has_chats else _text_batches
    return _perplexity(model, batches(command, Tokenizer.read(*folders), model.vocabulary, window))


def _text_batches(
    command: Command, tokenizer: Tokenizer, vocabulary: int, window: int
) -> list[_Batch]:
    """Cuts a text into windows that do not overlap. All but a window's first token are labels."""
    tokens = Reader(tokenizer).tokens(command.text, vocabulary, command.max_tokens)
    if len(tokens) < 2:
        raise ValueError(f"{command.text} has {len(tokens)} token(s), and a score needs 2")
    note(f"{len(tokens):,} tokens, in windows of {window}")
    window = min(window, len(tokens))
    rows = max(min(_TOKENS_AT_ONCE, len(tokens)) // window, 1)
    padded = np.pad(tokens, (0, -len(tokens) % (rows * window)), constant_values=_IGNORED)
    return [(each[:, :-1].clip(0), each[:, 1:]) for each in padded.reshape(-1, rows, window)]


def _chat_batches(
    command: Command, tokenizer: Tokenizer, vocabulary: int, window: int
) -> list[_Batch]:
    """Returns the sequences that training would have, in which only the answers are labels."""
    arguments = parsed_flag("template_arguments", command.template_arguments)
    reader = ChatReader(tokenizer, arguments, window)
    sequences = list(reader.sequences([command.file], command.max_tokens))
    reader.report()
    if not sequences:
        raise ValueError(f"{command.text} has no answer within a window of {window} tokens")
    tokenizer.check_embedded(max(max(each.ids) for each in sequences), vocabulary)
    scored = sum(sum(each.trained) for each in sequences)
    counts = reader.counts
    note(f"{scored:,} tokens of answers in {counts['read']:,} chats; {counts['cut']:,} are cut")

    def width(sequence: Example) -> int:  # Few widths make few compilations.
        return min(1 << max(len(sequence.ids) - 1, 64).bit_length(), window)

    groups = itertools.groupby(sorted(sequences, key=width), width)
    return [batch for size, group in groups for batch in _padded(list(group), size)]


def _padded(sequences: list[Example], width: int) -> Iterator[_Batch]:
    rows = max(min(_TOKENS_AT_ONCE // width, len(sequences)), 1)
    for group in itertools.batched(sequences, rows):
        tokens = np.zeros((rows, width), np.int32)
        labels = np.full((rows, width), _IGNORED, np.int32)
        for row, (ids, trained, _) in enumerate(group):
            tokens[row, : len(ids)] = ids
            labels[row, : len(ids) - 1] = np.where(trained, ids, _IGNORED)[1:]
        yield tokens, labels


def _perplexity(model: LanguageModel, batches: Iterable[_Batch]) -> float:
    """Returns the perplexity, in which all labels count alike."""
    rounds_more = model.cache_dtype is not None or model.head()[1].is_quantized
    loss = jax.jit(_loss_as_generated if rounds_more else LanguageModel.loss)
    total = 0.0
    count = 0
    for tokens, labels in track(batches, "Scoring"):
        if predicted := int((labels != _IGNORED).sum()):
            total += predicted * float(loss(model, tokens, labels))
            count += predicted
    return float(np.exp(total / count))


def _loss_as_generated(model: LanguageModel, tokens: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns the loss through the cache and the head's own matmul, which the fused loss skips."""
    batch, seq = tokens.shape
    cache = model.new_states(batch * pages_for(seq), batch)
    layout = PagedLayout.of_batch(model.config.paged_specs, batch, seq, seq, seq)
    hidden, _ = model.extend(tokens, jax.numpy.arange(seq), cache, layout)
    return pk.cross_entropy(model.logits(hidden), labels)


if __name__ == "__main__":
    main()
