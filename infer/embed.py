"""The command `python -m infer.embed`."""

import dataclasses
import hashlib
import itertools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

if __name__ == "__main__":
    from pallas_kernels.shadowing import exit_if_hidden

    exit_if_hidden()

from configs.command import claimed, implementation, note, plain_errors, some, track
from configs.parse import parse
from infer.data import tables, vectors
from infer.encoder.api import Encoder
from infer.encoder.inputs import checked_text

_SAME_VECTOR = 0.05  # Rounding moves a vector by less than this share of its length.


@dataclasses.dataclass(frozen=True)
class Command:
    """Writes a float32 vector for each text of a file, in order. Run it again to resume.

    Args:
      model: A Hugging Face hub id, or a folder.
      input: JSON lines, a JSON array, CSV or Parquet. A row is a string, or has --field.
      output: The .npy file to make.
      field: The key or the column that holds the text.
      prompt_name: One of the model's prompts, such as query, to put before each text.
      prompt: A text to put there instead.
      dimensions: Keeps only so many first values of each vector.
      max_tokens: Where a text is cut, in place of the model's own limit.
      dtype: bfloat16, float16 or float32; auto suits the device.
      implementation: auto, pallas (the kernels, or an error), interpret or xla.
    """

    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    input: str = ""
    output: str = ""
    field: str = "text"
    prompt_name: str = ""
    prompt: str = ""
    dimensions: int | None = None
    max_tokens: int | None = None
    dtype: str = "auto"
    implementation: str = "auto"

    def check(self) -> None:
        if not self.input or not self.output:
            raise ValueError("give the texts with --input, and the file to make with --output")
        if not Path(self.input).expanduser().is_file():
            raise ValueError(f"--input {self.input} must be a file, since it is read twice")


def main(arguments: Sequence[str] | None = None) -> None:
    with plain_errors():
        command = parse(Command, "embed", arguments)
        command.check()
        with implementation(command.implementation), claimed(command.output) as path:
            if path.exists():
                raise ValueError(f"{path} exists: choose another --output")
            _run(command, path)
        print(path)


def _run(command: Command, path: Path) -> None:
    count, digest = _survey(command)
    note(f"Loading {command.model} on {jax.devices()[0].device_kind}")
    encoder = Encoder.load(command.model, command.dtype, max_tokens=command.max_tokens)
    prompt = encoder.prompt(command.prompt_name or None, command.prompt or None)
    dimensions = command.dimensions
    _, text = next(_texts(command))
    [first] = next(encoder.stream([text], prompt=prompt, dimensions=dimensions)).vectors
    with vectors.writing(path, (count, len(first)), digest) as out:
        if kept := out.rows:
            if np.linalg.norm(out.first_row() - first) > _SAME_VECTOR * np.linalg.norm(first):
                raise ValueError(f"{path}.{digest}.partial is from other weights: remove it")
            note(f"{kept:,} texts have their vectors already")
        rows, places = itertools.tee(itertools.islice(_texts(command), kept, None))
        chunks = encoder.stream((text for _, text in rows), prompt=prompt, dimensions=dimensions)

        def written() -> Iterator[bool]:
            for chunk in chunks:
                out.append(chunk.vectors)
                yield from chunk.is_cut

        start = time.perf_counter()
        results = zip(track(written(), "Embedding", count - kept), places, strict=True)
        cut = (place for is_cut, (place, _) in results if is_cut)
        if place := next(cut, None):
            total = 1 + sum(1 for _ in cut)
            note(f"{total:,} texts were cut at {encoder.max_tokens} tokens; the first is {place}")
        note(f"{count - kept:,} texts in {time.perf_counter() - start:.1f} s")


def _survey(command: Command) -> tuple[int, str]:
    """Checks every row before any work. Returns their number, and a hash that covers the flags."""
    settings = dataclasses.replace(command, input="", output="", field="")
    digest = hashlib.blake2b(ascii(settings).encode(), digest_size=8)
    count = 0
    for _, text in track(_texts(command), "Checking the texts"):
        digest.update(text.encode() + b"\xff")  # No text has this byte.
        count += 1
    if not count:
        raise ValueError(f"{command.input} has no texts")
    return count, digest.hexdigest()


def _texts(command: Command) -> Iterator[tuple[str, str]]:
    """Yields each row's place and its text."""
    for row in tables.read(Path(command.input).expanduser()):
        with tables.blaming(row.place):
            text = row.value
            if isinstance(row.value, dict):
                keys = [key for key in row.value if key.lower() == command.field.lower()]
                if not keys:
                    given = some(list(row.value)) or "none"
                    raise ValueError(f"it has no {command.field!r}; its keys are {given:.200}")
                text = row.value[command.field if command.field in keys else keys[0]]
            checked_text(text, "the text")
        yield row.place, text


if __name__ == "__main__":
    main()
