"""The softmaxes and cross-entropy in plain XLA, on `[rows, width]`."""

import functools

import jax
import jax.numpy as jnp


@functools.partial(jax.jit, static_argnames="log")
def softmax(x: jax.Array, *, log: bool) -> jax.Array:
    function = jax.nn.log_softmax if log else jax.nn.softmax
    return function(_widened(x)).astype(x.dtype) if x.size else x


@jax.jit
def losses(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns each row's loss, which is 0 for a negative label."""
    wide = _widened(logits)
    return jnp.where(labels < 0, 0, -picked(jax.nn.log_softmax(wide), labels))


def picked(x: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, labels[:, None], axis=1, mode="clip")[:, 0]


def _widened(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
