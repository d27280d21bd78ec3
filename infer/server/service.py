"""Passes requests from the HTTP thread to the engine's thread, and their progress back."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from infer.engine.api import Engine
from infer.engine.request_state import RequestState
from infer.server.catalog import Catalog
from infer.server.errors import ApiError, bad
from infer.server.metrics import Metrics
from infer.server.pacing import Pacer
from infer.server.reply import Reply
from infer.server.routes.encoding import Encoding

_MOST_ENCODER_TOKENS = 2**24  # In all requests that wait for encoders. Each takes 40 bytes.


class Job:
    """A request while the engine has it."""

    def __init__(self, reply: Reply, arrival: float) -> None:
        self.streams = reply.body.stream
        self.arrival = arrival
        # The tokens of each unfinished choice that the metrics have counted.
        self.counted = {choice.state: 0 for choice in reply.choices}
        self.changed = asyncio.Event()
        self.error: Exception | None = None

    async def wait(self) -> None:
        """Waits until the last choice ends or, in a stream, until any choice has changed."""
        await self.changed.wait()
        self.changed.clear()
        if self.error:
            raise self.error

    def end(self, error: Exception) -> None:
        self.error = error
        self.changed.set()


class Service:
    """Joins the two threads. `drive` runs on the engine's, and the HTTP thread owns the jobs."""

    def __init__(self, max_queue: int) -> None:
        self.metrics = Metrics()
        self._max_queue = max_queue
        self._catalog: Catalog | None = None
        self._absence = "the model is still loading"
        self._jobs: dict[RequestState, Job] = {}  # By unfinished choice.
        self._encodings: dict[asyncio.Future[np.ndarray], int] = {}  # The tokens of each.
        self._events: asyncio.AbstractEventLoop | None = None
        self._pacer = Pacer()
        self._woken = threading.Event()
        self._is_closed = False

    @property
    def catalog(self) -> Catalog:
        if self._catalog is None:
            raise ApiError(503, self._absence)
        return self._catalog

    def check_room(self, choices: int = 1) -> None:
        if choices > self._max_queue:
            raise bad("n", f"the request has {choices} choices; the queue takes {self._max_queue}")
        if len(self._jobs) + choices > self._max_queue:
            message = f"the queue is full, at {self._max_queue} choices; try again later"
            raise ApiError(429, message, code="queue_full")

    @contextlib.contextmanager
    def running(self, reply: Reply, arrival: float) -> Iterator[Job]:
        """Submits a request. Leaving the block cancels whatever has not finished."""
        # This comes first: if the engine stops after the next line, `drive` can still end the job.
        self._events = asyncio.get_running_loop()
        engine = self.catalog.for_generating(None).engine
        self.check_room(len(reply.choices))
        job = Job(reply, arrival)
        states = list(job.counted)
        self._jobs |= dict.fromkeys(states, job)
        self.metrics.prompt_tokens.inc(reply.prompt_tokens)
        try:
            engine.submit(states)
            self._woken.set()
            self._publish(states)  # One that wants no tokens has ended already.
            yield job
        finally:
            engine.cancel(job.counted)
            self._woken.set()
            for state in job.counted:
                del self._jobs[state]
                self.metrics.finished.labels("cancelled").inc()

    @contextlib.contextmanager
    def encoding(self, request: Encoding) -> Iterator[asyncio.Future[np.ndarray]]:
        """Submits a request to its encoder. Leaving the block cancels whatever has not run."""
        waiting = self._encodings
        if len(waiting) >= self._max_queue or sum(waiting.values()) > _MOST_ENCODER_TOKENS:
            raise ApiError(429, "the encoders' queue is full; try again later", code="queue_full")
        results = request.model.batcher.submit(request.inputs)
        waiting[results] = request.tokens
        self.metrics.encoder_tokens.inc(waiting[results])
        try:
            with self.metrics.encoder_requests.track_inprogress():
                yield results
        finally:
            results.cancel()
            del waiting[results]

    def drive(self, catalog: Catalog, on_ready: Callable[[], None]) -> None:
        """Serves until `close`. If the engine fails, so does every request, and this raises."""

        def admit() -> None:
            self._catalog = catalog
            on_ready()

        try:
            if catalog.generator:
                self._drive(catalog.generator.engine, admit)
            else:
                admit()
                self._woken.wait()
        finally:
            self._absence = "the engine has stopped"
            self._catalog = None
            self._on_http_thread(self._end_all)

    def _drive(self, engine: Engine, on_ready: Callable[[], None]) -> None:
        pacer = self._pacer
        engine.on_progress(pacer.note)
        self.metrics.watch(engine)
        on_ready()
        while not self._is_closed:
            if engine.is_idle:
                self._woken.wait()
                self._woken.clear()
            engine.run_until(lambda: pacer.has_news or engine.is_idle)
            if due := pacer.take(time.monotonic()):
                self._on_http_thread(self._publish_timed, due)

    def close(self) -> None:
        self._is_closed = True
        self._woken.set()

    def _on_http_thread(self, *call: Any) -> None:
        if self._events:
            with contextlib.suppress(RuntimeError):  # It has ended, so nobody is waiting.
                self._events.call_soon_threadsafe(*call)

    def _publish_timed(self, states: list[RequestState]) -> None:
        start = time.thread_time()
        self._publish(states)
        # This runs after the streams that were just woken have sent their events.
        asyncio.get_running_loop().call_soon(
            lambda: self._pacer.record(len(states), time.thread_time() - start)
        )

    def _publish(self, states: list[RequestState]) -> None:
        metrics = self.metrics
        now = time.monotonic()
        tokens = 0
        for state in states:
            if (job := self._jobs.get(state)) is None:
                continue
            completion = state.completion  # It is read first: nothing is added after it.
            drawn = state.drawn
            if drawn and not job.counted[state]:
                metrics.first_token.observe(now - job.arrival)
                metrics.cached_tokens.inc(state.cached_tokens)
                metrics.cached.inc(state.cached_tokens > 0)
            tokens += drawn - job.counted[state]
            job.counted[state] = drawn
            if completion:
                del self._jobs[state], job.counted[state]
                metrics.finished.labels("error" if state.error else completion.finish_reason).inc()
            if not job.counted or (job.streams and (drawn or completion)):
                job.changed.set()
        metrics.generated_tokens.inc(tokens)

    def _end_all(self) -> None:
        for job in self._jobs.values():
            job.end(ApiError(500, self._absence))
