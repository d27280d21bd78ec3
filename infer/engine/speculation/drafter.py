"""What the speculator needs from a source of drafts."""

from collections.abc import Callable, Mapping
from typing import Protocol

from infer.engine.device.packing import Program
from infer.engine.device.runner import Runner
from infer.engine.request_state import RequestState
from infer.engine.scheduler import Drafts
from infer.engine.sequence import Sequence

type Compile = Callable[[Runner, list[Program]], None]  # It does not count in requests' times.


class Drafter(Protocol):
    longest: int  # The most tokens in one draft.
    guesses_unread_tokens: bool  # Whether it can draft while a burst is still on the device.
    runners: tuple[Runner, ...]  # Any models of its own.

    def can_draft(self, sequence: Sequence) -> bool:
        """Returns whether a draft is likely, without waiting for the device."""

    def draft(
        self, requests: Mapping[Sequence, RequestState], count: int, compile_for: Compile
    ) -> Drafts:
        """Returns up to `count` tokens for each sequence that it has a guess for."""

    def remove(self, sequence: Sequence) -> None:
        """Forgets a sequence that has ended."""

    def forget(self) -> None:
        """Forgets all sequences."""
