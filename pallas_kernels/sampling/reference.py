"""Sampling in plain XLA, around a search for the cutoff that a kernel can take over."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

ORDER_BITS = 30
_BITS = 5  # The search finds this many bits of the cutoff in each of its passes.
_BLOCK = 128  # Tokens that a draw first chooses together.
_HOTTEST = 1e30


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
    """Draws from the tokens that the filters keep.

    Top-p's cutoff is searched for only in the rows whose first draw falls outside it. Those rows
    draw again from inside it, which gives each token its exact probability.
    """
    logits = logits.astype(jnp.float32)
    temperature = temperature.clip(0, _HOTTEST)[:, None]
    gaps = logits.max(axis=1, keepdims=True) - logits
    order = lax.bitcast_convert_type(gaps, jnp.int32) >> 1  # 30 bits that sort as gaps do.
    scores = -gaps * _inverse(temperature)
    if top_k is not None:
        last = search(order, jnp.ones_like(gaps), jnp.where(top_k < gaps.shape[1], top_k, jnp.inf))
        logits, scores = (jnp.where(order <= last[:, None], x, -jnp.inf) for x in (logits, scores))
    if min_p is not None:
        logits = jnp.where(scores >= jnp.log(min_p.clip(0, 1))[:, None], logits, -jnp.inf)
    first = _draw(logits, keys, temperature)
    if top_p is None:
        return first

    weights = jnp.exp(scores)
    needed = jnp.where(top_p < 1, top_p * weights.sum(axis=1), jnp.inf)
    is_likelier = order < jnp.take_along_axis(order, first[:, None], 1)
    is_inside = jnp.where(is_likelier, weights, 0).sum(axis=1) < needed
    last = search(order, weights, jnp.where(is_inside, jnp.inf, needed))
    other_keys = jax.vmap(lambda key: jax.random.fold_in(key, 1))(keys)
    second = _draw(jnp.where(order <= last[:, None], logits, -jnp.inf), other_keys, temperature)
    return jnp.where(is_inside, first, second)


def _draw(logits: jax.Array, keys: jax.Array, temperature: jax.Array) -> jax.Array:
    """Draws a block of tokens, and then a token in it, each by the Gumbel-max trick.

    A random number for every token would take several times as long as reading the logits. The
    noise is scaled in place of the logits, so a temperature of 0 gives the first likeliest token.
    """
    padded = jnp.pad(logits, ((0, 0), (0, -logits.shape[1] % _BLOCK)), constant_values=-jnp.inf)
    blocks = padded.reshape(len(logits), padded.shape[1] // _BLOCK, _BLOCK)
    peaks = blocks.max(axis=2)
    gaps = jnp.maximum(peaks, jnp.finfo(jnp.float32).min)[:, :, None] - blocks
    totals = jnp.exp(-gaps * _inverse(temperature)[:, :, None]).sum(axis=2)
    count = _BLOCK + peaks.shape[1]
    noise = jax.vmap(lambda key: jax.random.gumbel(key, (count,), jnp.float32))(keys)
    block_scores = peaks + temperature * (jnp.log(jnp.maximum(totals, 1)) + noise[:, _BLOCK:])
    block = block_scores.argmax(axis=1)
    members = jnp.take_along_axis(blocks, block[:, None, None], 1)[:, 0]
    return block * _BLOCK + (members + temperature * noise[:, :_BLOCK]).argmax(axis=1)


def _inverse(temperature: jax.Array) -> jax.Array:
    return 1 / jnp.maximum(temperature, 1 / _HOTTEST)
