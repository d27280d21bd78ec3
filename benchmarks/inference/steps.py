"""Single steps of the engine for one request, with random weights."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import pallas_kernels as pk
from benchmarks import random_llama
from benchmarks.harness.isolation import in_fresh_process
from benchmarks.harness.result import Result
from benchmarks.random_llama import LLAMA_8B, LLAMA_70B, QWEN35_9B
from infer import Engine
from infer.engine.device import programs
from infer.engine.device.programs import Batch, Shape
from infer.engine.speculation.speculator import STEP_TOKENS
from models.text.state import pages_for
from pallas_kernels.presets import Sizes

_KEYS = 1024
_CHECKED = 5
_ROUNDS = 5
_CALLS = 20
_NEW_TOKENS = 257
_PAGES = pages_for(_KEYS)
_SPLIT = "vocabulary", "mlp_width", "heads", "kv_heads"
SHARE_OF_70B = dataclasses.replace(LLAMA_70B, **{k: getattr(LLAMA_70B, k) // 8 for k in _SPLIT})


def cases() -> dict[str, Callable[[], Result]]:
    def check(name: str) -> Result:
        one, several = in_fresh_process(_measure, LLAMA_8B, 1, _CHECKED)
        return Result(name, "ms", several, {"one token": one}, one / several)

    def share(name: str) -> Result:
        return Result(name, "ms", in_fresh_process(_measure, SHARE_OF_70B, 1)[0], {}, None)

    def draft(name: str) -> Result:
        plain, drafting = in_fresh_process(_measure_drafting, QWEN35_9B)
        return Result(name, "ms", drafting, {"one token": plain}, plain / drafting)

    runs = {
        f"step Llama-3.1-8B, checking {_CHECKED} tokens": check,
        "step Qwen3.5-9B, drafting and checking 3 tokens": draft,
        "step Llama-3.1-70B, one share of eight, with no collectives": share,
    }
    return {name: functools.partial(run, name) for name, run in runs.items()}


def _measure(sizes: Sizes, *counts: int) -> list[float]:
    with pk.use_implementation("pallas"):
        return milliseconds(sizes, [prepared(sizes, count) for count in counts])


def _measure_drafting(sizes: Sizes) -> list[float]:
    with pk.use_implementation("pallas"):
        return without_and_with_drafts(sizes)


def without_and_with_drafts(sizes: Sizes) -> list[float]:
    """Times the steps of two whole engines in turns, of which the second has a drafting head.

    A step's shapes are the same however many drafts are right. The first round is dropped.
    """
    model = random_llama.build(sizes, drafting_head=True)
    words = random_llama.numbered_words(sizes.vocabulary)
    engines = [Engine(model, words, cache_tokens=4 * _KEYS, speculate=s) for s in (None, "mtp")]

    def timed(engine: Engine) -> float:
        before = engine.statistics().accepted_tokens
        prompt = [i % sizes.vocabulary for i in range(_KEYS)]
        [result] = engine.generate([prompt], max_new_tokens=_NEW_TOKENS, ignore_eos=True)
        steps = _NEW_TOKENS - 1 - (engine.statistics().accepted_tokens - before)
        return (_NEW_TOKENS - 1) / result.tokens_per_second / steps * 1000

    _, *rounds = [list(map(timed, engines)) for _ in range(1 + _ROUNDS)]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def prepared(sizes: Sizes, tokens: int) -> tuple[Any, np.ndarray]:
    """Returns the program and buffer of a step that gives logits for a request's last `tokens`."""
    shape = Shape(1) if tokens == 1 else Shape(STEP_TOKENS[0], STEP_TOKENS[0])
    buffer = np.zeros(Batch.size(shape, [_PAGES]), np.int32)
    batch = Batch.view(buffer, shape, [_PAGES])
    batch.kv_lengths[0][0] = _KEYS
    batch.q_lengths[0] = tokens
    batch.tokens[:tokens] = batch.outputs.picks[:tokens] = range(tokens)
    batch.positions[:tokens] = range(_KEYS - tokens, _KEYS)
    outline = nnx.eval_shape(lambda: random_llama.build(sizes))
    leaves, structure = jax.tree.flatten(outline)

    def step(leaves: Any, cache: Any, buffer: jax.Array) -> Any:
        model = jax.tree.unflatten(structure, leaves)
        slots = programs.SlotArrays(buffer[:1], jnp.arange(_PAGES)[None])
        cache, _, launched = programs.step(
            shape, [_PAGES], sizes.vocabulary, model, cache, slots, buffer
        )
        return cache, launched.tokens

    cache = jax.eval_shape(lambda: outline.new_states(_PAGES))
    return jax.jit(step, donate_argnums=1).lower(leaves, cache, buffer).compile(), buffer


def milliseconds(sizes: Sizes, steps: list[tuple[Any, np.ndarray]]) -> list[float]:
    """Times the steps by the wall clock, in turns. The first round is dropped."""
    model = random_llama.build(sizes)
    leaves = jax.tree.leaves(model)
    cache = model.new_states(_PAGES)

    def timed(program: Any, buffer: np.ndarray) -> float:
        nonlocal cache
        start = time.perf_counter()
        for _ in range(_CALLS):
            cache, tokens = program(leaves, cache, buffer)
        tokens.block_until_ready()
        return (time.perf_counter() - start) / _CALLS * 1000

    _, *rounds = [[timed(*step) for step in steps] for _ in range(1 + _ROUNDS)]
    return list(map(statistics.median, zip(*rounds, strict=True)))
