"""Many requests of mixed lengths at once, beside vLLM if it is installed; and the warm-up."""

import functools
import importlib.util
import random
import statistics
import tempfile
import time
from collections.abc import Callable

import jax

import pallas_kernels as pk
from benchmarks import random_llama
from benchmarks.harness.isolation import in_fresh_process
from benchmarks.harness.result import Result
from benchmarks.random_llama import LLAMA_1B, LLAMA_8B
from infer import Engine, Request
from pallas_kernels.presets import Sizes

_RUNS = 3
TEMPERATURE = 0.6


def cases() -> dict[str, Callable[[], Result]]:
    runs: dict[str, Callable[[str], Result]] = {
        "serve Llama-3.2-1B": functools.partial(_throughput, LLAMA_1B),
        "serve Llama-3.1-8B": functools.partial(_throughput, LLAMA_8B),
        "serve Llama-3.1-8B, fp8": functools.partial(_throughput, LLAMA_8B, in_fp8=True),
        "warm_up Llama-3.1-8B, compilation cached": _warm_up,
    }
    return {name: functools.partial(run, name) for name, run in runs.items()}


def workload(shift: int = 0) -> tuple[list[list[int]], list[int]]:
    """Returns prompts and new tokens as in nano-vllm's benchmark. `shift` changes every id."""
    rng = random.Random(0)
    prompts = [
        [rng.randrange(10, 10000) + shift for _ in range(rng.randint(100, 1024))]
        for _ in range(256)
    ]
    return prompts, [rng.randint(100, 1024) for _ in prompts]


def tokens_per_second(engine: Engine, shift: int) -> float:
    """Times the workload. Give each run another `shift`, so that no prompt is in the cache."""
    prompts, counts = workload(shift)
    requests = [Request(p, max_new_tokens=n) for p, n in zip(prompts, counts, strict=True)]
    start = time.perf_counter()
    results = engine.generate(requests, temperature=TEMPERATURE, ignore_eos=True)
    seconds = time.perf_counter() - start
    assert [len(result.token_ids) for result in results] == counts
    return sum(counts) / seconds


def _throughput(sizes: Sizes, name: str, in_fp8: bool = False) -> Result:
    return beside_vllm(name, sizes, in_fresh_process(_ours, sizes, in_fp8), in_fp8)


def beside_vllm(name: str, sizes: Sizes, ours: float, in_fp8: bool = False) -> Result:
    if not importlib.util.find_spec("vllm"):
        return Result(name, "tokens/s", ours, {}, None)
    peer = in_fresh_process(_vllm, sizes, in_fp8)
    return Result(name, "tokens/s", ours, {"vLLM": peer}, ours / peer)


def _warm_up(name: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        cold, cached = (in_fresh_process(_seconds_to_warm_up, folder) for _ in range(2))
    return Result(name, "s", cached, {"cold": cold}, cold / cached)


def _engine(sizes: Sizes, in_fp8: bool = False) -> Engine:
    model = random_llama.build(sizes, "fp8+activations+cache" if in_fp8 else None)
    return Engine(model, random_llama.numbered_words(sizes.vocabulary))


def _ours(sizes: Sizes, in_fp8: bool) -> float:
    with pk.use_implementation("pallas"):
        engine = _engine(sizes, in_fp8)
        _, *rates = (tokens_per_second(engine, shift) for shift in range(1 + _RUNS))
    return statistics.median(rates)


def _vllm(sizes: Sizes, in_fp8: bool) -> float:
    from benchmarks.peers import vllm_llama  # It is not among the extras.

    return vllm_llama.tokens_per_second(sizes, *workload(), TEMPERATURE, in_fp8)


def _seconds_to_warm_up(cache: str) -> float:
    jax.config.update("jax_compilation_cache_dir", cache)
    with pk.use_implementation("pallas"):
        engine = _engine(LLAMA_8B)
        start = time.perf_counter()
        engine.warm_up()
    return time.perf_counter() - start
