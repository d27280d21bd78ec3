"""Decides which of the waiting threads drives the engine.

Ctrl-C can end the main thread's work at any call, even inside a `finally` or inside the methods of
`threading.Condition`. So this uses only atomic operations, and a thread leaves twice: once at its
normal end and once in `finally`. One interrupt cannot spoil both.
"""

import queue
import threading
from collections.abc import Callable


class Turns:
    """Lets one thread at a time act, while the others sleep. Each turn is one call of an action."""

    def __init__(self) -> None:
        self._turn: dict[None, int] = {}  # It holds the acting thread, if there is one.
        self._urgent: set[int] = set()  # Threads that wait in `run_next`.
        self._wakeups: dict[int, queue.SimpleQueue[None]] = {}  # One for each waiting thread.

    def run_until(self, done: Callable[[], object], action: Callable[[], None]) -> None:
        """Takes turns at `action` until `done()`, which another thread's turns may bring about."""
        thread = threading.get_ident()
        try:
            wakeup = self._wakeups[thread] = queue.SimpleQueue()
            while not done():
                if (thread in self._urgent or not self._urgent) and self._takes_turn(thread):
                    action()
                    self._end_turn(thread)
                else:
                    wakeup.get()
            self._leave(thread)
        finally:
            self._leave(thread)

    def run_next(self, action: Callable[[], object]) -> None:
        """Runs `action` on this thread, ahead of all threads that wait in `run_until`."""
        thread = threading.get_ident()
        results: list[object] = []
        try:
            self._urgent.add(thread)
            self.run_until(lambda: results, lambda: results.append(action()))
        finally:
            self._leave(thread)

    def _takes_turn(self, thread: int) -> bool:
        return self._turn.setdefault(None, thread) == thread

    def _end_turn(self, thread: int) -> None:
        if self._turn.get(None) == thread:
            self._turn.clear()
        for other, wakeup in self._wakeups.copy().items():
            if other != thread and wakeup.empty():
                wakeup.put(None)

    def _leave(self, thread: int) -> None:
        self._wakeups.pop(thread, None)
        self._urgent.discard(thread)
        if self._turn.get(None, thread) == thread:  # Otherwise the acting thread wakes the others.
            self._end_turn(thread)
