"""GroupNorm in plain XLA."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from pallas_kernels.activation.reference import ACTIVATIONS, Activation


@dataclasses.dataclass(frozen=True)
class Options:
    groups: int
    eps: float
    activation: Activation | None


@functools.partial(jax.jit, static_argnames="options")
def normalize(x: jax.Array, scale: jax.Array, bias: jax.Array, *, options: Options) -> jax.Array:
    """Normalizes `x[samples, pixels, channels]`."""
    y = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    y = y.reshape(*x.shape[:2], options.groups, x.shape[2] // options.groups)
    y -= y.mean((1, 3), keepdims=True)
    y *= jax.lax.rsqrt(jnp.square(y).mean((1, 3), keepdims=True) + options.eps)
    y = y.reshape(x.shape) * scale + bias
    return (ACTIVATIONS[options.activation](y) if options.activation else y).astype(x.dtype)
