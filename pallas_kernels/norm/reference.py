"""The norms in plain XLA."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.rope import Rope, rotate


@dataclasses.dataclass(frozen=True)
class Options:
    eps: float
    center: bool
    heads: int = 1  # Rows that share a row of RoPE's tables, which then repeat.
    interleaved: bool = False
    keeps: bool = False  # There is no residual, and `x` is returned in the place of their sum.
    adds_after: bool = False  # The residual is added to the result, and there is no sum to return.


@functools.partial(jax.jit, static_argnames="options")
def normalize(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    rope: Rope | None,
    *,
    options: Options,
) -> tuple[jax.Array, ...]:
    """Returns the normalised rows, then `x + residual` if there is a residual.

    `x` is `[samples, rows, width]`, and the scale and the bias are `[samples, width]`.
    """
    skip, residual = (residual, None) if options.adds_after else (None, residual)
    total = x if residual is None else x + residual
    y = total.astype(jnp.promote_types(x.dtype, jnp.float32))
    if options.center:
        y -= y.mean(-1, keepdims=True)
    y = y * lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + options.eps) * scale[:, None]
    if bias is not None:
        y += bias[:, None]
    if rope is not None and x.size:
        cos, sin = (table[:, None] for table in rope)
        # Fusing the norm with the rotation, XLA 0.11.2 gives wrong values on a GPU for some shapes.
        heads = lax.optimization_barrier(y).reshape(-1, len(cos), options.heads, x.shape[-1])
        y = rotate(heads, cos, sin, options.interleaved).reshape(x.shape)
    y = (y if skip is None else y + skip).astype(x.dtype)
    return (y, total) if options.keeps or residual is not None else (y,)
