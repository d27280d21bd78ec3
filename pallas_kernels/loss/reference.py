"""The loss in plain XLA, which holds all the logits."""

import functools

import jax
import jax.numpy as jnp


@functools.partial(jax.jit, static_argnames="transpose_w")
def total_loss(
    x: jax.Array, w: jax.Array, labels: jax.Array, share: jax.Array, *, transpose_w: bool
) -> jax.Array:
    """`share` times the summed loss of `x[rows, D]`. A negative label is ignored."""
    wide = jnp.promote_types(x.dtype, jnp.float32)
    logits = jnp.matmul(x, w.T if transpose_w else w, preferred_element_type=wide)
    picked = jnp.take_along_axis(logits, labels[:, None], axis=1, mode="clip")[:, 0]
    return share * jnp.where(labels < 0, 0, jax.nn.logsumexp(logits, axis=1) - picked).sum()
