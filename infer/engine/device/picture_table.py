"""Decides what the tower encodes for a step, and where the views' embeddings lie on the device.

They stay in one table, from which the least recently used leave. A step's own are gathered into an
array along its flat axis. If its views do not fit in the table together, that takes several rounds.
"""

import collections
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from infer.chat.pictures import View
from infer.engine.scheduler import Span
from models.text.pictures import PictureRules, PictureTokens

_KEPT_TOKENS = 2**15


@dataclasses.dataclass(frozen=True)
class TowerSizes:
    rules: PictureRules
    calls: tuple[int, ...]  # The numbers of tokens for which the tower is compiled.
    together: int  # Views share a call up to this many tokens.

    @classmethod
    def of(cls, rules: PictureRules, merge: int, is_cpu: bool) -> "TowerSizes":
        # On a CPU, attention pays for the pairs of patches from different views too.
        together = (1024 if is_cpu else 8192) // merge**2
        if rules.least > 1:  # All views are about as large as the largest.
            calls = {n * rules.most for n in (2, 4, 8) if n * rules.most <= together}
        else:
            patches = (1024 * n for n in (1, 2, 3, 4, 6, 8, 16, 32))
            calls = {n // merge**2 for n in patches if n // merge**2 < rules.most}
        sizes = tuple(sorted({*calls, rules.most}))
        return cls(rules, sizes, min(together, sizes[-1]))

    @property
    def capacity(self) -> int:
        return max(_KEPT_TOKENS, self.rules.most)

    def empty_tokens(self, tokens: int) -> PictureTokens:
        """Returns the arrays of a step of this size, with no picture in it yet."""
        runs = tokens // self.rules.least if self.rules.bidirectional else 0
        shapes = (tokens, 3), (max(runs, 1), 2)
        offsets, places = (np.zeros(shape, np.int32) for shape in shapes)
        return PictureTokens(np.zeros(tokens, bool), offsets, places, None, self.rules)


class Encoding(NamedTuple):
    """One call of the tower."""

    views: list[View]
    rows: np.ndarray  # Each token's row of the table. Padding has one that is out of bounds.


class Round(NamedTuple):
    encodings: list[Encoding]
    rows: np.ndarray  # The row to gather for each of the step's tokens, or -1.


class StepPictures(NamedTuple):
    tokens: PictureTokens
    rounds: list[Round]


class Part(NamedTuple):
    """The tokens of a view that a step computes."""

    view: View
    within: np.ndarray  # Their indices in the view.
    flat: slice  # Their places on the step's flat axis.


def parts_in(spans: list[Span]) -> Iterator[Part]:
    first = 0
    for sequence, start, size, *_ in spans:
        for view in sequence.views_between(start, start + size):
            low, high = max(view.start, start), min(view.end, start + size)
            flat = slice(first + low - start, first + high - start)
            yield Part(view, np.arange(low, high) - view.start, flat)
        first += size


class PictureTable:
    def __init__(self, sizes: TowerSizes) -> None:
        self._sizes = sizes
        self.forget()

    def forget(self) -> None:
        self._held = collections.OrderedDict[bytes, np.ndarray]()  # Each view's rows, by its key.
        self._free = np.arange(self._sizes.capacity, dtype=np.int32)

    def plan(self, parts: list[Part], size: int) -> StepPictures:
        """Returns what a step of `size` tokens needs. The table counts on it being launched."""
        tokens = self._sizes.empty_tokens(size)
        for number, (view, within, flat) in enumerate(parts):
            tokens.is_picture[flat] = True
            tokens.offsets[flat] = view.rope_offsets()[within]
            if tokens.rules.bidirectional:
                tokens.runs[number] = flat.start, len(within)
        return StepPictures(tokens, [self._round(each, size) for each in self._fitting(parts)])

    def _fitting(self, parts: list[Part]) -> Iterator[list[Part]]:
        """Yields runs of parts whose views fit in the table together."""
        run: list[Part] = []
        sizes: dict[bytes, int] = {}
        for part in parts:
            own = {part.view.key: part.view.size}
            if sum((sizes | own).values()) > self._sizes.capacity:
                yield run
                run = []
                sizes = {}
            run.append(part)
            sizes |= own
        yield run

    def _round(self, parts: list[Part], size: int) -> Round:
        views = {part.view.key: part.view for part in parts}
        for key in filter(self._held.__contains__, views):
            self._held.move_to_end(key)
        calls: list[list[View]] = []
        for view in [view for key, view in views.items() if key not in self._held]:
            while len(self._free) < view.size:
                self._free = np.concatenate([self._free, self._held.popitem(last=False)[1]])
            self._held[view.key] = self._free[: view.size].copy()
            self._free = self._free[view.size :]
            if calls and sum(each.size for each in calls[-1]) + view.size <= self._sizes.together:
                calls[-1].append(view)
            else:
                calls.append([view])
        rows = np.full(size, -1, np.int32)
        for view, within, flat in parts:
            rows[flat] = self._held[view.key][within]
        return Round(list(map(self._encoding, calls)), rows)

    def _encoding(self, views: list[View]) -> Encoding:
        rows = np.concatenate([self._held[view.key] for view in views])
        padding = next(n for n in self._sizes.calls if n >= len(rows)) - len(rows)
        return Encoding(views, np.pad(rows, (0, padding), constant_values=self._sizes.capacity))
