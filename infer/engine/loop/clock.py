"""The time for which the engine has been working, so that a reader's pauses do not count."""

import contextlib
import threading
import time
from collections.abc import Iterator


class Clock:
    """A clock that runs while anything holds it: the driving thread, or a step on the device."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._before = 0.0  # The time on this clock when the holders last changed.
        self._since = 0.0  # The time on the system's clock then.

    def now(self) -> float:
        with self._lock:
            return self._before + (time.perf_counter() - self._since if self._holders else 0)

    def hold(self) -> None:
        self._change_holders(1)

    def release(self) -> None:
        self._change_holders(-1)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Gives up the caller's hold for the length of a block."""
        self.release()
        try:
            yield
        finally:
            self.hold()

    def _change_holders(self, change: int) -> None:
        with self._lock:
            now = time.perf_counter()
            self._before += now - self._since if self._holders else 0
            self._holders += change
            self._since = now
