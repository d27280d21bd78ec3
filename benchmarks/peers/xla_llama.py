"""Our Llama in plain JAX: XLA's ops or cuDNN's attention, a static batch and a contiguous cache."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from pallas_kernels.attention.reference import appended

_STEPS = 16  # In each call, so that the host keeps up.

cudnn_attention = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")


class _Cache(NamedTuple):
    k: jax.Array  # [batch, capacity, kv_heads, head_dim]
    v: jax.Array
    rows: Any = None  # Each row's length, or None for a prompt.

    def attend(self, qkv: tuple[jax.Array, ...], **_: Any) -> tuple[jax.Array, "_Cache"]:
        q, *new = qkv
        if self.rows is None:
            stored = (old.at[:, : q.shape[1]].set(x) for old, x in zip(self[:2], new, strict=True))
            return self._prefill(*qkv), type(self)(*stored)
        k, v = appended((self.k, self.v), tuple(x[:, 0] for x in new), self.rows)
        return self._decode(q, k, v), type(self)(k, v)

    def _prefill(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return pk.flash_attention(q, k, v, causal=True)

    def _decode(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return pk.decode_attention(q, k, v, self.rows)


class _CudnnCache(_Cache):
    def _prefill(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return cudnn_attention(q, k, v, is_causal=True)

    def _decode(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        ones = jnp.ones_like(self.rows)
        return cudnn_attention(q, k, v, query_seq_lengths=ones, key_value_seq_lengths=self.rows)


def timer(
    model: Any, batch: int, prompt: int, capacity: int, cudnn: bool
) -> Callable[[], tuple[float, float]]:
    """Gives a function that returns the seconds for the prompts, and for each greedy step."""
    (weights, structure), config = jax.tree.flatten(model), model.config
    shape = batch, capacity, config.kv_heads, config.head_dim

    def forward(weights: Any, tokens: Any, positions: Any, cache: Any, lengths: Any) -> Any:
        model = jax.tree.unflatten(structure, weights)
        with pk.use_implementation("xla"):
            hidden, cache = model.step(tokens, positions, cache, lengths)
            return model.logits(hidden[:, -1]).argmax(axis=1), cache

    @jax.jit
    def prefill(weights: Any, tokens: jax.Array) -> Any:
        empty = (_CudnnCache if cudnn else _Cache)(*[jnp.zeros(shape, jnp.bfloat16)] * 2)
        chosen, cache = forward(
            weights, tokens, jnp.arange(prompt), [empty] * len(config.windows), None
        )
        return chosen, jnp.full(batch, prompt), cache

    @functools.partial(jax.jit, donate_argnums=1)
    def decode(weights: Any, state: Any) -> Any:
        def step(_: Any, state: Any) -> Any:
            tokens, places, cache = state
            tokens, cache = forward(weights, tokens[:, None], places[:, None], cache, places + 1)
            return tokens, places + 1, cache

        return jax.lax.fori_loop(0, _STEPS, step, state)

    def run() -> tuple[float, float]:
        tokens, calls = jnp.arange(batch * prompt).reshape(batch, -1), (capacity - prompt) // _STEPS
        start = time.perf_counter()
        state = jax.block_until_ready(prefill(weights, tokens))
        middle = time.perf_counter()
        for _ in range(calls):
            state = decode(weights, state)
        jax.block_until_ready(state)
        return middle - start, (time.perf_counter() - middle) / max(calls * _STEPS, 1)

    return run
