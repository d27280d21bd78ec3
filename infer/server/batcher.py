"""Runs together the texts of all requests that wait for an encoder.

There is no timer. A request starts at once if the encoder is idle, and otherwise joins the next
round. The requests share each round equally, so a large one holds up a small one only briefly.
"""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from infer.encoder.inputs import Input
from infer.encoder.runner import Runner

# Enters the JAX settings under which the encoder was compiled, since each thread has its own.
type JaxSettings = Callable[[], contextlib.AbstractContextManager[Any]]

_BATCHES_IN_A_ROUND = 2


@dataclasses.dataclass(eq=False)
class _Request:
    inputs: list[Input]
    result: asyncio.Future[np.ndarray]
    taken: int = 0  # The number of inputs that rounds have taken.
    parts: list[np.ndarray] = dataclasses.field(default_factory=list)

    def take(self, tokens: int) -> list[Input]:
        """Returns the next inputs, until they have so many tokens. There is at least one."""
        start = self.taken
        while self.taken < len(self.inputs) and tokens > 0:
            tokens -= len(self.inputs[self.taken].ids)
            self.taken += 1
        return self.inputs[start : self.taken]

    def add(self, vectors: np.ndarray) -> None:
        self.parts.append(vectors)
        if self.taken == len(self.inputs):
            self.result.set_result(np.concatenate(self.parts))


class Batcher:
    """An encoder's queue. The HTTP thread calls it, and its own thread waits for the device."""

    def __init__(self, runner: Runner, settings: JaxSettings) -> None:
        self._runner = runner
        self._settings = settings
        self._thread = ThreadPoolExecutor(1, "encoder")
        self._requests: list[_Request] = []
        self._rounds: asyncio.Task[None] | None = None

    def submit(self, inputs: list[Input]) -> asyncio.Future[np.ndarray]:
        """Queues one or more inputs. Cancelling the result drops those that have not run."""
        request = _Request(inputs, asyncio.get_running_loop().create_future())
        self._requests.append(request)
        if self._rounds is None or self._rounds.done():
            self._rounds = asyncio.create_task(self._run_rounds())
        return request.result

    async def _run_rounds(self) -> None:
        while waiting := [each for each in self._requests if not each.result.done()]:
            self._requests = list(waiting)
            share = max(_BATCHES_IN_A_ROUND * self._runner.batch_tokens // len(waiting), 1)
            await self._run_round({each: each.take(share) for each in waiting})
        self._requests = []

    async def _run_round(self, shares: dict[_Request, list[Input]]) -> None:
        inputs = [each for share in shares.values() for each in share]
        try:
            run = asyncio.get_running_loop().run_in_executor
            vectors = await run(self._thread, self._encode, inputs)
        except Exception as error:
            for request, share in shares.items():
                if request.result.done():
                    continue
                if len(shares) == 1:
                    request.result.set_exception(error)
                else:  # Each is tried alone, so only the one at fault fails.
                    await self._run_round({request: share})
            return
        ends = np.cumsum([len(share) for share in shares.values()])
        for request, own in zip(shares, np.split(vectors, ends[:-1]), strict=True):
            if not request.result.done():
                request.add(own)

    def _encode(self, inputs: list[Input]) -> np.ndarray:
        with self._settings():
            return self._runner.launch(inputs)()
