"""Decoding through `Engine`, on the kernels and on the XLA path, with random weights."""

import dataclasses
import statistics

import jax
import jax.numpy as jnp
import tokenizers
from flax import nnx

import pallas_kernels as pk
from benchmarks.parity import check_parity
from benchmarks.result import Result
from infer import Engine
from infer.tokenizer import Tokenizer
from models.cache import grow
from models.language import LanguageModel
from models.layers import Init
from models.llama import Llama
from models.llama_config import LlamaConfig

NAME = "generate Llama-3.2-1B"
LLAMA_1B = LlamaConfig(
    vocabulary=128_256,
    context=131_072,
    width=2048,
    mlp_width=8192,
    heads=32,
    kv_heads=8,
    head_dim=64,
    windows=(None,) * 16,
    tied=True,
    rope_theta=500_000.0,
)
_PROMPT, _CACHE = 64, 1024


def run() -> Result:
    check(_random(dataclasses.replace(LLAMA_1B, windows=LLAMA_1B.windows[:2])))
    engine = Engine(_random(LLAMA_1B), numbered_words(LLAMA_1B.vocabulary))
    ours, xla = tokens_per_second(engine, "pallas"), tokens_per_second(engine, "xla")
    weight_bytes = sum(x.nbytes for x in engine._decoder._weights)
    return Result(
        NAME, "tokens/s", ours, {"XLA": xla}, ours / xla, f"{weight_bytes * ours / 1e12:.2f} TB/s"
    )


def check(model: LanguageModel) -> None:
    check_parity(_prefill_and_step, model, jnp.arange(_PROMPT)[None])


def numbered_words(count: int) -> Tokenizer:
    words = {str(i): i for i in range(count)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return Tokenizer(backend)


def tokens_per_second(engine: Engine, implementation: pk.Implementation) -> float:
    """Greedy, by the wall clock at batch 1, until a cache of 1024 is full."""
    prompt = " ".join(map(str, range(_PROMPT)))
    with pk.use_implementation(implementation):
        runs = [engine.generate(prompt, max_new_tokens=_CACHE - _PROMPT) for _ in range(4)]
    return statistics.median(result.tokens_per_second for [result] in runs[1:])


def _random(config: LlamaConfig) -> Llama:
    return Llama(config, Init(jnp.bfloat16, nnx.Rngs(jax.random.key(0, impl="rbg"))))


def _prefill_and_step(model: LanguageModel, tokens: jax.Array) -> jax.Array:
    _, cache = model._hidden(tokens, jnp.arange(_PROMPT))
    hidden, _ = model._hidden(tokens[:, :1], jnp.full((1, 1), _PROMPT), grow(cache, _CACHE))
    return model._logits(hidden)
