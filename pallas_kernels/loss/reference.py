"""The loss in plain XLA, which holds all the logits."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.promotion import standard_promotion
from pallas_kernels.sharding import Split

ELSEWHERE = 2**30  # The label of a row whose class is on another device. It is out of bounds.


@dataclasses.dataclass(frozen=True)
class Options:
    transpose_w: bool
    softcap: float | None
    z_loss: float
    smoothing: float
    # The mesh axes over which the vocabulary is split. `w` is then one device's share of it.
    split: Split = None

    def vocabulary(self, w: jax.Array) -> int:
        return w.shape[0 if self.transpose_w else 1]

    @property
    def shares(self) -> int:
        return lax.axis_size(self.split) if self.split else 1

    def own_labels(self, labels: jax.Array, w: jax.Array) -> jax.Array:
        """Counts the labels from this device's first class. Those of others become `ELSEWHERE`."""
        if not self.split:
            return labels
        own = labels - lax.axis_index(self.split) * self.vocabulary(w)
        own = jnp.where((own >= 0) & (own < self.vocabulary(w)), own, ELSEWHERE)
        return jnp.where(labels < 0, labels, own)

    def total[T](self, parts: T) -> T:
        return lax.psum(parts, self.split) if self.split else parts

    def peak(self, parts: jax.Array) -> jax.Array:
        return lax.pmax(parts, self.split) if self.split else parts


@functools.partial(jax.jit, static_argnames="options")
def losses(x: jax.Array, w: jax.Array, labels: jax.Array, *, options: Options) -> jax.Array:
    """Returns the loss of each row of `x[rows, D]`, which is 0 for a negative label."""
    logits = capped(_logits(x, w.T if options.transpose_w else w), options.softcap)
    labels = options.own_labels(labels, w)
    picked = jnp.take_along_axis(logits, labels[:, None], axis=1, mode="clip")[:, 0]
    lse = jax.nn.logsumexp(logits, axis=1)
    mean = logits.mean(axis=1)
    if options.split:
        peak = options.peak(lax.stop_gradient(lse))
        parts = jnp.exp(lse - peak), jnp.where(labels == ELSEWHERE, 0, picked), mean
        total, picked, means = options.total(parts)
        lse = peak + jnp.log(total)
        mean = means / options.shares
    result = lse - picked
    if options.smoothing:
        result += options.smoothing * (picked - mean)
    if options.z_loss:
        result += options.z_loss * lse**2
    return jnp.where(labels < 0, 0, result)


def total_loss(
    x: jax.Array, w: jax.Array, labels: jax.Array, share: jax.Array, *, options: Options
) -> jax.Array:
    return share * losses(x, w, labels, options=options).sum()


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
    """Keeps the gradient's matmuls on the 16-bit tensor cores, although the logits are float32."""
    x, w = operands
    d_x, d_w = tangents
    logits = _logits(x, w)
    return logits, (d_x @ w + x @ d_w).astype(logits.dtype)
