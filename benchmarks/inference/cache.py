"""The cache that one long conversation holds, on Gemma's shapes with random weights."""

import os

import jax
import numpy as np

import pallas_kernels as pk
from benchmarks import random_llama
from benchmarks.harness.isolation import in_fresh_process
from benchmarks.harness.result import Result
from infer import Engine, RequestState
from models.text.state import pages_for
from pallas_kernels.presets import Sizes

CASES = {
    "cache Gemma-3-4B, 32,768 tokens": random_llama.GEMMA_4B,
    "cache Gemma-4-31B, 32,768 tokens": random_llama.GEMMA4_31B,
}
_TOKENS = 32_768
_TURNS = 4
_ANSWER = 64  # Tokens.


def run(name: str) -> Result:
    peak, decoding, whole = in_fresh_process(_on_kernels, CASES[name])
    detail = f"{decoding:.0f} MiB while it decodes"
    return Result(name, "MiB", peak, {"every page kept": whole}, whole / peak, detail)


def _on_kernels(sizes: Sizes) -> list[float]:
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.95"
    with pk.use_implementation("pallas"):
        return mebibytes(sizes, _TOKENS)


def mebibytes(sizes: Sizes, tokens: int) -> list[float]:
    """Returns what a chat holds at most and at its end, and the size of all its pages."""
    model = random_llama.build(sizes)
    engine = Engine(model, random_llama.numbered_words(sizes.vocabulary), cache_tokens=tokens)
    random = np.random.default_rng(0)
    history: list[int] = []
    held = []
    for _ in range(_TURNS):
        history += random.integers(sizes.vocabulary, size=tokens // _TURNS - _ANSWER).tolist()
        [[state]] = engine.prepare([history], max_new_tokens=_ANSWER)
        engine.submit([state])

        def is_done(state: RequestState = state) -> bool:
            """Notes the cache in use. The engine calls it between any two steps."""
            if used := engine.statistics().cache_bytes_used:
                held.append(used)
            return state.completion is not None

        engine.run_until(is_done)
        history += state.result().token_ids
    pages = jax.tree.leaves(jax.eval_shape(lambda: model.new_states(pages_for(tokens))))
    whole = sum(x.size * x.dtype.itemsize for x in pages)
    return [each / 2**20 for each in (max(held), held[-1], whole)]
