"""Drafts from a sequence's own tokens: what followed its ending the last time that it occurred."""

import itertools
from collections.abc import Callable, Mapping

from infer.engine.device.runner import Runner
from infer.engine.scheduler import Drafts, Sequence
from infer.engine.transcript import Transcript

_SIZES = 8, 3  # Of the endings that are looked up, in this order.


class _Index:
    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}  # Where each n-gram last ended.
        self._indexed = 0

    def continuation(self, tokens: list[int]) -> int | None:
        """Where the tokens go on after an earlier copy of their ending."""
        for size in _SIZES:
            for end in range(max(self._indexed, size), len(tokens)):
                self._ends[tuple(tokens[end - size : end])] = end
        self._indexed = len(tokens)
        return next(filter(None, (self._ends.get(tuple(tokens[-n:])) for n in _SIZES)), None)


class Ngrams:
    longest = 7
    runners: tuple[Runner, ...] = ()

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._indices: dict[Sequence, _Index] = {}

    def remove(self, sequence: Sequence) -> None:
        self._indices.pop(sequence, None)

    def can_draft(self, sequence: Sequence) -> bool:
        return self._start(sequence) is not None

    def draft(
        self, transcripts: Mapping[Sequence, Transcript], count: int, _: Callable[..., None]
    ) -> Drafts:
        """A copy that reaches the sequence's end is taken to repeat."""
        return {
            each: tuple(
                itertools.islice(itertools.cycle(each.tokens[start : start + count]), count)
            )
            for each in transcripts
            if (start := self._start(each)) is not None
        }

    def _start(self, sequence: Sequence) -> int | None:
        if sequence not in self._indices:
            self._indices[sequence] = _Index()
        return self._indices[sequence].continuation(sequence.tokens)
