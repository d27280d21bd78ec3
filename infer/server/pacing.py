"""Decides which streams send an event after each step.

Sending an event holds the GIL. A launch gives the GIL up for every array of the cache that it
replaces, so it lasts until the HTTP thread has nothing left to send. If many streams sent at once,
the device would run out of work meanwhile. So they take turns, and an event then carries several
steps' tokens.
"""

import itertools
import math

from infer.engine.request_state import RequestState

_UNPACED = 48  # Up to this many streams all send after every step.
_SHARE = 0.25  # The share of the time that sending may take, when there are many more streams.
_MEMORY = 1000  # The cost of an event is a moving mean over about this many events.


class Pacer:
    """A queue of the streams that have something to send, drained as fast as sending allows.

    The engine's thread calls `note` and `take`, and the HTTP thread calls `record`.
    """

    def __init__(self) -> None:
        self.has_news = False
        self._event_seconds = 60e-6
        self._urgent: dict[RequestState, None] = {}
        self._waiting: dict[RequestState, None] = {}  # The one that has waited longest is first.
        self._begun: set[RequestState] = set()
        self._taken_at = 0.0

    def note(self, state: RequestState) -> None:
        """Notes that a request has changed. Its first token and its end never wait."""
        self.has_news = True
        if state.completion:
            self._urgent[state] = None
            self._waiting.pop(state, None)
            self._begun.discard(state)
        elif state in self._begun:
            self._waiting[state] = None
        else:
            self._urgent[state] = None
            self._begun.add(state)

    def take(self, now: float) -> list[RequestState]:
        """Returns the requests whose turn it is."""
        count = len(self._waiting)
        if count > _UNPACED:
            period = (count - _UNPACED) * self._event_seconds / _SHARE
            count = math.ceil(count * min((now - self._taken_at) / period, 1))
        due = list(itertools.islice(self._waiting, count))
        for state in due:
            del self._waiting[state]
        due += self._urgent
        self._urgent.clear()
        self._taken_at = now
        self.has_news = False
        return due

    def record(self, events: int, seconds: float) -> None:
        """Updates the mean cost of an event with the processor time that these events took."""
        total = _MEMORY * self._event_seconds + seconds
        self._event_seconds = max(total / (_MEMORY + events), 1e-6)
