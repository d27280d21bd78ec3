"""The command `python -m infer.perplexity`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

if __name__ == "__main__":
    from pallas_kernels.shadowing import exit_if_hidden

    exit_if_hidden()

import pallas_kernels as pk
from configs.command import implementation, note, plain_errors, track
from configs.parse import parse
from infer.engine.api import keep_compiled_programs
from infer.text.files import Reader, pieces
from infer.text.tokenizer import Tokenizer
from models.loading import load_with_folders
from models.text.base import LanguageModel
from models.text.layouts import PagedLayout
from models.text.state import pages_for

_IGNORED = -100  # A label that the loss leaves out.
_TOKENS_AT_ONCE = 2048


@dataclasses.dataclass(frozen=True)
class Command:
    """Prints a model's perplexity on a text file.

    Args:
      text: A UTF-8 file.
      model: A Hugging Face hub id, or a folder.
      window: Tokens that are scored together. By default 512, or the model's context if less.
      max_tokens: Read no more than these.
      quantize: int8, int4 or fp8, to round the weights as they load. Join activations, cache or
        head to it with +, or give those alone, to round them too.
      adapter: A LoRA adapter to put on the model: a hub id, or a folder.
      dtype: bfloat16, float16 or float32; auto suits the device.
      implementation: auto, pallas (the kernels, or an error), interpret or xla.
    """

    text: str = ""
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    window: int | None = None
    max_tokens: int | None = None
    quantize: str | None = None
    adapter: str = ""
    dtype: str = "auto"
    implementation: str = "auto"

    def check(self) -> None:
        if not self.text:
            raise ValueError("give the file to score with --text")
        for name in "window", "max_tokens":
            if (value := getattr(self, name)) is not None and not 2 <= value < 2**62:
                raise ValueError(f"{name} must be at least 2, not {value}")
        next(pieces(Path(self.text).expanduser()), "")  # A bad file should cost no loading.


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
    window = command.window or min(512, model.context)
    if window > model.context:
        raise ValueError(f"window {window} exceeds the model's context of {model.context}")
    tokens = Reader(Tokenizer.read(*folders)).tokens(
        command.text, model.vocabulary, command.max_tokens
    )
    if len(tokens) < 2:
        raise ValueError(f"{command.text} has {len(tokens)} token(s), and a score needs 2")
    note(f"{len(tokens):,} tokens, in windows of {window}")
    return _perplexity(model, tokens, min(window, len(tokens)))


def _perplexity(model: LanguageModel, tokens: np.ndarray, window: int) -> float:
    """Returns the perplexity over windows that do not overlap.

    Every token but a window's first is predicted, and all count alike.
    """
    rows = max(min(_TOKENS_AT_ONCE, len(tokens)) // window, 1)
    padded = np.pad(tokens, (0, -len(tokens) % (rows * window)), constant_values=_IGNORED)
    rounds_more = model.cache_dtype is not None or model.head()[1].is_quantized
    loss = jax.jit(_loss_as_generated if rounds_more else LanguageModel.loss)
    total = 0.0
    count = 0
    for batch in track(padded.reshape(-1, rows, window), "Scoring"):
        if predicted := int((batch[:, 1:] != _IGNORED).sum()):
            total += predicted * float(loss(model, batch[:, :-1].clip(0), batch[:, 1:]))
            count += predicted
    return float(np.exp(total / count))


def _loss_as_generated(model: LanguageModel, tokens: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns the loss through the cache and the head's own matmul, which the fused loss skips."""
    batch, seq = tokens.shape
    cache = model.new_states(batch * pages_for(seq))
    layout = PagedLayout.of_batch(model.config.state_specs, batch, seq, seq, seq)
    hidden, _ = model.extend(tokens, jax.numpy.arange(seq), cache, layout)
    return pk.cross_entropy(model.logits(hidden), labels)


if __name__ == "__main__":
    main()
