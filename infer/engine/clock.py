"""The time for which the engine has been working, so that a reader's pauses do not count."""

import threading
import time


class Clock:
    """Runs while anything holds it: a thread that drives the engine, or a step on the device."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders, self._before, self._since = 0, 0.0, 0.0

    def now(self) -> float:
        with self._lock:
            return self._before + (time.perf_counter() - self._since if self._holders else 0)

    def hold(self, change: int = 1) -> None:
        with self._lock:
            now = time.perf_counter()
            self._before += now - self._since if self._holders else 0
            self._holders, self._since = self._holders + change, now

    def release(self) -> None:
        self.hold(-1)
