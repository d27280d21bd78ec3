"""Keeps the page tables on the device up to date, by sending only what has changed.

The tables of all pools lie side by side in one matrix, with a row for each slot. For a long context
that is megabytes, of which a step changes a few entries.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from infer.engine.device.programs import TableChanges
from infer.engine.limits import Limits


class PageTables:
    """The matrix as the device will have it once every packed step has run."""

    def __init__(self, limits: Limits) -> None:
        self.widths = tuple(map(limits.most_pages, limits.pools))
        self.shape = limits.rows, sum(self.widths)
        self._matrix = np.zeros(self.shape, np.int32)
        self._is_on_device = False

    def forget(self) -> None:
        """Notes that the device has lost its matrix, or that a packed step will not run."""
        self._is_on_device = False

    def update(
        self, slots: np.ndarray, tables: Sequence[np.ndarray], out: TableChanges
    ) -> np.ndarray | None:
        """Takes the start of the slots' rows in each pool, and writes the changes to `out`.

        If they do not fit there, it returns the whole matrix, which must be sent instead.
        """
        out.places[:] = self._matrix.size  # This is out of bounds, so it changes nothing.
        count = 0
        for first, table in zip(itertools.accumulate(self.widths, initial=0), tables, strict=False):
            rows, columns = np.nonzero(self._matrix[slots, first : first + table.shape[1]] != table)
            places = slots[rows] * self.shape[1] + first + columns
            self._matrix.flat[places] = pages = table[rows, columns]
            count += len(places)
            if count <= len(out.places):
                out.places[count - len(places) : count] = places
                out.pages[count - len(places) : count] = pages
        if self._is_on_device and count <= len(out.places):
            return None
        self._is_on_device = True
        return self._matrix.copy()
