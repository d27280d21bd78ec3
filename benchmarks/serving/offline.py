"""The serving workloads through `Engine`, beside vLLM if it is installed; and the warm-up."""

import dataclasses
import functools
import importlib.util
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax

import pallas_kernels as pk
from benchmarks import random_llama
from benchmarks.harness.isolation import in_fresh_process
from benchmarks.harness.result import Result
from benchmarks.random_llama import (
    GEMMA4_26B,
    GEMMA4_E4B,
    GEMMA_4B,
    GLM_FLASH,
    LLAMA_1B,
    LLAMA_8B,
    QWEN3_06B,
    QWEN3_30B,
    QWEN35_9B,
    QWEN35_35B,
)
from benchmarks.serving import workloads
from benchmarks.serving.workloads import WORKLOADS, Contender, Delays, Options
from infer import Engine, Request
from infer.engine.request_state import RequestState
from pallas_kernels.presets import Sizes

_LOAD = 0.7  # Requests arrive at this share of vLLM's offline rate, or else of ours.
_LARGEST = QWEN3_30B, QWEN35_35B, GEMMA4_26B, GLM_FLASH  # Their weights take most of an H100.
_FORMS_OF_ONE = "one", "one with a penalty", "one with logprobs"
_BATCHES = "mixed", "documents", "reasoning", "agents", "scoring", "short", "rollouts"
_STANDARD = *_BATCHES, "book", *_FORMS_OF_ONE


class Suite(NamedTuple):
    """The workloads of one model, which run in one process."""

    sizes: Sizes
    at_once: tuple[str, ...]
    arriving: tuple[str, ...] = ()  # Those of them that also arrive at random.
    in_fp8: bool = False


class Timings(NamedTuple):
    seconds: dict[str, float]
    delays: dict[str, Delays]


SUITES = {
    "Llama-3.1-8B": Suite(LLAMA_8B, _STANDARD, ("mixed", "documents")),
    "Llama-3.1-8B in fp8": Suite(LLAMA_8B, ("mixed",), in_fp8=True),
    "Gemma-3-4B": Suite(GEMMA_4B, ("documents", "book")),
    "Qwen3-0.6B": Suite(QWEN3_06B, ("agents", *_FORMS_OF_ONE)),
    "Llama-3.2-1B": Suite(LLAMA_1B, ("retrieval", "labels", "stories")),
    "Qwen3.5-9B": Suite(QWEN35_9B, ("mixed", "documents", "agents", "one")),
    "Qwen3.5-35B-A3B": Suite(QWEN35_35B, ("mixed",)),
    "Gemma-4-E4B": Suite(GEMMA4_E4B, ("mixed", "documents", "one")),
    "Gemma-4-26B-A4B": Suite(GEMMA4_26B, ("mixed", "documents", "one")),
    "GLM-4.7-Flash": Suite(GLM_FLASH, ("mixed", "documents", "one")),
}


def cases() -> dict[str, Callable[[], Result]]:
    timed = functools.cache(beside_vllm)
    runs: dict[str, Callable[[str], Result]] = {}
    for model, suite in SUITES.items():
        timings = functools.partial(timed, suite)
        for name in suite.at_once:
            runs[f"serve {model}, {name}"] = functools.partial(time_result, timings, [name])
        if suite.at_once == _STANDARD:
            runs[f"serve {model}, geometric mean"] = functools.partial(
                time_result, timings, _STANDARD
            )
        for name, delay in itertools.product(suite.arriving, Delays._fields):
            label = f"serve {model}, {name} at {_LOAD:.0%} load, p99 {delay.replace('_', ' ')}"
            runs[label] = functools.partial(_delay_result, timings, name, delay)
    for model in "Llama-3.1-8B", "Gemma-3-4B", "Qwen3-0.6B":
        label = f"warm_up {model}, compilation cached"
        runs[label] = functools.partial(_warm_up, SUITES[model].sizes)
    return {name: functools.partial(run, name) for name, run in runs.items()}


type Compared = Callable[[], tuple[Timings, Timings | None]]  # It gives ours, and any of vLLM.


def time_result(timings: Compared, names: Sequence[str], label: str) -> Result:
    """Compares the geometric means of these workloads' times."""
    ours, peer = (t and statistics.geometric_mean(t.seconds[n] for n in names) for t in timings())
    assert ours
    return Result(label, "s", ours, {"vLLM": peer} if peer else {}, peer / ours if peer else None)


def _delay_result(timings: Compared, name: str, delay: str, label: str) -> Result:
    ours, peer = (t and getattr(t.delays[name], delay) for t in timings())
    assert ours
    peers = {"vLLM": peer[1]} if peer else {}
    return Result(label, "ms", ours[1], peers, peer and peer[1] / ours[1], f"median {ours[0]:.1f}")


def beside_vllm(suite: Suite) -> tuple[Timings, Timings | None]:
    peer = in_fresh_process(_vllm, suite) if importlib.util.find_spec("vllm") else None
    return in_fresh_process(_ours, suite, peer), peer


def measure(suite: Suite, contender: Contender, pace: Timings | None = None) -> Timings:
    """Runs each workload once. Arrivals follow the times in `pace`, or the contender's own."""
    shifts = itertools.count()
    timings = Timings({}, {})
    for name in suite.at_once:
        workloads.warm_up(WORKLOADS[name], contender, next(shifts))
        timings.seconds[name] = workloads.seconds(WORKLOADS[name], contender, next(shifts))
    for name in suite.arriving:
        per_second = _LOAD * WORKLOADS[name].requests / (pace or timings).seconds[name]
        timings.delays[name] = workloads.delays(
            WORKLOADS[name], contender, next(shifts), per_second
        )
    return timings


@dataclasses.dataclass
class Ours:
    """A `workloads.Contender`."""

    engine: Engine
    _listeners: dict[RequestState, Callable[[int], None]] = dataclasses.field(default_factory=dict)

    def generate(
        self, prompts: Sequence[list[int]], counts: Sequence[int], options: Options
    ) -> list[list[int]]:
        requests = [Request(p, max_new_tokens=n) for p, n in zip(prompts, counts, strict=True)]
        return [r.token_ids for r in self.engine.generate(requests, ignore_eos=True, **options)]

    def start(
        self, prompt: list[int], count: int, options: Options, on_tokens: Callable[[int], None]
    ) -> None:
        [states] = self.engine.prepare([prompt], max_new_tokens=count, ignore_eos=True, **options)
        self._listeners[states[0]] = on_tokens
        self.engine.on_progress(self._report)
        self.engine.submit(states)

    def advance(self) -> None:
        self.engine.run_until(lambda: self.engine.is_idle)
        time.sleep(0.001)

    def _report(self, state: RequestState) -> None:
        if listener := self._listeners.get(state):
            listener(state.drawn)


def random_engine(sizes: Sizes, in_fp8: bool = False) -> Engine:
    model = random_llama.build(sizes, "fp8+activations+cache" if in_fp8 else None)
    return Engine(model, random_llama.numbered_words(sizes.vocabulary))


def _ours(suite: Suite, pace: Timings | None) -> Timings:
    if suite.sizes in _LARGEST:
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.95"
    with pk.use_implementation("pallas"):
        engine = random_engine(suite.sizes, suite.in_fp8)
        engine.warm_up()
        return measure(suite, Ours(engine), pace)


def _vllm(suite: Suite) -> Timings:
    from benchmarks.peers.vllm_engine import Vllm  # It is not among the extras.

    share = 0.95 if suite.sizes in _LARGEST else 0.85  # The parent process holds a CUDA context.
    with tempfile.TemporaryDirectory() as folder:
        peer = Vllm(suite.sizes, suite.in_fp8, Path(folder), gpu_memory_utilization=share)
        return measure(suite, peer)


def _warm_up(sizes: Sizes, name: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        cold, cached = (in_fresh_process(_seconds_to_warm_up, sizes, folder) for _ in range(2))
    return Result(name, "s", cached, {"cold": cold}, cold / cached)


def _seconds_to_warm_up(sizes: Sizes, cache: str) -> float:
    jax.config.update("jax_compilation_cache_dir", cache)
    with pk.use_implementation("pallas"):
        engine = random_engine(sizes)
        start = time.perf_counter()
        engine.warm_up()
    return time.perf_counter() - start
