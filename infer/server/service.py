"""Passes requests from the HTTP thread to the thread that drives the engine, and news back."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from infer.engine.loop import Loop
from infer.engine.transcript import Transcript
from infer.server.errors import ApiError, bad
from infer.server.metrics import Metrics
from infer.server.reply import Reply
from infer.server.served import Served

# Sending an event holds the GIL for about 60 µs. So that this never starves the engine's thread,
# each stream beyond the first few adds a pause, and an event then carries several steps' tokens.
_UNPAUSED, _PAUSE_SECONDS = 48, 250e-6


class Job:
    """A request while the engine has it."""

    def __init__(self, reply: Reply, arrival: float) -> None:
        self.streams, self.arrival = reply.body.stream, arrival
        self.counted = {choice.transcript: 0 for choice in reply.choices}  # Of the unfinished.
        self.changed = asyncio.Event()
        self.error: Exception | None = None

    async def wait(self) -> None:
        """Until the last choice ends or, in a stream, until there is any news."""
        await self.changed.wait()
        self.changed.clear()
        if self.error:
            raise self.error

    def end(self, error: Exception) -> None:
        self.error = error
        self.changed.set()


class Service:
    """`drive` runs on the engine's thread, and `running` on the HTTP one, which owns the jobs."""

    def __init__(self, max_queue: int) -> None:
        self.metrics, self._max_queue = Metrics(), max_queue
        self._served: Served | None = None
        self._absence = "the model is still loading"
        self._jobs: dict[Transcript, Job] = {}  # By unfinished choice.
        self._events: asyncio.AbstractEventLoop | None = None
        self._woken, self._is_closed = threading.Event(), False

    @property
    def served(self) -> Served:
        if self._served is None:
            raise ApiError(503, self._absence)
        return self._served

    def check_room(self, choices: int = 1) -> None:
        if choices > self._max_queue:
            raise bad("n", f"the request has {choices} choices; the queue takes {self._max_queue}")
        if len(self._jobs) + choices > self._max_queue:
            message = f"the queue is full, at {self._max_queue} choices; try again later"
            raise ApiError(429, message, code="queue_full")

    @contextlib.contextmanager
    def running(self, reply: Reply, arrival: float) -> Iterator[Job]:
        """Leaving the block cancels whatever has not finished."""
        self._events = asyncio.get_running_loop()  # Before the next check, for `drive`'s sake.
        _ = self.served
        self.check_room(len(reply.choices))
        transcripts = list((job := Job(reply, arrival)).counted)
        self._jobs |= dict.fromkeys(transcripts, job)
        self.metrics.prompt_tokens.inc(reply.prompt_tokens)
        try:
            self._loop.submit(transcripts)
            self._woken.set()
            self._publish(transcripts)  # One that wants no tokens has ended already.
            yield job
        finally:
            self._loop.cancel(job.counted)
            self._woken.set()
            for transcript in job.counted:
                del self._jobs[transcript]
                self.metrics.finished.labels("cancelled").inc()

    def drive(self, loop: Loop, served: Served, on_ready: Callable[[], None]) -> None:
        """Runs the engine until `close`. If it fails, so does every request, and this raises."""
        changed, published = dict[Transcript, None](), 0.0
        loop.on_progress = changed.setdefault

        def is_due() -> bool:
            pause = _PAUSE_SECONDS * (len(changed) - _UNPAUSED)
            return bool(changed) and time.monotonic() > published + pause

        self.metrics.watch(lambda: loop.scheduler)
        if loop.speculator:
            self.metrics.watch_drafts(loop.speculator)
        self._loop, self._served = loop, served
        try:
            on_ready()
            while not self._is_closed:
                if loop.is_idle:
                    self._woken.wait()
                    self._woken.clear()
                loop.wait(lambda: is_due() or loop.is_idle)
                if changed:
                    self._on_http_thread(self._publish, list(changed))
                    published = time.monotonic()
                    changed.clear()
        finally:
            self._served, self._absence = None, "the engine has stopped"
            self._on_http_thread(self._end_all)

    def close(self) -> None:
        self._is_closed = True
        self._woken.set()

    def _on_http_thread(self, *call: Any) -> None:
        if self._events:
            with contextlib.suppress(RuntimeError):  # It has ended, so nobody is waiting.
                self._events.call_soon_threadsafe(*call)

    def _publish(self, transcripts: list[Transcript]) -> None:
        metrics, tokens, now = self.metrics, 0, time.monotonic()
        for transcript in transcripts:
            if (job := self._jobs.get(transcript)) is None:
                continue
            completion, drawn = transcript.completion, transcript.drawn
            if drawn and not job.counted[transcript]:
                metrics.first_token.observe(now - job.arrival)
            tokens += drawn - job.counted[transcript]
            job.counted[transcript] = drawn
            if completion:
                del self._jobs[transcript], job.counted[transcript]
                metrics.finished.labels(
                    "error" if transcript.error else completion.finish_reason
                ).inc()
            if not job.counted or (job.streams and (drawn or completion)):
                job.changed.set()
        metrics.generated_tokens.inc(tokens)

    def _end_all(self) -> None:
        for job in self._jobs.values():
            job.end(ApiError(500, self._absence))
