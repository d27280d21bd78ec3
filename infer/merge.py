"""The command `python -m infer.merge`."""

import dataclasses
from collections.abc import Sequence

if __name__ == "__main__":
    from pallas_kernels.shadowing import exit_if_hidden

    exit_if_hidden()

import models
from configs.command import new_folder, note, plain_errors
from configs.parse import parse
from models.checkpoint.lora import has_adapter
from models.loading import load_with_folders
from models.nn.experts import stacks
from models.nn.linear import linears


@dataclasses.dataclass(frozen=True)
class Command:
    """Adds a LoRA adapter into its base's weights, and saves a model that transformers opens.

    Args:
      model: A folder with an adapter. Or, with --adapter, the base: a hub id or a folder.
      adapter: A hub id or folder, for a base that is given as --model.
      out_dir: The folder to make. It must be new or empty.
      quantize: How the base is rounded first: int4, int8, fp8 or none. By default as in training.
        The saved weights are dense in any case.
      dtype: Of the saved weights: bfloat16, float16 or float32; auto suits the device.
    """

    model: str = ""
    adapter: str = ""
    out_dir: str = ""
    quantize: str | None = None
    dtype: str = "auto"

    def check(self) -> None:
        if not self.model or not (self.adapter or has_adapter(self.model)):
            raise ValueError(
                "give a folder with an adapter as --model, or a base as --model with --adapter"
            )


def main(arguments: Sequence[str] | None = None) -> None:
    with plain_errors():
        command = parse(Command, "merge", arguments)
        command.check()
        with new_folder(command.out_dir) as folder:
            note(f"Merging {command.adapter or command.model}")
            adapter = command.adapter or None
            model, _ = load_with_folders(
                command.model, command.dtype, command.quantize, adapter, drafting_head="if stored"
            )
            for layer in *(linears(model) | stacks(model)).values(), model.head()[1]:
                layer.make_dense()
            models.save(model, folder)


if __name__ == "__main__":
    main()
