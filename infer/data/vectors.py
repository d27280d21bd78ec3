"""Writes a .npy file row by row, and keeps the rows of a run that was interrupted."""

import contextlib
import glob
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from configs.command import note, some

_DTYPE = np.dtype("<f4")


class VectorFile:
    """The start of a .npy file. Its size tells how many `rows` it has."""

    def __init__(self, file: BinaryIO, shape: tuple[int, int]) -> None:
        header = io.BytesIO()
        fields = {"descr": _DTYPE.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(header, fields)
        self._file = file
        self._start = header.tell()
        self._row_bytes = shape[1] * _DTYPE.itemsize
        self.rows = max(file.seek(0, os.SEEK_END) - self._start, 0) // self._row_bytes
        file.truncate(self._start + self.rows * self._row_bytes if self.rows else 0)
        if not self.rows:
            file.write(header.getvalue())

    def first_row(self) -> np.ndarray:
        self._file.seek(self._start)
        return np.frombuffer(self._file.read(self._row_bytes), _DTYPE)

    def append(self, vectors: np.ndarray) -> None:
        self._file.write(vectors.astype(_DTYPE, copy=False).tobytes())
        self._file.flush()
        self.rows += len(vectors)


@contextlib.contextmanager
def writing(path: Path, shape: tuple[int, int], digest: str) -> Iterator[VectorFile]:
    """Gives a file that moves to `path` once it is whole.

    Until then its name has the `digest` of the input and the settings, so only the same work goes
    on in it.
    """
    partial = path.with_name(f"{path.name}.{digest}.partial")
    if others := {*path.parent.glob(f"{glob.escape(path.name)}.*.partial")} - {partial}:
        note(f"These hold unfinished work on other texts or settings: {some(sorted(others))}")
    with partial.open("a+b") as file:
        vectors = VectorFile(file, shape)
        yield vectors
    if vectors.rows != shape[0]:
        raise ValueError(f"the input changed while it was read; {partial} has the vectors so far")
    partial.rename(path)
