"""Sampling in plain XLA, around a search for the cutoff that a kernel can take over."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

BITS, PASSES = 5, 6  # The search finds so many bits of the cutoff in each of its passes.


def cutoff(order: jax.Array, weights: jax.Array, needed: jax.Array) -> jax.Array:
    """For each row, the least `order` up to which the weights add up to `needed`."""
    found = jnp.zeros_like(needed, jnp.int32)
    for shift in reversed(range(0, BITS * PASSES, BITS)):
        limits = found[:, None] + (jnp.arange(1, 2**BITS, dtype=jnp.int32) << shift)
        below = jnp.where(order[:, None] < limits[:, :, None], weights[:, None], 0).sum(axis=2)
        found += (below < needed[:, None]).sum(axis=1, dtype=jnp.int32) << shift
    return found


def sample(
    logits: jax.Array,
    keys: jax.Array,
    temperature: jax.Array,
    top_k: jax.Array | None,
    top_p: jax.Array | None,
    search: Callable[..., jax.Array],
) -> jax.Array:
    logits = logits.astype(jnp.float32)
    gaps = logits.max(axis=1, keepdims=True) - logits
    order = lax.bitcast_convert_type(gaps, jnp.int32) >> 1  # 30 bits that sort as gaps do.
    scores = -gaps / jnp.maximum(temperature, 1e-30)
    if top_k is not None:
        last = search(order, jnp.ones_like(gaps), jnp.zeros_like(gaps[:, 0]) + top_k)
        scores = jnp.where(order <= last[:, None], scores, -jnp.inf)
    if top_p is not None:
        weights = jnp.exp(scores)
        last = search(order, weights, top_p * weights.sum(axis=1))
        scores = jnp.where((order <= last[:, None]) | (top_p >= 1), scores, -jnp.inf)
    return jax.vmap(jax.random.categorical)(keys, scores)
