"""The thread that copies each step's results to the host, and then makes the next masks.

A `ThreadPoolExecutor` does not serve here. Its futures lock in Python code, so Ctrl-C can leave one
locked, and its worker then waits for ever.
"""

import queue
import threading
import weakref
from collections.abc import Callable


class Pending[T]:
    """The result of a call that the fetcher makes."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._error: Exception | None = None
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def result(self) -> T:
        """Waits for the call, and returns its value or raises its error."""
        with self._unfinished:
            if self._error:
                raise self._error
            return self._value

    def run(self) -> None:
        try:
            self._value = self._function()
        except Exception as error:
            self._error = error
        del self._function  # It may hold arrays on the device.
        self._unfinished.release()


type _Calls = queue.SimpleQueue[Pending | None]


class Fetcher:
    """Makes calls in order on a thread of its own, which ends when this is dropped or closed."""

    def __init__(self) -> None:
        self._calls: _Calls = queue.SimpleQueue()
        thread = threading.Thread(None, _work, "pallas-kernels", (self._calls,), daemon=True)
        thread.start()
        self.close = weakref.finalize(self, _stop, self._calls, thread)

    def submit[T](self, function: Callable[[], T]) -> Pending[T]:
        pending = Pending(function)
        self._calls.put(pending)
        return pending


def _work(calls: _Calls) -> None:
    for pending in iter(calls.get, None):
        assert pending
        pending.run()


def _stop(calls: _Calls, thread: threading.Thread) -> None:
    calls.put(None)
    if thread is not threading.current_thread():  # The garbage collector runs on any thread.
        thread.join()
