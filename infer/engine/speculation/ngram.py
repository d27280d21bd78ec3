"""Drafts from a sequence's own tokens: what followed its ending the last time that it occurred."""

import itertools
from collections.abc import Mapping

from infer.engine.device.runner import Runner
from infer.engine.request_state import RequestState
from infer.engine.scheduler import Drafts
from infer.engine.sequence import Sequence
from infer.engine.speculation.drafter import Compile

_SIZES = 8, 3  # The lengths of the endings that are looked up, in this order.
_LENGTHS = (24, 63), (8, 31), (0, 7)  # After a match of this many tokens, a draft has that many.
_AFTER_A_BURST = 12  # The shortest match that is checked while a burst is unread.


class _Index:
    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}  # Where each n-gram last ended.
        self._indexed = 0

    def continuation(self, tokens: list[int]) -> int | None:
        """Returns the position after an earlier copy of the tokens' ending."""
        for size in _SIZES:
            for end in range(max(self._indexed, size), len(tokens)):
                self._ends[tuple(tokens[end - size : end])] = end
        self._indexed = len(tokens)
        return next(filter(None, (self._ends.get(tuple(tokens[-n:])) for n in _SIZES)), None)


class Ngrams:
    longest = _LENGTHS[0][1]
    guesses_unread_tokens = True
    runners: tuple[Runner, ...] = ()

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._indices: dict[Sequence, _Index] = {}

    def remove(self, sequence: Sequence) -> None:
        self._indices.pop(sequence, None)

    def can_draft(self, sequence: Sequence) -> bool:
        """Asks for a longer match during a burst, which the draft must guess and would stop."""
        start = self._start(sequence)
        unread = sequence.length - len(sequence.tokens)
        return start is not None and (
            unread <= 1 or _matched(sequence.tokens, start) >= _AFTER_A_BURST
        )

    def draft(
        self, requests: Mapping[Sequence, RequestState], count: int, compile_for: Compile
    ) -> Drafts:
        """Copies what followed the match, past any unread tokens. A copy that runs out repeats."""
        drafts = {}
        for each in requests:
            if (start := self._start(each)) is not None:
                unread = each.length - len(each.tokens)
                matched = _matched(each.tokens, start) + unread
                length = min(count, next(n for least, n in _LENGTHS if matched >= least))
                copy = itertools.cycle(each.tokens[start : start + unread + length])
                drafts[each] = tuple(itertools.islice(copy, unread, unread + length))
        return drafts

    def _start(self, sequence: Sequence) -> int | None:
        if sequence not in self._indices:
            self._indices[sequence] = _Index()
        return self._indices[sequence].continuation(sequence.tokens)


def _matched(tokens: list[int], start: int) -> int:
    """Returns how many tokens before `start` equal the last ones, as far as that matters."""
    most = min(start, _LENGTHS[0][0])
    return next((i for i in range(most) if tokens[start - 1 - i] != tokens[-1 - i]), most)
