"""Decides which of the waiting threads drives the engine."""

import threading
from collections.abc import Callable


class Turns:
    """Lets one thread at a time act, while the others sleep. Each turn is one call of an action."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._is_taken = False
        self._urgent = 0  # Threads that wait in `run_next`.

    def run_until(self, done: Callable[[], object], action: Callable[[], None]) -> None:
        """Takes turns at `action` until `done()`, which another thread's turns may bring about."""
        while self._take_unless(done):
            self._run(action)

    def run_next(self, action: Callable[[], None]) -> None:
        """Runs `action` on this thread, ahead of all threads that wait in `run_until`."""
        with self._changed:
            self._urgent += 1
            try:
                self._changed.wait_for(lambda: not self._is_taken)
                self._is_taken = True
            finally:
                self._urgent -= 1
                self._changed.notify_all()
        self._run(action)

    def _take_unless(self, done: Callable[[], object]) -> bool:
        with self._changed:
            while not done():
                if not self._is_taken and not self._urgent:
                    self._is_taken = True
                    return True
                self._changed.wait()
        return False

    def _run(self, action: Callable[[], None]) -> None:
        try:
            action()
        finally:
            with self._changed:
                self._is_taken = False
                self._changed.notify_all()
