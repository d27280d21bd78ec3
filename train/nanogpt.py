"""The command `python -m train.nanogpt`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

if __name__ == "__main__":
    from pallas_kernels.shadowing import exit_if_hidden

    exit_if_hidden()

from configs.command import note
from infer.engine.api import Engine
from train.command import start
from train.language.chats.dataset import Chats
from train.language.corpus import Corpus
from train.language.lora import Lora
from train.language.model import Model
from train.language.source import Data, format_of, token_folder
from train.language.task import next_token_task
from train.trainer import devices
from train.trainer.loop import train
from train.trainer.run_folder import RunFolder
from train.trainer.settings import Run, changed, check_range

_PROMPT_TOKENS = 16
_CHAT_CONTEXT = 1024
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

    def fitting_defaults(self) -> dict[str, Any]:
        """Returns the defaults for fine-tuning, which follow the presets for it."""
        if not self.model.pretrained:
            return {}
        self.model.check()
        self.data.check()
        rate = 5e-4 if self.lora.rank else 5e-5
        optimizer = {"learning_rate": rate, "warmup_steps": 10, "weight_decay": 0}
        values = {"steps": 200, "validate_every": 20, "keep": "best", "optimizer": optimizer}
        if format_of(self.data, RunFolder(self.out_dir)) == "text":
            return values
        context = min(_CHAT_CONTEXT, self.model.pretrained_context())
        return values | {"epochs": 3, "batch_size": 4, "model": {"context": context}}

    def unused(self) -> list[str]:
        names = super().unused()
        if self.model.pretrained:
            sizes = "layers", "heads", "kv_heads", "width", "mlp_width", "experts"
            names += changed(self.model, "model.", "family", *sizes)
        if self.model.pretrained or not self.model.experts:
            names += changed(self.model, "model.", "experts_per_token")
        if self.lora.rank:
            names += changed(self.model, "model.", "tied")
        path = Path(self.data.path).expanduser()
        if self.data.path and token_folder(path):
            return names + changed(self.data, "data.", "validation", "pattern")
        is_folder = self.data.path and path.is_dir()
        return names + changed(self.data, "data.", "bits", *[] if is_folder else ["pattern"])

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
    data = dataclasses.replace(data, format=format_of(data, folder))
    command = dataclasses.replace(
        command, data=dataclasses.replace(command.data, format=data.format)
    )
    corpus: Corpus | Chats
    if data.format == "chats":
        corpus = Chats.open(data, folder, command.model.context)
    else:
        corpus = Corpus.open(data, folder)
        if data.template_arguments:
            note("data.template_arguments has no effect on text")
    task = next_token_task(command, command.model, corpus, command.lora)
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
