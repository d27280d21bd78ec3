"""The command `python -m train.evaluate`."""

import dataclasses
import json
import os
import sys
import tempfile
from collections.abc import Sequence

import jax

if __name__ == "__main__":
    from pallas_kernels.shadowing import exit_if_hidden

    exit_if_hidden()

from configs.command import implementation, plain_errors
from configs.parse import parse
from infer.engine.api import keep_compiled_programs
from train.language import command as training
from train.language.lora import Lora
from train.language.method import Dpo, Grpo
from train.language.model import Model
from train.language.source import Data
from train.trainer.run_folder import RunFolder
from train.trainer.step import Trainer

_ALL = 2**16  # Batches.


@dataclasses.dataclass(frozen=True)
class Command:
    """Prints, as JSON, the metrics that training's validation would give on a whole file.

    Args:
      model: A Hugging Face hub id, or a folder with a model or an adapter.
      data: Chats, pairs or prompts, in any form that training reads.
      method: sft, dpo or grpo.
      reward: For grpo, as in training. Repeat the flag for several.
      context: The most tokens in a sequence. By default as in training.
      batch_size: Rows, or answers, that are computed together. By default 8 for each device.
      template_arguments: For the chat template, such as {"enable_thinking": false}.
      dtype: bfloat16 or float32; auto suits the device.
      implementation: auto, pallas (the kernels, or an error), interpret or xla.
      dpo: For dpo. An adapter's reference is its base by default, and a model needs one.
      grpo: For grpo.
    """

    model: str = ""
    data: str = ""
    method: str = "sft"
    reward: str | tuple[str, ...] = ()
    context: int | None = None
    batch_size: int | None = None
    template_arguments: str = ""
    dtype: str = "auto"
    implementation: str = "auto"
    dpo: Dpo = Dpo()
    grpo: Grpo = Grpo()

    def as_training(self, out_dir: str) -> training.Command:
        """Returns a run that is never started, and whose validation reads all of the file."""
        if not self.model or not self.data:
            raise ValueError("give the model with --model, and the file with --data")
        model = Model(self.model).with_its_adapters_scheme()
        model.check()
        dpo = self.dpo
        if self.method.lower() == "dpo" and not dpo.reference:
            if not model.adapter:
                raise ValueError("give the model to compare with, with --dpo.reference")
            dpo = dataclasses.replace(dpo, reference=os.fspath(model.base))
        rows = self.grpo.answers if self.method.lower() == "grpo" else 8
        arguments = self.template_arguments
        run = training.Command(
            out_dir,
            steps=1,
            batch_size=self.batch_size or rows * jax.device_count(),
            validation_batches=_ALL,
            dtype=self.dtype,
            model=model,
            data=Data(self.data, validation=0, format="chats", template_arguments=arguments),
            lora=Lora.for_reading(model),
            method=self.method,
            reward=self.reward,
            dpo=dpo,
            grpo=self.grpo,
        )
        context = self.context or model.usual_chat_context(run.has_pictures())
        return dataclasses.replace(run, model=dataclasses.replace(model, context=context))


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    with plain_errors(), tempfile.TemporaryDirectory() as out_dir:
        command = parse(Command, "evaluate", arguments)
        with implementation(command.implementation):
            run = command.as_training(out_dir)
            run.check()
            run.check_reward_files(arguments)
            keep_compiled_programs()
            trainer = Trainer(run, run.task(run.open_data(RunFolder(out_dir))))
            print(json.dumps(trainer.validate(trainer.first_weights())))


if __name__ == "__main__":
    main()
