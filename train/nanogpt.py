"""The command `python -m train.nanogpt`."""

import dataclasses
import sys
from collections.abc import Sequence

from configs.command import implementation, plain_errors
from configs.parse import parse
from infer.engine import Engine, keep_compiled_programs
from train import devices
from train.architecture import Model
from train.corpus import Corpus, Data
from train.language import next_token_task
from train.loop import train
from train.run_folder import RunFolder
from train.settings import Run, check_range

_PROMPT_TOKENS = 16


@dataclasses.dataclass(frozen=True)
class Command(Run):
    """Trains a GPT-2 or Llama language model, or fine-tunes a pretrained one.

    Args:
      model: The model.
      data: The text.
      sample_tokens: How long a sample to print at the end, if the context allows; 0 for none.
    """

    model: Model = Model()
    data: Data = Data()
    sample_tokens: int = 256

    def check(self) -> None:
        super().check()
        check_range(self, "", 0, 2**31, "sample_tokens")
        self.model.check()
        self.data.check()


def main(arguments: Sequence[str] | None = None) -> None:
    with plain_errors():
        command = _settings(sys.argv[1:] if arguments is None else arguments)
        with implementation(command.implementation):
            _run(command)


def _settings(arguments: Sequence[str]) -> Command:
    command = parse(Command, "nanogpt", arguments)
    folder = RunFolder(command.out_dir)
    folder.check(command)
    if command.resume:  # A --config among the arguments comes later, and so wins.
        command = parse(Command, "nanogpt", ["--config", str(folder.settings), *arguments])
    command.check()
    return command


def _run(command: Command) -> None:
    devices.connect(command.hosts)
    keep_compiled_programs()
    folder, tokenizer = (
        RunFolder(command.out_dir),
        command.data.tokenizer or command.model.pretrained,
    )
    corpus = Corpus.open(dataclasses.replace(command.data, tokenizer=tokenizer), folder)
    train(command, next_token_task(command, command.model, corpus), folder)
    if command.sample_tokens and devices.is_first_host():
        print(_sample(command, corpus, folder))


def _sample(command: Command, corpus: Corpus, folder: RunFolder) -> str:
    """Continues the start of the validation data with the exported model, as a user would."""
    start = corpus.validation[: min(_PROMPT_TOKENS, command.model.context // 2)]
    prompt = corpus.tokenizer.decode(start.tolist())
    options = {"max_new_tokens": command.sample_tokens, "temperature": 0.8, "seed": command.seed}
    [result] = Engine.load(folder.model, command.dtype).generate([prompt], **options)
    return prompt + result.text


if __name__ == "__main__":
    main()
