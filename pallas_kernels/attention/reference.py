"""Attention in plain XLA."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.attention.dropout import Dropout
from pallas_kernels.attention.mask import Mask
from pallas_kernels.rope import Rope, apply_rope


@functools.partial(jax.jit, static_argnames="scale")
def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    q_rope: Rope | None,
    dropout: Dropout | None,
    *,
    scale: float,
) -> jax.Array:
    q_len, kv_len = q.shape[1], k.shape[1]
    q_index, key = jnp.arange(q_len)[:, None], jnp.arange(kv_len)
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
    return _masked_attention(*clear_and_rotate(mask, q, k, v, q_rope), visible, scale, dropout)


@functools.partial(jax.jit, static_argnames=("scale", "window"))
def decode(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    lengths: jax.Array,
    new: tuple[jax.Array, ...],
    *,
    scale: float,
    window: int | None,
) -> tuple[jax.Array, ...]:
    """The result; and if there is a `new` key and value, the caches that hold them."""
    if new:
        k, v = appended((k, v), new, lengths)
    key, end = jnp.arange(k.shape[1]), jnp.minimum(lengths, k.shape[1])[:, None, None]
    visible = key < end
    if window is not None:
        visible &= key >= end - window
    out = _masked_attention(q[:, None], k, zero_past(lengths, v), visible, scale)[:, 0]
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
    """A weight of zero does not cancel a NaN, so padding must be cleared."""
    if lengths is None:
        return x
    return jnp.where((jnp.arange(x.shape[1]) < lengths[:, None])[:, :, None, None], x, 0)


def _masked_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    visible: jax.Array,
    scale: float,
    dropout: Dropout | None = None,
) -> jax.Array:
    kv_heads, wide = k.shape[2], jnp.promote_types(q.dtype, jnp.float32)
    grouped = q.reshape(*q.shape[:2], kv_heads, q.shape[2] // kv_heads, q.shape[3])
    scores = scale * jnp.einsum("bqhgd,bkhd->bhgqk", grouped, k, preferred_element_type=wide)
    visible = visible[:, None, None]
    weights = jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(wide).min), axis=-1)
    if dropout:
        query_words = dropout.query_words.reshape(*scores.shape[:-1], 1)
        visible &= dropout.keeps(query_words, dropout.key_words[:, None, None, None])
        weights *= dropout.gain
    weights = jnp.where(visible, weights, 0).astype(v.dtype)  # A query that sees nothing gets 0.
    return jnp.einsum("bhgqk,bkhd->bqhgd", weights, v).reshape(q.shape)
