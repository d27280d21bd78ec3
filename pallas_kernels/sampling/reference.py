"""Sampling in plain XLA, around a search for the cutoff that a kernel can take over."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

ORDER_BITS = 30
_BITS = 5  # The search finds this many bits of the cutoff in each of its passes.


def cutoff(order: jax.Array, weights: jax.Array, needed: jax.Array) -> jax.Array:
    """Returns, for each row, the least `order` up to which the weights add up to `needed`."""
    everything = jnp.full_like(needed, 2**ORDER_BITS - 1, jnp.int32)
    search = functools.partial(_search, order, weights, needed)
    return lax.cond(jnp.isinf(needed).all(), lambda: everything, search)


def _search(order: jax.Array, weights: jax.Array, needed: jax.Array) -> jax.Array:
    found = jnp.zeros_like(needed, jnp.int32)
    for shift in reversed(range(0, ORDER_BITS, _BITS)):
        limits = found[:, None] + (jnp.arange(1, 2**_BITS, dtype=jnp.int32)[None] << shift)
        below = jnp.where(order[:, None] < limits[:, :, None], weights[:, None], 0).sum(axis=2)
        found += (below < needed[:, None]).sum(axis=1, dtype=jnp.int32) << shift
    return found


def sample(
    logits: jax.Array,
    keys: jax.Array,
    temperature: jax.Array,
    top_k: jax.Array | None,
    top_p: jax.Array | None,
    min_p: jax.Array | None,
    search: Callable[..., jax.Array],
) -> jax.Array:
    logits = logits.astype(jnp.float32)
    gaps = logits.max(axis=1, keepdims=True) - logits
    order = lax.bitcast_convert_type(gaps, jnp.int32) >> 1  # 30 bits that sort as gaps do.
    scores = -gaps / jnp.maximum(temperature, 1e-30)[:, None]
    if top_k is not None:
        last = search(order, jnp.ones_like(gaps), jnp.where(top_k < gaps.shape[1], top_k, jnp.inf))
        scores = jnp.where(order <= last[:, None], scores, -jnp.inf)
    if top_p is not None:
        weights = jnp.exp(scores)
        last = search(order, weights, jnp.where(top_p < 1, top_p * weights.sum(axis=1), jnp.inf))
        scores = jnp.where(order <= last[:, None], scores, -jnp.inf)
    if min_p is not None:
        scores = jnp.where(scores >= jnp.log(min_p.clip(0, 1))[:, None], scores, -jnp.inf)
    return jax.vmap(jax.random.categorical)(keys, scores)
