"""Attention in plain XLA."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.attention.mask import Mask
from pallas_kernels.attention.scoring import NO_SCORE, Scoring
from pallas_kernels.rope import Rope, apply_rope


@functools.partial(jax.jit, static_argnames="return_lse")
def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    scoring: Scoring,
    q_rope: Rope | None,
    *,
    return_lse: bool,
) -> Any:
    q_len = q.shape[1]
    kv_len = k.shape[1]
    q_index = jnp.arange(q_len)[:, None]
    key = jnp.arange(kv_len)
    position = q_index + kv_len - q_len
    visible = jnp.ones((1, q_len, kv_len), bool)
    if mask.reach_ahead is not None:
        visible &= key <= position + mask.reach_ahead
    if mask.reach_back is not None:
        visible &= key >= position - mask.reach_back
    if mask.segment_ids is not None:
        q_ids, kv_ids = mask.segment_ids
        visible &= q_ids[:, :, None] == kv_ids[:, None, :]
    if mask.q_lengths is not None:
        visible &= q_index < mask.q_lengths[:, None, None]
    if mask.kv_lengths is not None:
        visible &= key < mask.kv_lengths[:, None, None]
    visible = visible[:, None] if mask.visible is None else visible[:, None] & mask.visible
    operands = clear_and_rotate(mask, q, k, v, q_rope)
    out, lse = _masked_attention(*operands, visible, scoring, position - key)
    if mask.q_lengths is not None:  # Padding has no sink either.
        lse = jnp.where(q_index < mask.q_lengths[:, None, None], lse, -jnp.inf)
    return (out, lse) if return_lse else out


@functools.partial(jax.jit, static_argnames="window")
def decode(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    lengths: jax.Array,
    scoring: Scoring,
    new: tuple[jax.Array, ...],
    *,
    window: int | None,
) -> tuple[jax.Array, ...]:
    """Returns the result and, if there is a `new` key and value, the caches that hold them."""
    if new:
        k, v = appended((k, v), new, lengths)
    distances = jnp.minimum(lengths, k.shape[1])[:, None, None, None] - 1 - jnp.arange(k.shape[1])
    visible = (distances >= 0) & (distances < (window or k.shape[1]))
    values = zero_past(lengths, v)
    out = _masked_attention(q[:, None], k, values, visible, scoring, distances[:, None])[0][:, 0]
    return (out, k, v) if new else (out,)


def appended(
    caches: tuple[jax.Array, ...], new: tuple[jax.Array, ...], lengths: jax.Array
) -> list[jax.Array]:
    places = jnp.arange(len(lengths)), lengths - 1
    return [
        old.at[places].set(entry, mode="drop", unique_indices=True, wrap_negative_indices=False)
        for old, entry in zip(caches, new, strict=True)
    ]


def clear_and_rotate(
    mask: Mask, q: jax.Array, k: jax.Array, v: jax.Array, q_rope: Rope | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    q = zero_past(mask.q_lengths, q)
    q = q if q_rope is None else apply_rope(q, q_rope)
    return q, zero_past(mask.kv_lengths, k), zero_past(mask.kv_lengths, v)


def zero_past(lengths: jax.Array | None, x: jax.Array) -> jax.Array:
    """Zeroes the padding, since a weight of zero does not cancel a NaN."""
    if lengths is None:
        return x
    return jnp.where((jnp.arange(x.shape[1]) < lengths[:, None])[:, :, None, None], x, 0)


def _masked_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    visible: jax.Array,
    scoring: Scoring,
    distances: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Returns the result and its log-sum-exp.

    `visible` broadcasts to `[batch, heads, q_len, kv_len]`.
    """
    batch, q_len, heads, head_dim = q.shape
    kv_heads = k.shape[2]
    split = kv_heads, heads // kv_heads
    wide = jnp.promote_types(q.dtype, jnp.float32)
    grouped = q.reshape(batch, q_len, *split, head_dim)
    products = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, k, preferred_element_type=wide)
    visible = visible.reshape(
        len(visible), *(split if visible.shape[1] > 1 else (1, 1)), *visible.shape[2:]
    )
    scores = jnp.where(visible, scoring.scores(products, distances), -jnp.inf)

    sinks = scoring.sink_scores(kv_heads)
    row_max = jnp.maximum(scores.max(axis=4, keepdims=True, initial=NO_SCORE), sinks)
    row_max = jax.lax.stop_gradient(row_max)
    weights = jnp.exp(scores - row_max)
    total = weights.sum(axis=4, keepdims=True) + jnp.exp(sinks - row_max)
    divisor = jnp.where(total == 0, 1, total)  # A query that sees nothing gets 0.
    weights /= divisor
    if dropout := scoring.dropout:
        query_words = dropout.query_words.reshape(*scores.shape[:-1], 1)
        keeps = dropout.keeps(query_words, dropout.key_words[:, None, None, None])
        weights = jnp.where(keeps, weights * dropout.gain, 0)
    # Asked for the final order, einsum would swap its operands, which is slower on a CPU.
    out = jnp.einsum("bhgqk,bkhd->bhgqd", weights.astype(v.dtype), v).transpose(0, 3, 1, 2, 4)
    lse = jnp.where(total == 0, -jnp.inf, row_max + jnp.log(divisor)).reshape(batch, heads, q_len)
    return out.reshape(batch, q_len, heads, v.shape[3]), lse.swapaxes(1, 2)
