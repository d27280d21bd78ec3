"""Rotary position embedding: the tables, and the rotation that kernels and XLA share."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_kernels.promotion import standard_promotion
from pallas_kernels.shapes import check_pair, check_shape

type Rope = tuple[jax.Array, jax.Array]


@standard_promotion()
def rope_tables(
    positions: ArrayLike,
    head_dim: int | Sequence[int],
    theta: float = 10_000.0,
    scaling: ArrayLike = 1.0,
) -> Rope:
    """Returns float32 `(cos, sin)`, each `[*positions.shape, head_dim / 2]`.

    Pair `i` turns by `position * scaling * theta ** (-2 * i / head_dim)`. `scaling` is a
    number, or one for each pair. Angles are computed in float32.

    For positions on several axes, such as an image's rows and columns, `positions` is
    `[..., axes]` and `head_dim` has a size for each axis. Each axis turns its own share of the
    head as if that were a whole one, and the tables are `[..., sum(head_dim) / 2]`.
    """
    sizes = np.atleast_1d(head_dim)
    places = jnp.asarray(positions, jnp.float32)
    if (sizes % 2).any():
        raise ValueError(f"rope_tables: head_dim must be even, not {head_dim}")
    if np.ndim(head_dim) == 0:
        places = places[..., None]
    elif places.shape[-1:] == sizes.shape:
        places = jnp.repeat(places, sizes // 2, axis=-1)
    else:
        raise ValueError(
            f"rope_tables: for {len(sizes)} axes, positions must be [..., {len(sizes)}], "
            f"not {places.shape}"
        )
    frequencies = theta ** -np.concatenate([np.arange(0, n, 2) / n for n in sizes]) * scaling
    angles = places * frequencies.astype(jnp.float32)
    return jnp.cos(angles), jnp.sin(angles)


@standard_promotion()
def apply_rope(x: jax.Array, rope: Rope, *, interleaved: bool = False) -> jax.Array:
    """Rotates `x[batch, seq, heads, head_dim]` in float32, as a pass of its own in XLA.

    Element `i` is paired with element `i + head_dim / 2`, as in Hugging Face language models;
    with `interleaved`, element `2 * i` with `2 * i + 1`, as in FLUX. The tables are
    `[seq, head_dim / 2]` or `[batch, seq, head_dim / 2]`. Narrower ones rotate the start of each
    head as if that were a whole one. Prefer `rope=` on `qkv_projection` or `rms_norm`, which needs
    no extra pass.
    """
    cos, sin = checked_rope("apply_rope", rope, x.shape[:-2], x.shape[-1])
    rotated = rotate(x.astype(jnp.float32), cos[..., None, :], sin[..., None, :], interleaved)
    return rotated.astype(x.dtype)


def checked_rope(op: str, rope: Rope, tokens: tuple[int, ...], head_dim: int) -> Rope:
    """Returns float32 tables for `tokens`, which is `(..., seq)`, or says what is wrong."""
    check_pair(op, "rope", rope, "(cos, sin), as rope_tables returns")
    cos, sin = (jnp.asarray(table, jnp.float32) for table in rope)
    pairs = min((*cos.shape[-1:], head_dim // 2))
    check_shape(op, "rope's cos", cos, (*tokens[-1:], pairs), (*tokens, pairs))
    check_shape(op, "rope's sin", sin, cos.shape)
    return cos, sin


def rotate(head: jax.Array, cos: jax.Array, sin: jax.Array, interleaved: bool = False) -> jax.Array:
    half = cos.shape[-1]
    size = 2 * cos.shape[-1]
    pairs = (
        (slice(0, size, 2), slice(1, size, 2)) if interleaved else (slice(half), slice(half, size))
    )
    rotated = paired(*turned(head[..., pairs[0]], head[..., pairs[1]], cos, sin), interleaved)
    return jnp.concatenate([rotated, head[..., size:]], -1) if size < head.shape[-1] else rotated


def turned(
    x: jax.Array, y: jax.Array, cos: jax.Array, sin: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return x * cos - y * sin, y * cos + x * sin


def paired(first: jax.Array, second: jax.Array, interleaved: bool) -> jax.Array:
    """Makes heads of the first and the second elements of their pairs."""
    if not interleaved:
        return jnp.concatenate([first, second], axis=-1)
    return jnp.stack([first, second], axis=-1).reshape(*first.shape[:-1], 2 * first.shape[-1])
