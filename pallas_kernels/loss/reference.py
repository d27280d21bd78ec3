"""The loss in plain XLA, which holds all the logits."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.promotion import standard_promotion


@functools.partial(jax.jit, static_argnames=("transpose_w", "softcap"))
def total_loss(
    x: jax.Array,
    w: jax.Array,
    labels: jax.Array,
    share: jax.Array,
    *,
    transpose_w: bool,
    softcap: float | None,
) -> jax.Array:
    """`share` times the summed loss of `x[rows, D]`. A negative label is ignored."""
    logits = capped(_logits(x, w.T if transpose_w else w), softcap)
    picked = jnp.take_along_axis(logits, labels[:, None], axis=1, mode="clip")[:, 0]
    return share * jnp.where(labels < 0, 0, jax.nn.logsumexp(logits, axis=1) - picked).sum()


def capped(logits: jax.Array, softcap: float | None) -> jax.Array:
    return logits if softcap is None else softcap * jnp.tanh(logits / softcap)


@jax.custom_jvp
def _logits(x: jax.Array, w: jax.Array) -> jax.Array:
    return jnp.matmul(x, w, preferred_element_type=jnp.promote_types(x.dtype, jnp.float32))


@_logits.defjvp
@standard_promotion()
def _logits_jvp(
    operands: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """The logits are float32, but their gradient's matmuls stay on the 16-bit tensor cores."""
    (x, w), (d_x, d_w) = operands, tangents
    logits = _logits(x, w)
    return logits, (d_x @ w + x @ d_w).astype(logits.dtype)
