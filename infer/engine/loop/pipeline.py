"""Launches each step before it reads the one before, so that the device never waits for the host.

A step's tokens stay on the device to feed the next. So a request that has ended may run one call
too many, whose tokens are dropped.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from infer.engine.device.packing import Packed, Program
from infer.engine.device.runner import Launched, Results, Runner
from infer.engine.loop import masks
from infer.engine.loop.clock import Clock
from infer.engine.loop.fetcher import Fetcher, Pending
from infer.engine.loop.roster import Roster
from infer.engine.scheduler import Drafts
from infer.engine.speculation.speculator import Speculator


class _Unread(NamedTuple):
    packed: Packed
    results: Pending[Results]


class Pipeline:
    """The steps in flight. After an error the loop drops them, and makes a new pipeline."""

    def __init__(
        self,
        runner: Runner,
        roster: Roster,
        speculator: Speculator | None,
        clock: Clock,
        fetcher: Fetcher,
    ) -> None:
        self._runner = runner
        self._roster = roster
        self._speculator = speculator
        self._clock = clock
        self._fetcher = fetcher
        self._scheduled: Packed | None = None
        self._unread: _Unread | None = None

    @property
    def is_empty(self) -> bool:
        return not (self._scheduled or self._unread)

    def advance(self) -> None:
        """Launches a step, and then reads the one before it."""
        if self._scheduled is None:
            self._schedule(self._drafts())
        if (packed := self._scheduled) is None:
            return self.read()
        if self._runner.compiler.lacks(packed.programs):
            if self._unread:  # Its tokens reach their readers before the wait.
                return self.read()
            self._compile(self._runner, packed.programs)
        allowed = self._start_masks(packed)
        launched = self._runner.launch(packed)
        self._scheduled = None
        if allowed:
            results = self._finish_masked(packed, launched, allowed)
        else:
            results = self._finish(packed, launched)
        self.read()
        self._unread = _Unread(packed, results)
        if packed.guesses:  # The next step depends on how many of them are right.
            self.read()

    def read(self) -> None:
        """Waits for the step that is on the device, and delivers its tokens."""
        if unread := self._unread:
            self._unread = None
            self._roster.deliver(unread.packed, unread.results.result(), self._clock.now())

    def _schedule(self, drafts: Drafts) -> None:
        scheduler = self._roster.scheduler
        if (step := scheduler.schedule_drafting()) is None:
            if self._unread and self._unread.packed.shape.drafts:
                self.read()  # Any other step must know how far that burst got.
            step = scheduler.schedule(drafts)
        if step.spans:
            self._scheduled = self._runner.packer.pack(
                step, scheduler.memory, self._roster.requests
            )

    def _drafts(self) -> Drafts:
        """Returns drafts. They follow the last token, so it is waited for if any is likely."""
        speculator = self._speculator
        if not (speculator and speculator.candidates(self._roster.scheduler)):
            return {}
        # Waiting for a whole burst would leave the device idle, so n-grams guess its tokens too.
        in_burst = self._unread is not None and self._unread.packed.shape.steps > 1
        if not (in_burst and speculator.drafter.guesses_unread_tokens):
            self.read()
        return speculator.drafts(self._roster.scheduler, self._roster.requests, self._compile)

    def _finish(
        self, packed: Packed, launched: Launched, allowed: np.ndarray | None = None
    ) -> Pending[Results]:
        """Starts the programs that follow the step, and the copy of their results to the host."""
        results = self._runner.finish(packed, launched, allowed)
        clock = self._clock

        def fetch() -> Results:
            try:
                return jax.device_get(results)
            finally:
                clock.release(id(results))

        clock.hold(id(results))
        return self._fetcher.submit(fetch)

    def _start_masks(self, packed: Packed) -> Pending[np.ndarray] | None:
        if not (packed.is_masked and (constraints := self._constraints(packed))):
            return None
        return masks.start(self._fetcher, constraints, packed.shape.rows, self._runner.mask_words)

    def _finish_masked(
        self, packed: Packed, launched: Launched, allowed: Pending[np.ndarray]
    ) -> Pending[Results]:
        self.read()
        constraints = self._constraints(packed)  # Some may have ended just now.
        if not packed.guesses:
            self._schedule({})  # The next step is scheduled while the masks are being made.
        results = self._finish(packed, launched, allowed.result())
        return masks.follow(self._fetcher, constraints, results)

    def _constraints(self, packed: Packed) -> masks.Constraints:
        return {
            row: request.constraint
            for row, (sequence, count) in enumerate(packed.outputs)
            if count and (request := self._roster.requests.get(sequence)) and request.constraint
        }

    def _compile(self, runner: Runner, programs: Sequence[Program]) -> None:
        if runner.compiler.lacks(programs):
            with self._clock.paused():
                runner.compile(programs)
