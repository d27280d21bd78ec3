"""The command `python -m infer.classify`."""

import dataclasses
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

if __name__ == "__main__":
    from pallas_kernels.shadowing import exit_if_hidden

    exit_if_hidden()

import pallas_kernels as pk
from configs.command import implementation, note, plain_errors
from configs.parse import parse
from infer.engine.api import keep_compiled_programs
from models.vision.checkpoint import ImageCheckpoint, labels
from models.vision.layers import Classifier
from models.vision.preprocessing import read_image


@dataclasses.dataclass(frozen=True)
class Command:
    """Prints the likeliest labels of each image, with their probabilities.

    Args:
      images: Image files.
      model: A Hugging Face hub id, or a folder.
      top: How many labels to print for each image.
      batch_size: Images that are classified together.
      dtype: bfloat16, float16 or float32; auto suits the device.
      implementation: auto, pallas (the kernels, or an error), interpret or xla.
    """

    images: tuple[str, ...] = ()
    model: str = "microsoft/resnet-50"
    top: int = 5
    batch_size: int = 32
    dtype: str = "auto"
    implementation: str = "auto"

    def check(self) -> None:
        if not self.images:
            raise ValueError("give one or more image files")
        for name in "top", "batch_size":
            if (value := getattr(self, name)) < 1:
                raise ValueError(f"{name} must be at least 1, not {value}")


def main(arguments: Sequence[str] | None = None) -> None:
    with plain_errors():
        command = parse(Command, "classify", arguments, positional="images")
        command.check()
        with implementation(command.implementation):
            classified = _run(command)
    if classified < len(command.images):
        sys.exit(1)


def _run(command: Command) -> int:
    note(f"Loading {command.model} on {jax.devices()[0].device_kind}")
    keep_compiled_programs()
    checkpoint = ImageCheckpoint.open(command.model)
    preprocessing = checkpoint.preprocessing()
    names = labels(checkpoint.settings)
    model = checkpoint.read(command.dtype)
    size = min(command.batch_size, len(command.images))

    def readable() -> Iterator[tuple[str, np.ndarray]]:
        for file in command.images:
            try:
                yield file, preprocessing.pixels(read_image(Path(file).expanduser()))
            except ValueError as error:
                note(f"error: {error}")

    @jax.jit
    def classify(model: Classifier, pixels: jax.Array) -> jax.Array:
        return pk.softmax(model(preprocessing.normalized(pixels)))

    count = 0
    for batch in itertools.batched(readable(), size):
        files, pixels = zip(*batch, strict=True)
        full = np.resize(pixels, (size, *pixels[0].shape))  # One shape needs one compilation.
        for file, chances in zip(files, np.asarray(classify(model, full)), strict=False):
            print(file)
            for index in np.argsort(-chances, stable=True)[: command.top]:
                print(f"  {chances[index]:6.1%}  {names[index]}")
        count += len(files)
    return count


if __name__ == "__main__":
    main()
