"""The norms in plain XLA."""

import functools

import jax
import jax.numpy as jnp
from jax import lax


@functools.partial(jax.jit, static_argnames=("eps", "center"))
def normalize(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    *,
    eps: float,
    center: bool,
) -> tuple[jax.Array, ...]:
    """Returns the normalised rows, then `x + residual` if there is a residual."""
    total = x if residual is None else x + residual
    y = total.astype(jnp.promote_types(x.dtype, jnp.float32))
    if center:
        y -= y.mean(-1, keepdims=True)
    y = y * lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + eps) * scale
    y = (y if bias is None else y + bias).astype(x.dtype)
    return (y,) if residual is None else (y, total)
