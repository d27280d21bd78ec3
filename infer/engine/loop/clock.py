"""The time for which the engine has been working, so that a reader's pauses do not count."""

import contextlib
import threading
import time
from collections.abc import Hashable, Iterator, Set

DRIVER = "the driving thread"


class Clock:
    """A clock that runs while anything holds it: the driving thread, or a step on the device."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders: Set[Hashable] = frozenset()
        self._before = 0.0  # The time on this clock when the holders last changed.
        self._since = 0.0  # The time on the system's clock then.

    def now(self) -> float:
        with self._lock:
            return self._before + (time.perf_counter() - self._since if self._holders else 0)

    def hold(self, holder: Hashable) -> None:
        with self._lock:
            self._set_holders(self._holders | {holder})

    def release(self, holder: Hashable) -> None:
        with self._lock:
            self._set_holders(self._holders - {holder})

    def stop(self) -> None:
        """Ends every hold, since an interrupt may have kept some from being released."""
        with self._lock:
            self._set_holders(frozenset())

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Gives up the driving thread's hold for the length of a block."""
        self.release(DRIVER)
        yield
        self.hold(DRIVER)

    def _set_holders(self, holders: Set[Hashable]) -> None:
        now = time.perf_counter()
        self._before += now - self._since if self._holders else 0
        self._holders = holders
        self._since = now
