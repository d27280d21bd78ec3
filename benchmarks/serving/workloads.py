"""The serving workloads, and how an engine is timed on them. Ids are random, and EOS is ignored."""

import concurrent.futures
import dataclasses
import functools
import itertools
import random
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

type Lengths = tuple[int, int]  # The least and the most. Lengths are uniform between them.
type Options = Mapping[str, Any]  # As `Engine.generate` takes them.


class Contender(Protocol):
    def generate(
        self, prompts: Sequence[list[int]], counts: Sequence[int], options: Options
    ) -> list[list[int]]:
        """Returns the new tokens of every completion."""

    def start(
        self, prompt: list[int], count: int, options: Options, on_tokens: Callable[[int], None]
    ) -> None:
        """Queues a request from any thread. `on_tokens` gets its count of tokens as that grows."""

    def advance(self) -> None:
        """Waits for the next tokens, or a moment if there are no requests."""


@dataclasses.dataclass(frozen=True)
class Workload:
    requests: int
    prompt: Lengths  # What each turn adds.
    new: Lengths
    options: Options = dataclasses.field(default_factory=dict)
    turns: int = 1  # Each is one call, whose prompts include the turns before it.
    shared: int = 0  # Tokens that all prompts start with.

    def drawn(self, shift: int, turn: int = 0) -> tuple[list[list[int]], list[int]]:
        """Returns a turn's own tokens and its counts of new ones. `shift` changes every id."""
        rng = random.Random(turn)
        prompts = [_ids(rng, rng.randint(*self.prompt), shift) for _ in range(self.requests)]
        return prompts, [rng.randint(*self.new) for _ in prompts]


_WARM = {"temperature": 0.6}
_ONE = Workload(1, (64, 64), (512, 512))
_PENALTY = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}
WORKLOADS = {
    "mixed": Workload(256, (100, 1024), (100, 1024), _WARM),  # As in nano-vllm's benchmark.
    "documents": Workload(48, (6000, 16000), (256, 256)),
    "reasoning": Workload(96, (3000, 5000), (512, 512), _WARM),
    "agents": Workload(
        32, (100, 900), (64, 64), {"temperature": 0.7, "top_p": 0.8, "top_k": 20}, 6, 4000
    ),
    "scoring": Workload(400, (100, 700), (1, 1), {"prompt_logprobs": True}),
    "short": Workload(1024, (128, 128), (128, 128), _WARM),
    "rollouts": Workload(
        64, (300, 300), (256, 256), {"temperature": 1.0, "top_p": 0.95, "logprobs": 0, "n": 8}
    ),
    "book": Workload(1, (100_000, 100_000), (64, 64)),
    "one": _ONE,
    "one with a penalty": dataclasses.replace(_ONE, options=_PENALTY),
    "one with logprobs": dataclasses.replace(_ONE, options={"logprobs": 5}),
    # The engine is never tuned on these.
    "retrieval": Workload(160, (1500, 3000), (50, 300), {"temperature": 0.3}),
    "labels": Workload(2000, (20, 200), (1, 4), shared=1000),
    "stories": Workload(24, (30, 60), (1500, 2000), {"temperature": 0.9, "min_p": 0.05}),
}


def warm_up(workload: Workload, contender: Contender, shift: int) -> None:
    """Sends a few short requests with the workload's options."""
    requests = min(workload.requests, 16)
    seconds(Workload(requests, (200, 200), (9, 9), workload.options), contender, shift)


def seconds(workload: Workload, contender: Contender, shift: int) -> float:
    """Times the workload. Give each run another `shift`, so that no prompt is in the cache."""
    chats = [_ids(random.Random("shared"), workload.shared, shift)] * workload.requests
    copies = workload.options.get("n", 1)
    total = 0.0
    for turn in range(workload.turns):
        added, counts = workload.drawn(shift, turn)
        chats = [chat + more for chat, more in zip(chats, added, strict=True)]
        start = time.perf_counter()
        answers = contender.generate(chats, counts, workload.options)
        total += time.perf_counter() - start
        assert list(map(len, answers)) == np.repeat(counts, copies).tolist()
        chats = [chat + answer for chat, answer in zip(chats, answers[::copies], strict=True)]
    return total


class Delays(NamedTuple):
    """Each field is the median and the 99th percentile, in ms."""

    first_token: list[float]
    between_tokens: list[float]  # Tokens that arrive together count once.


def delays(workload: Workload, contender: Contender, shift: int, per_second: float) -> Delays:
    """Sends the workload's requests as a Poisson process, and times their tokens."""
    prompts, counts = workload.drawn(shift)
    rng = random.Random(0)
    gaps = (rng.expovariate(per_second) for _ in prompts)
    times = [[arrival] for arrival in itertools.accumulate(gaps, initial=time.perf_counter())]
    del times[-1]
    unfinished = set(range(len(prompts)))

    def note(index: int, count: int) -> None:
        times[index].append(time.perf_counter())
        if count == counts[index]:
            unfinished.discard(index)

    def send() -> None:
        for i, (prompt, count) in enumerate(zip(prompts, counts, strict=True)):
            time.sleep(max(times[i][0] - time.perf_counter(), 0))
            contender.start(prompt, count, workload.options, functools.partial(note, i))

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send)
        while unfinished and not (sending.done() and sending.exception()):
            contender.advance()
        sending.result()
    first = [each[1] - each[0] for each in times]
    between = np.concatenate([np.diff(each[1:]) for each in times])
    return Delays(*((1000 * np.percentile(x, [50, 99])).tolist() for x in (first, between)))


def _ids(rng: random.Random, count: int, shift: int) -> list[int]:
    return [rng.randrange(10, 10000) + shift for _ in range(count)]
