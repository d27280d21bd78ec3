"""Our Llama in plain JAX: XLA's ops or cuDNN's attention, a static batch and a contiguous cache."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from models.nn.dropout import Dropout
from models.text.base import LanguageModel
from models.text.layouts import QKV
from models.text.state import Paged, State
from pallas_kernels.attention.reference import appended

_STEPS = 16  # Each call takes this many, so that the host keeps up.

cudnn_attention = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")


class _Contiguous(NamedTuple):
    """An attention layout whose keys and values are `[batch, capacity, kv_heads, head_dim]`."""

    lengths: Any = None  # Each row's length, or None for a prompt.

    def attend(
        self, qkv: QKV, spec: Paged, state: State, dropout: Dropout, **options: Any
    ) -> tuple[jax.Array, State]:
        q, *new = qkv
        if self.lengths is None:
            stored = (old.at[:, : q.shape[1]].set(x) for old, x in zip(state, new, strict=True))
            return self._prefill(*qkv), tuple(stored)
        k, v = appended(state, tuple(x[:, 0] for x in new), self.lengths)
        return self._decode(q, k, v), (k, v)

    def _prefill(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return pk.flash_attention(q, k, v, causal=True)

    def _decode(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return pk.decode_attention(q, k, v, self.lengths)


class _Cudnn(_Contiguous):
    def _prefill(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return cudnn_attention(q, k, v, is_causal=True)

    def _decode(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        ones = jnp.ones_like(self.lengths)
        return cudnn_attention(q, k, v, query_seq_lengths=ones, key_value_seq_lengths=self.lengths)


def timer(
    model: LanguageModel, batch: int, prompt: int, capacity: int, cudnn: bool
) -> Callable[[], tuple[float, float]]:
    """Gives a function that returns the seconds for the prompts, and for each greedy step."""
    weights, structure = jax.tree.flatten(model)
    layout = _Cudnn if cudnn else _Contiguous
    empty_shapes = [(batch, capacity, *shape) for shape in model.config.paged_specs[0].shapes]
    layers = len(model.config.layers)

    def forward(weights: Any, tokens: Any, positions: Any, cache: Any, lengths: Any) -> Any:
        model = jax.tree.unflatten(structure, weights)
        with pk.use_implementation("xla"):
            hidden, cache = model.extend(tokens, positions, cache, layout(lengths))
            return model.logits(hidden[:, -1]).argmax(axis=1), cache

    @jax.jit
    def prefill(weights: Any, tokens: jax.Array) -> Any:
        empty = tuple(jnp.zeros(shape, jnp.bfloat16) for shape in empty_shapes)
        chosen, cache = forward(weights, tokens, jnp.arange(prompt), [empty] * layers, None)
        return chosen, jnp.full(batch, prompt), cache

    @functools.partial(jax.jit, donate_argnums=1)
    def decode(weights: Any, state: Any) -> Any:
        def step(_: Any, state: Any) -> Any:
            tokens, places, cache = state
            tokens, cache = forward(weights, tokens[:, None], places[:, None], cache, places + 1)
            return tokens, places + 1, cache

        return jax.lax.fori_loop(0, _STEPS, step, state)

    def run() -> tuple[float, float]:
        tokens = jnp.arange(batch * prompt).reshape(batch, -1)
        calls = (capacity - prompt) // _STEPS
        start = time.perf_counter()
        state = jax.block_until_ready(prefill(weights, tokens))
        middle = time.perf_counter()
        for _ in range(calls):
            state = decode(weights, state)
        jax.block_until_ready(state)
        return middle - start, (time.perf_counter() - middle) / max(calls * _STEPS, 1)

    return run
