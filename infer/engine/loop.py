"""Runs the steps for all requests.

There is no background thread that generates. A thread that waits for tokens drives the engine for
everyone, one step at a time, and the others sleep. So JAX's per-thread settings apply as they do to
any other call, and errors and Ctrl-C reach a caller.
"""

import collections
import concurrent.futures
import functools
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax

from infer.engine.clock import Clock
from infer.engine.device.packing import Packed
from infer.engine.device.runner import Runner
from infer.engine.scheduler import Drafts, Scheduler, Sequence
from infer.engine.speculation.speculator import Speculator
from infer.engine.transcript import Transcript
from models.text import rope

type _Future = concurrent.futures.Future[Any]


class Loop:
    scheduler: Scheduler
    _transcripts: dict[Sequence, Transcript]
    _packed: Packed | None  # Scheduled, but not yet launched.
    _unread: tuple[Packed, _Future] | None  # Launched.
    _masking: _Future | None  # The latest job that updates masks.

    def __init__(self, runner: Runner, speculator: Speculator | None = None) -> None:
        self.runner, self.speculator, self.clock = runner, speculator, Clock()
        self._runners = runner, *(speculator.drafter.runners if speculator else ())
        self._changed, self._is_driven = threading.Condition(), False
        self._urgent = 0  # Threads that wait to act between two steps.
        self._inbox = collections.deque[Callable[[], None]]()  # Only the driver takes from it.
        # Copies each step's results as soon as they exist, even if no reader is waiting.
        self._fetcher = concurrent.futures.ThreadPoolExecutor(1, "pallas-kernels")
        self._sequences: dict[Transcript, Sequence] = {}
        self.on_progress: Callable[[Transcript], None] = lambda _: None  # Called by the driver.
        self._restart()

    @property
    def is_idle(self) -> bool:
        return not (self._inbox or self._sequences or self._packed or self._unread)

    def submit(self, transcripts: list[Transcript]) -> None:
        for transcript in transcripts:
            transcript.begin(self.clock.now())
        self._inbox.append(functools.partial(self._add_wave, transcripts))

    def cancel(self, transcripts: Iterable[Transcript]) -> None:
        """Takes effect before the next step. It takes no lock, so a finalizer may call it."""
        self._inbox.extend(
            [functools.partial(self._cancel, t) for t in transcripts if not t.completion]
        )

    def set_weights(self, weights: list[jax.Array]) -> None:
        """Running requests go on, with their keys and values recomputed."""

        def swap() -> None:
            self._read()
            self.runner.set_weights(weights)
            self._restart()

        self._between_steps(swap)

    def warm_up(self) -> None:
        def prepare() -> None:
            for runner in self._runners:
                runner.compiler.follow_settings()
                self._compile(runner, runner.all_programs())
                runner.allocate()

        self._between_steps(prepare)

    def wait(self, done: Callable[[], Any]) -> None:
        while self._take_turn(done):
            self._drive(self._advance)

    def _between_steps(self, action: Callable[[], None]) -> None:
        """Has the driver step aside, so that this thread runs `action` with its own settings."""
        with self._changed:
            self._urgent += 1
            try:
                self._changed.wait_for(lambda: not self._is_driven)
                self._is_driven = True
            finally:
                self._urgent -= 1
                self._changed.notify_all()
        self._drive(action)

    def _take_turn(self, done: Callable[[], Any]) -> bool:
        with self._changed:
            while not done():
                if not self._is_driven and not self._urgent:
                    self._is_driven = True
                    return True
                self._changed.wait()
        return False

    def _drive(self, action: Callable[[], None]) -> None:
        self.clock.hold()
        try:
            action()
        except BaseException:  # The transcripts are whole, so the other requests can go on.
            for runner in self._runners:
                runner.forget()
            self._restart()
            raise
        finally:
            self.clock.release()
            with self._changed:
                self._is_driven = False
                self._changed.notify_all()

    def _advance(self) -> None:
        """Launches a step and then reads the one before, so that the device never idles."""
        for runner in self._runners if self._inbox else ():
            runner.compiler.follow_settings()
        while self._inbox:
            self._inbox[0]()
            self._inbox.popleft()
        if self._packed is None:
            self._schedule(self._drafts())
        if (packed := self._packed) is None:
            return self._read()
        if self.runner.compiler.lacks(programs := self.runner.programs_for(packed)):
            if self._unread:  # Its tokens reach their readers before the wait.
                return self._read()
            self._compile(self.runner, programs)
        launched, self._packed = self.runner.launch(packed), None
        fetched = (self._finish_masked if packed.is_masked else self._finish)(packed, launched)
        self._read()
        self._unread = packed, fetched
        if packed.guesses:  # The next step depends on how many of them are right.
            self._read()

    def _drafts(self) -> Drafts:
        """A draft follows the last token, so only if one is likely is that token waited for.

        Waiting for a whole burst would leave the device idle, so n-grams guess its tokens too.
        """
        if not (self.speculator and self.speculator.candidates(self.scheduler)):
            return {}
        in_burst = self._unread is not None and self._unread[0].shape.steps > 1
        if not (in_burst and self.speculator.drafter.guesses_unread_tokens):
            self._read()
        return self.speculator.drafts(self.scheduler, self._transcripts, self._compile)

    def _schedule(self, drafts: Drafts) -> None:
        if (step := self.scheduler.schedule(drafts)).spans:
            self._packed = self.runner.packer.pack(step, self._transcripts.__getitem__)

    def _finish(self, packed: Packed, launched: Any, masks: Any = None) -> _Future:
        results = self.runner.finish(packed, *launched, masks=masks)
        self.clock.hold()
        fetched = self._fetcher.submit(jax.device_get, results)
        fetched.add_done_callback(lambda _, clock=self.clock: clock.release())  # type: ignore[misc]
        return fetched

    def _finish_masked(self, packed: Packed, launched: Any) -> _Future:
        """A mask needs the last token. The fetcher makes it while this thread launches a step."""
        from infer.engine import grammar

        self._read()
        constraints = {
            row: each.constraint
            for row, (sequence, count) in enumerate(packed.outputs)
            if count and (each := self._transcripts.get(sequence)) and each.constraint
        }
        if not constraints:  # They have just ended.
            return self._finish(packed, launched)
        if not packed.guesses:
            self._schedule({})  # The next step, while the masks are being made.
        if self._masking:
            self._masking.result()
        fetched = self._finish(
            packed, launched, grammar.stacked_masks(constraints, packed.shape.rows)
        )

        def take() -> Any:
            [tokens] = fetched.result()[0].tolist()
            for row, constraint in constraints.items():
                constraint.take(max(tokens[row], 0))
            return fetched.result()

        taken = self._fetcher.submit(take)
        self._masking = self._fetcher.submit(grammar.update_masks, constraints.values())
        return taken

    def _compile(self, runner: Runner, programs: list[Hashable]) -> None:
        if not runner.compiler.lacks(programs):
            return
        self.clock.release()
        try:
            runner.compiler.compile(programs)
        finally:
            self.clock.hold()

    def _read(self) -> None:
        if self._unread is None:
            return
        (packed, fetched), self._unread = self._unread, None
        tokens, scores = fetched.result()
        now, columns = self.clock.now(), tokens.T.tolist()
        checks, is_kept = [], False
        for row, (sequence, count) in enumerate(packed.outputs):
            if (transcript := self._transcripts.get(sequence)) is None:
                continue  # It ended while this step ran.
            # A row after a drafted token counts if the row before it counted, and drew that token.
            guess = packed.guesses.get(row)
            is_kept = guess is None or (is_kept and guess == sequence.tokens[-1])
            if guess is not None:
                checks.append((sequence, is_kept))
                if not is_kept:
                    continue
                self.scheduler.accept(sequence)
            if count == 0:
                transcript.push_prompt_score(scores, row)
            for token in columns[row][:count]:
                sequence.tokens.append(token)
                transcript.push(token, now, scores, row)
            if transcript.completion:
                self._remove(transcript)
            elif len(sequence.tokens) == sequence.end:  # It goes on with another horizon.
                self._remove(transcript)
                self._add(transcript)
            self.on_progress(transcript)
        if self.speculator:
            self.speculator.note(checks)

    def _add_wave(self, transcripts: list[Transcript]) -> None:
        for transcript in transcripts:
            self._add(transcript)
        added = [self._sequences[each] for each in transcripts if each in self._sequences]
        self.scheduler.order_wave(added, self.clock.now())

    def _add(self, transcript: Transcript) -> None:
        if transcript.completion or transcript in self._sequences:
            return
        options, prompt = transcript.options, transcript.prompt
        end = len(prompt) + max(transcript.limit, 1)  # Even a prompt that is only scored draws one.
        tokens, context = prompt + transcript.ids, self.runner.limits.context
        horizon, limit = rope.horizon(self.runner.ropes, context, len(prompt), len(tokens))
        end, scored = int(min(end, limit + 1)), len(transcript.prompt_scores)
        scores_from = scored if options.prompt_logprobs and scored < len(prompt) - 1 else end
        # A penalty or a mask depends on the token before, and is applied between steps.
        may_draft = not (options.penalizes or transcript.constraint)
        may_burst = may_draft and options.logprobs is None
        sequence = Sequence(tokens, end, scores_from, may_burst, horizon, may_draft)
        self._sequences[transcript], self._transcripts[sequence] = sequence, transcript
        self.scheduler.add(sequence)

    def _cancel(self, transcript: Transcript) -> None:
        if not transcript.completion:
            transcript.cancel()
        if transcript in self._sequences:
            self._remove(transcript)
        self.on_progress(transcript)

    def _remove(self, transcript: Transcript) -> None:
        sequence = self._sequences.pop(transcript)
        del self._transcripts[sequence]
        self.scheduler.remove(sequence)
        if self.speculator:
            self.speculator.remove(sequence)

    def _restart(self) -> None:
        """Forgets all that the cache holds, and queues the unfinished requests again."""
        unfinished, self._sequences = list(self._sequences), {}
        self._transcripts, self._packed, self._unread = {}, None, None
        self.scheduler, self._masking = Scheduler(self.runner.limits), None
        if self.speculator:
            self.speculator.forget()
        for transcript in unfinished:
            if transcript.constraint:  # It may have taken a token that is now lost.
                transcript.constraint = transcript.constraint.after(transcript.ids)
            self._add(transcript)
