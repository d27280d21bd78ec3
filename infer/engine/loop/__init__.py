"""Runs the steps for all requests.

There is no background thread that generates. A thread that waits for tokens drives the engine for
everyone, one step at a time, and the others sleep. So JAX's per-thread settings apply as they do to
any other call, and errors and Ctrl-C reach a caller.

An error in a request's own work, or in a program that only some requests need, ends just those
requests. Any other error reaches the driving thread, and the requests go on from a cleared cache.
Ctrl-C can come at any point, so no handler is trusted with that: a turn that did not reach its end
leaves a mark, and the next turn recovers first.
"""

import collections
import functools
from collections.abc import Callable, Iterable

import jax

from infer.engine.device.runner import FollowUpError, Runner
from infer.engine.loop.clock import DRIVER, Clock
from infer.engine.loop.fetcher import Fetcher
from infer.engine.loop.pipeline import Pipeline
from infer.engine.loop.roster import Roster
from infer.engine.loop.turns import Turns
from infer.engine.request_state import RequestState
from infer.engine.speculation.speculator import Speculator


class Loop:
    def __init__(self, runner: Runner, speculator: Speculator | None = None) -> None:
        self.runner = runner
        self.speculator = speculator
        self.roster = Roster(runner.limits, runner.ropes, speculator)
        self._runners = runner, *(speculator.drafter.runners if speculator else ())
        self._clock = Clock()
        self._turns = Turns()
        self._inbox = collections.deque[Callable[[], None]]()  # Only the driver takes from it.
        # It copies each step's results as soon as they exist, even if no reader is waiting.
        self._fetcher = Fetcher()
        self._pipeline = self._new_pipeline()
        self._needs_recovery = False
        self._is_closed = False

    @property
    def is_idle(self) -> bool:
        has_work = self._inbox or self.roster.requests or self._needs_recovery
        return not has_work and self._pipeline.is_empty

    def check_open(self) -> None:
        if self._is_closed:
            raise ValueError("this engine is closed")

    def submit(self, requests: list[RequestState]) -> None:
        self.check_open()
        roster = self.roster  # The inbox must not hold the loop, or only a collection frees it.
        clock = self._clock
        for request in requests:
            request.begin(clock.now())
        self._inbox.append(lambda: roster.add(requests, clock.now()))

    def cancel(self, requests: Iterable[RequestState]) -> None:
        """Ends the requests before the next step. It takes no lock, so a finalizer may call it."""
        unfinished = [each for each in requests if not each.completion]
        self._inbox.extend([functools.partial(self.roster.cancel, each) for each in unfinished])

    def run_until(self, done: Callable[[], object]) -> None:
        self._turns.run_until(done, lambda: self._drive(self._advance))

    def set_weights(self, weights: list[jax.Array]) -> None:
        """Swaps the weights. Running requests go on, with their keys and values recomputed."""

        def swap() -> None:
            self._pipeline.read()
            self.runner.set_weights(weights)
            self._restart()

        self._turns.run_next(lambda: self._drive(swap))

    def warm_up(self, pictures: bool = False) -> None:
        def prepare() -> None:
            with self._clock.paused():
                for runner in self._runners:
                    runner.warm_up(pictures)

        self._turns.run_next(lambda: self._drive(prepare))

    def close(self) -> None:
        """Cancels every request, and drops all that is on the device."""

        def close() -> None:
            if self._is_closed:
                return
            self._recover()
            self._read_inbox()
            for request in list(self.roster.requests.values()):
                self.roster.cancel(request)
            for runner in self._runners:
                runner.close()
            self._is_closed = True
            self._fetcher.close()

        self._turns.run_next(close)

    def _drive(self, action: Callable[[], None]) -> None:
        self.check_open()
        if self._needs_recovery:
            self._recover()
        self._needs_recovery = True
        try:
            self._clock.hold(DRIVER)
            action()
        except FollowUpError as failure:
            self._recover()
            for request in list(self.roster.requests.values()):
                if failure.program.serves(request):
                    self.roster.fail(request, failure.cause)
        finally:
            self._clock.release(DRIVER)
        self._needs_recovery = False

    def _advance(self) -> None:
        if self._inbox:
            for runner in self._runners:
                runner.compiler.follow_settings()
            self._read_inbox()
        self._pipeline.advance()

    def _read_inbox(self) -> None:
        while self._inbox:
            self._inbox[0]()  # It stays in the inbox if it is interrupted.
            self._inbox.popleft()

    def _recover(self) -> None:
        """Drops the state on the device, which a failed call may have taken with it."""
        for runner in self._runners:
            runner.forget()
        self._clock.stop()
        self._restart()

    def _restart(self) -> None:
        self._pipeline = self._new_pipeline()
        self.roster.restart()

    def _new_pipeline(self) -> Pipeline:
        return Pipeline(self.runner, self.roster, self.speculator, self._clock, self._fetcher)
