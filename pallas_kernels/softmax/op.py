"""The public softmaxes and cross-entropy: contracts, argument checks and dispatch."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_kernels.dispatch import Implementation, Kernel, bind, dispatch, dtype_obstacle
from pallas_kernels.loss.op import checked_labels
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.shapes import check_same_float_dtype
from pallas_kernels.sharding import over_batch
from pallas_kernels.softmax import kernel, reference

_DESIGN = "rows in registers, or long ones in chunks"


@standard_promotion()
def softmax(x: jax.Array, *, implementation: Implementation = "auto") -> jax.Array:
    """Returns the softmax of `x[..., width]` over the last axis, in `x`'s dtype.

    The kernel takes bfloat16, float16 or float32 and any width, and computes in float32. Minus
    infinity masks a value. A row with nothing else gives NaN, as in `jax.nn.softmax`.
    """
    return _softmax("softmax", implementation, x, log=False)


@standard_promotion()
def log_softmax(x: jax.Array, *, implementation: Implementation = "auto") -> jax.Array:
    """Returns the logarithm of `softmax(x)`, without rounding the probabilities first."""
    return _softmax("log_softmax", implementation, x, log=True)


@standard_promotion()
def cross_entropy(
    logits: jax.Array, labels: ArrayLike, *, implementation: Implementation = "auto"
) -> jax.Array:
    """Returns the mean cross-entropy of `logits[..., classes]` against `labels[...]`, in float32.

    Labels are as in `linear_cross_entropy`, which never stores the logits: -100 is left out of
    the mean, and any other outside `[0, classes)` makes the loss NaN. Dtypes are as in `softmax`.
    """
    op = "cross_entropy"
    check_same_float_dtype(op, logits=logits)
    if logits.ndim == 0 or not logits.shape[-1]:
        raise ValueError(f"{op}: logits must be [..., classes], not {logits.shape}")
    labels, share = checked_labels(op, labels, logits, logits.shape[-1])
    obstacle = dtype_obstacle(logits.dtype, jnp.float32)
    vjp = kernel.losses_and_save, kernel.losses_gradient
    chosen = Kernel(kernel.losses, _DESIGN, obstacle, vjp=vjp)

    def losses(logits: jax.Array, labels: jax.Array) -> jax.Array:
        operands = _rows(logits), labels.ravel()
        named = {"logits": logits}
        return dispatch(op, implementation, chosen, reference.losses, operands, named)

    return share * over_batch(op, losses, logits, labels, batched=[logits.ndim > 1] * 2).sum()


def _softmax(op: str, implementation: Implementation, x: jax.Array, log: bool) -> jax.Array:
    check_same_float_dtype(op, x=x)
    if x.ndim == 0:
        raise ValueError(f"{op}: x must have at least one axis")
    passes = kernel.softmax, kernel.softmax_and_save, kernel.softmax_gradient
    run, save, gradient, plain = bind({"log": log}, *passes, reference.softmax)
    obstacle = dtype_obstacle(x.dtype, jnp.float32)
    chosen = Kernel(run, _DESIGN, obstacle, vjp=(save, gradient))

    def normalize(x: jax.Array) -> jax.Array:
        return dispatch(op, implementation, chosen, plain, (_rows(x),), {"x": x}).reshape(x.shape)

    return over_batch(op, normalize, x, batched=[x.ndim > 1])


def _rows(x: jax.Array) -> jax.Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
