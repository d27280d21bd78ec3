"""Decides which sequences get a draft, and backs off where drafts do not pay."""

import dataclasses
from collections.abc import Iterable, Mapping

from infer.engine.request_state import RequestState
from infer.engine.scheduler import Drafts, Scheduler
from infer.engine.sequence import Sequence
from infer.engine.speculation.drafter import Compile, Drafter

# The sizes of the steps that check drafts. Larger ones are no longer bound by reading the weights.
STEP_TOKENS = 8, 32, 64
_MOST_ROWS = 8
_MOST_GAIN = 7  # One long draft then excuses only a few bad ones.
_SHORTEST_PAUSE = 8  # Tokens.
_LONGEST_PAUSE = 512


@dataclasses.dataclass
class _Record:
    """How a sequence's drafts have fared."""

    gain: float = 1.5  # A moving average of the accepted tokens, over those that repay a check.
    pause: int = _SHORTEST_PAUSE
    resumes_at: int = 0

    def note(self, gain: float, length: int) -> None:
        self.gain += (min(gain, _MOST_GAIN) - self.gain) / 4
        if self.gain < 1:
            self.gain = 1
            self.resumes_at = length + self.pause
            self.pause = min(2 * self.pause, _LONGEST_PAUSE)
        elif self.gain > 2:
            self.pause = _SHORTEST_PAUSE


class Speculator:
    def __init__(self, drafter: Drafter, burst: int) -> None:
        """A check takes a whole call, so it costs more where a call can run a `burst` of steps."""
        self._break_even = max(burst / 2, 1)  # Accepted tokens that repay a check.
        self._records: dict[Sequence, _Record] = {}
        self.drafter = drafter

    def forget(self) -> None:
        self._records.clear()
        self.drafter.forget()

    def remove(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)
        self.drafter.remove(sequence)

    def candidates(self, scheduler: Scheduler) -> list[Sequence]:
        """Returns the sequences that may get a draft, without waiting for the device."""
        if scheduler.waiting or len(scheduler.running) > _MOST_ROWS:
            return []
        return [
            each
            for each in scheduler.running
            if each.may_draft
            and each.is_decoding
            and each.length < min(each.end - 1, scheduler.limits.context)
            and each.length >= self._records.get(each, _Record).resumes_at
            and self.drafter.can_draft(each)
        ]

    def drafts(
        self, scheduler: Scheduler, requests: Mapping[Sequence, RequestState], compile_for: Compile
    ) -> Drafts:
        """Returns drafts. All tokens must be read, unless the drafter `guesses_unread_tokens`."""
        if not (chosen := {each: requests[each] for each in self.candidates(scheduler)}):
            return {}
        known = sum(1 + each.replayed for each in scheduler.running)
        if (room := (STEP_TOKENS[-1] - known) // len(chosen)) < 1:
            return {}
        return self.drafter.draft(chosen, min(self.drafter.longest, room), compile_for)

    def note(self, checks: Iterable[tuple[Sequence, bool]]) -> None:
        """Takes each drafted token's sequence, and whether it was accepted."""
        counts: dict[Sequence, int] = {}
        for sequence, is_accepted in checks:
            counts[sequence] = counts.get(sequence, 0) + is_accepted
        for sequence, count in counts.items():
            if sequence.slot is not None:  # It is still running.
                record = self._records.setdefault(sequence, _Record())
                record.note(count / self._break_even, sequence.length)
