"""The command `python -m infer.imagine`."""

import dataclasses
import functools
import os
import time
from collections.abc import Sequence
from pathlib import Path

import jax
from PIL import Image, PngImagePlugin

if __name__ == "__main__":
    from pallas_kernels.shadowing import exit_if_hidden

    exit_if_hidden()

from configs.command import implementation, note, plain_errors, track
from configs.parse import parse, several
from infer.images.engine import ImageEngine
from infer.images.job import Job, reference_pixels
from models.vision.preprocessing import read_image

_METADATA_VERSION = 1
_TOKEN_PIXELS = 16  # Every published model has it, so a wrong size is refused before any download.


@dataclasses.dataclass(frozen=True)
class Command:
    """Makes a picture from each prompt with FLUX.2-klein, and prints the files' names.

    Args:
      prompt: What to draw, or how to edit the image. Repeat the flag for several pictures.
      output: A PNG file. With several prompts, cat.png becomes cat-1.png, cat-2.png and so on.
      overwrite: Replace files that exist.
      store_prompt: Put the prompt and the references' names in the file, for anyone to read.
      model: A Hugging Face hub id, or a folder, in diffusers' layout.
      image: A picture to edit or to draw on. Repeat the flag for up to 8.
      height: A multiple of 16. By default that of the first image, or 1024.
      width: Likewise.
      steps: By default 4 for a distilled model, and else 50.
      guidance: For a model that is not distilled. By default 4.
      seed: Of the first picture; each further one takes the next. By default it is random.
      quantize: int8, int4 or fp8, to round the weights as they load. With +activations after an
        8-bit one, their inputs are rounded too.
      dtype: bfloat16, float16 or float32; auto suits the device.
      implementation: auto, pallas (the kernels, or an error), interpret or xla.
    """

    prompt: str | tuple[str, ...] = ()
    output: str = ""
    overwrite: bool = False
    store_prompt: bool = False
    model: str = "black-forest-labs/FLUX.2-klein-4B"
    image: str | tuple[str, ...] = ()
    height: int | None = None
    width: int | None = None
    steps: int | None = None
    guidance: float | None = None
    seed: int | None = None
    quantize: str | None = None
    dtype: str = "auto"
    implementation: str = "auto"

    @property
    def job(self) -> Job:
        return Job(self.height, self.width, self.steps, self.seed, self.guidance)

    @property
    def files(self) -> list[Path]:
        path = Path(self.output).expanduser()
        count = len(several(self.prompt))
        return (
            [path] if count == 1 else [path.with_stem(f"{path.stem}-{i + 1}") for i in range(count)]
        )

    def check(self) -> None:
        if not several(self.prompt):
            raise ValueError("say what to draw with --prompt")
        if Path(self.output).suffix.lower() != ".png":
            raise ValueError(f"--output must name a .png file, not {self.output!r}")
        self.job.check(_TOKEN_PIXELS)
        for file in self.files:
            if not os.access(file.parent, os.W_OK) or not file.parent.is_dir() or file.is_dir():
                raise OSError(f"cannot write {file}: it must be a file in a writable folder")
            if file.exists() and not self.overwrite:
                raise FileExistsError(f"{file} exists; give another --output, or --overwrite")


def main(arguments: Sequence[str] | None = None) -> None:
    with plain_errors():
        command = parse(Command, "imagine", arguments)
        command.check()
        with implementation(command.implementation):
            _run(command)


def _run(command: Command) -> None:
    images = [_reference(Path(name).expanduser()) for name in several(command.image)]
    note(f"Loading {command.model} on {jax.devices()[0].device_kind}")
    engine = ImageEngine.load(command.model, command.dtype, command.quantize)
    progress = functools.partial(track, label="Denoising")
    start = time.perf_counter()
    pictures = engine.pictures(several(command.prompt), command.job, images, None, progress)
    for file, picture in zip(command.files, pictures, strict=True):
        _save(picture, file, command)
        note(f"Seed {picture.info['seed']}, {time.perf_counter() - start:.2f} s")
        print(file, flush=True)
        start = time.perf_counter()


def _reference(file: Path) -> Image.Image:
    image = read_image(file)
    try:
        reference_pixels(image, _TOKEN_PIXELS)
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None
    return image


def _save(picture: Image.Image, file: Path, command: Command) -> None:
    """Writes the file whole or not at all.

    Its metadata names folders and references without paths.
    """
    is_local = Path(command.model).expanduser().is_dir()
    facts = {
        "pallas_kernels_format": _METADATA_VERSION,
        "model": Path(command.model).expanduser().resolve().name if is_local else command.model,
        "quantize": command.quantize,
        "image": ", ".join(Path(name).name for name in several(command.image)) or None,
    }
    metadata = PngImagePlugin.PngInfo()
    for key, value in *facts.items(), *picture.info.items():
        if value is not None and (command.store_prompt or key not in ("prompt", "image")):
            metadata.add_text(str(key), str(value))
    if file.exists() and not command.overwrite:
        raise FileExistsError(f"{file} has appeared meanwhile, and is left as it is")
    partial = file.with_name(f".{os.getpid()}.png")
    try:
        picture.save(partial, pnginfo=metadata)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
