"""Rotary position embedding: the tables, and the rotation that kernels and XLA share."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_kernels.shapes import check_shape

type Rope = tuple[jax.Array, jax.Array]


def rope_tables(
    positions: ArrayLike, head_dim: int, theta: float = 10_000.0, scaling: ArrayLike = 1.0
) -> Rope:
    """Returns float32 `(cos, sin)`, each `[*positions.shape, head_dim / 2]`.

    Pair `i` turns by `position * scaling * theta ** (-2 * i / head_dim)`. `scaling` is a
    number, or one for each pair. Angles are computed in float32.
    """
    if head_dim % 2:
        raise ValueError(f"rope_tables: head_dim must be even, not {head_dim}")
    frequencies = theta ** -(np.arange(0, head_dim, 2) / head_dim) * scaling
    angles = jnp.asarray(positions, jnp.float32)[..., None] * frequencies.astype(jnp.float32)
    return jnp.cos(angles), jnp.sin(angles)


def apply_rope(x: jax.Array, rope: Rope) -> jax.Array:
    """Rotates `x[batch, seq, heads, head_dim]` in float32, as a pass of its own in XLA.

    Element `i` is paired with element `i + head_dim / 2`, as in Hugging Face checkpoints.
    The tables are `[seq, head_dim / 2]` or `[batch, seq, head_dim / 2]`. Prefer `rope=` on
    `qkv_projection`, which needs no extra pass.
    """
    cos, sin = checked_rope("apply_rope", rope, x.shape[:-2], x.shape[-1])
    return rotate(x.astype(jnp.float32), cos[..., None, :], sin[..., None, :]).astype(x.dtype)


def checked_rope(op: str, rope: Rope, tokens: tuple[int, ...], head_dim: int) -> Rope:
    """Returns float32 tables for `tokens`, which is `(..., seq)`, or says what is wrong."""
    if not isinstance(rope, tuple | list) or len(rope) != 2:
        raise TypeError(f"{op}: rope must be a pair (cos, sin), as rope_tables returns")
    if head_dim % 2:
        raise ValueError(f"{op}: RoPE needs an even head size, not {head_dim}")
    cos, sin = (jnp.asarray(table, jnp.float32) for table in rope)
    check_shape(op, "rope's cos", cos, (*tokens[-1:], head_dim // 2), (*tokens, head_dim // 2))
    check_shape(op, "rope's sin", sin, cos.shape)
    return cos, sin


def rotate(head: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    half = head.shape[-1] // 2
    x, y = head[..., :half], head[..., half:]
    return jnp.concatenate([x * cos - y * sin, y * cos + x * sin], axis=-1)
