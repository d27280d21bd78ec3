"""The KV cache, and causal attention with or without it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from models.nn.dropout import Dropout


class LayerCache(NamedTuple):
    k: jax.Array  # [batch, capacity, kv_heads, head_dim]
    v: jax.Array


# Arrays for each layer, not one stack: a donated pytree is updated in place.
type Cache = list[LayerCache]


def attend(
    qkv: tuple[jax.Array, ...],
    positions: jax.Array,
    cache: LayerCache | None,
    dropout: Dropout,
    **options: Any,
) -> tuple[jax.Array, LayerCache]:
    """Returns the heads side by side, `[batch, seq, heads * head_dim]`, and the new cache.

    With no cache, the tokens are whole sequences, and their keys and values start one. With a
    cache there is one token in each row, which is written at `positions[batch, 1]`.
    """
    q, k, v = qkv
    if cache is None:
        options |= {
            "dropout_rate": dropout.rate,
            "dropout_key": dropout.key,
            "deterministic": False,
        }
        out, cache = pk.flash_attention(q, k, v, causal=True, **options), LayerCache(k, v)
    else:
        out, *caches = pk.decode_attention(q, *cache, positions[:, 0] + 1, new=(k, v), **options)
        cache = LayerCache(*caches)
    return out.reshape(*q.shape[:2], q.shape[2] * q.shape[3]), cache


def grow(cache: Cache, capacity: int) -> Cache:
    def pad(x: jax.Array) -> jax.Array:
        return jnp.pad(x, ((0, 0), (0, capacity - x.shape[1]), (0, 0), (0, 0)))

    return jax.tree.map(pad, cache)
