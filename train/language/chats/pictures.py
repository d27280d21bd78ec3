"""Holds the pictures of a set of chats, and lays out those of each batch for the tower."""

import concurrent.futures
import dataclasses
import functools
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from infer.chat.pictures import View
from infer.engine.device.picture_table import TowerSizes
from models.towers.design import Design
from models.towers.tower import Patches
from train.language.batch import BatchPictures
from train.language.chats.packing import pack

# A row's views, each with the place at which its sequence starts and the place where that ends.
type RowViews = list[tuple[View, int, int]]


class PictureFile:
    """Keeps pictures as they were encoded, in a nameless file, since they may not fit in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._readers: dict[bytes, Callable[[], bytes]] = {}

    def hold(self, key: bytes, content: bytes) -> Callable[[], bytes]:
        if key not in self._readers:
            self._readers[key] = functools.partial(self._read, len(content), self._file.tell())
            self._file.write(content)
            self._file.flush()
        return self._readers[key]

    @functools.cached_property
    def _file(self) -> Any:
        file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _read(self, size: int, start: int) -> bytes:
        return os.pread(self._file.fileno(), size, start)


@dataclasses.dataclass(frozen=True)
class TowerCalls:
    """How often the tower is called for each row of a batch, and on how many tokens."""

    design: Design
    count: int
    size: int

    @classmethod
    def fitting(cls, design: Design, rows: Sequence[RowViews]) -> "TowerCalls":
        sizes = [[view.size for view, *_ in row] for row in rows if row]
        is_cpu = jax.default_backend() == "cpu"
        together = TowerSizes.of(design.rules, design.config.merge, is_cpu).together
        size = max(max(map(max, sizes)), min(together, max(map(sum, sizes))))
        return cls(design, max(len(pack(each, size)) for each in sizes), size)

    def arrays(self, rows: Sequence[RowViews], context: int) -> BatchPictures:
        sources = np.full((len(rows), context), -1, np.int32)
        offsets = np.zeros((len(rows), context, 3), np.int32)
        calls: list[list[list[View]]] = [[[] for _ in range(self.count)] for _ in rows]
        for i, row in enumerate(rows):
            for view, first, end in row:  # They are in order, so the last view's shift stays.
                offsets[i, first + view.start : first + view.end] += view.rope_offsets()
                offsets[i, first + view.end : end] = view.shift
            for call, members in enumerate(pack([view.size for view, *_ in row], self.size)):
                done = call * self.size
                for view, first, _ in (row[member] for member in members):
                    own = range(done, done := done + view.size)
                    sources[i, first + view.start : first + view.end] = own
                    calls[i][call].append(view)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            return BatchPictures(_stacked(pool.map(self._patches, calls)), sources, offsets)

    def _patches(self, calls: list[list[View]]) -> Patches:
        """Returns the patches of one row's calls."""
        config = self.design.config
        pixels = ([view.pixels() for view in call] for call in calls)
        return _stacked(Patches.of(config, each, self.size * config.merge**2) for each in pixels)


def _stacked(parts: Iterable[Patches]) -> Patches:
    return Patches(*map(np.stack, zip(*parts, strict=True)))
