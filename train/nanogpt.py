"""The command `python -m train.nanogpt`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

if __name__ == "__main__":
    from pallas_kernels.shadowing import exit_if_hidden

    exit_if_hidden()

from configs.command import note
from configs.parse import parse
from infer.engine.api import Engine
from train.command import start
from train.language.chats.dataset import Chats
from train.language.corpus import Corpus
from train.language.lora import Lora
from train.language.model import Model
from train.language.source import Data, files, looks_like_chats
from train.language.task import next_token_task
from train.trainer import devices
from train.trainer.checkpoints import has_weight
from train.trainer.loop import train
from train.trainer.run_folder import RunFolder
from train.trainer.settings import Run, check_range

_PROMPT_TOKENS = 16
_MOST_VALIDATED = 2**24  # Sequences.


@dataclasses.dataclass(frozen=True)
class Command(Run):
    """Trains a GPT-2 or Llama language model, or fine-tunes a pretrained one.

    Args:
      model: The model.
      data: The text or the chats.
      lora: The adapter.
      sample_tokens: How long a sample to print at the end; 0 for none.
    """

    model: Model = Model()
    data: Data = Data()
    sample_tokens: int = 500
    lora: Lora = Lora()

    def check(self) -> None:
        super().check()
        check_range(self, "", 0, 2**31, "sample_tokens")
        if self.validation_batches * self.batch_size > _MOST_VALIDATED:
            raise ValueError(
                f"validation_batches times batch_size must be at most {_MOST_VALIDATED:,}"
            )
        self.model.check()
        self.data.check()
        self.lora.check()
        if self.lora.rank and not self.model.pretrained:
            raise ValueError("lora.rank needs model.pretrained")
        if self.model.scheme and not self.lora.rank:
            raise ValueError("model.quantize needs lora.rank: quantized weights cannot be trained")


def main(arguments: Sequence[str] | None = None) -> None:
    start(Command, "nanogpt", arguments, _run)


def _run(command: Command, folder: RunFolder) -> None:
    base = command.model.pretrained
    if command.lora.rank and folder.holds(Path(base).expanduser()):
        raise ValueError(f"the adapter would replace its base, {base}: choose another --out_dir")
    data = dataclasses.replace(command.data, tokenizer=command.data.tokenizer or base)
    data = dataclasses.replace(data, format=_format(data, command.resume, folder))
    command = dataclasses.replace(
        command, data=dataclasses.replace(command.data, format=data.format)
    )
    corpus: Corpus | Chats
    if data.format == "chats":
        corpus = Chats.open(data, folder, command.model.context)
    else:
        corpus = Corpus.open(data, folder)
    # The first release trained a stored copy of a tied head apart, and such runs go on that way.
    unties = command.resume and has_weight(folder.checkpoints, "lm_head.weight")
    task = next_token_task(command, command.model, corpus, command.lora, unties)
    if isinstance(corpus, Corpus):
        task = dataclasses.replace(
            task, former_identity=lambda: {"data": Corpus.open(data, folder, True).fingerprint()}
        )
    if devices.is_first_host():
        source = data.path or data.url or "Python's standard library"
        note(f"{corpus.describe()}, from {source}")
        if isinstance(corpus, Chats):
            note(f"An example, with its trained part in ⟦ ⟧:\n{corpus.example()}")
    train(command, task, folder)
    if command.sample_tokens and devices.is_first_host():
        if isinstance(corpus, Chats):
            print(_answer(command, corpus, folder))
        else:
            print(_sample(command, corpus, folder))


def _format(data: Data, resumes: bool, folder: RunFolder) -> str:
    """Returns the data's format.

    A run that has stored none is from a release that read only text.
    """
    if data.format:
        return data.format.lower()
    if resumes:
        stored = parse(Command, "nanogpt", ["--config", str(folder.stored_settings())])
        return stored.data.format or "text"
    found = files(data, folder) if data.path and data.names_a_tokenizer else []
    return "chats" if found and all(map(looks_like_chats, found)) else "text"


def _answer(command: Command, chats: Chats, folder: RunFolder) -> str:
    """Answers the first prompt of the validation data with the exported model."""
    ids, trained = chats.sequence(chats.validation[0])
    prompt = ids[: trained.argmax()].tolist()
    engine = Engine.load(folder.model, command.dtype)
    [result] = engine.generate([prompt], max_new_tokens=command.sample_tokens)
    return chats.tokenizer.decode(prompt) + result.text


def _sample(command: Command, corpus: Corpus, folder: RunFolder) -> str:
    """Continues the start of the validation data with the exported model, as a user would."""
    engine = Engine.load(folder.model, command.dtype)
    tokenizer = corpus.tokenizer
    recalled = command.model.context // 2
    ids = corpus.validation[: min(_PROMPT_TOKENS, recalled)].tolist()
    end = len(ids) + command.sample_tokens
    while len(ids) < end:  # Each time that the context is full, it goes on from the last half.
        prompt = tokenizer.decode(ids[-recalled:])
        count = end - len(ids)
        [result] = engine.generate(prompt, max_new_tokens=count, temperature=0.8, seed=len(ids))
        ids += result.token_ids
        if result.finish_reason != "context":
            break
    return tokenizer.decode(ids)


if __name__ == "__main__":
    main()
