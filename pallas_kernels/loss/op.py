"""The public loss: its contract, argument checks and dispatch."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_kernels.dispatch import Implementation, Kernel, bind, dispatch, dtype_obstacle
from pallas_kernels.loss import chunks, reference
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.shapes import check_same_float_dtype, checked_integers
from pallas_kernels.sharding import over_batch

_IGNORED = -100


@standard_promotion()
def linear_cross_entropy(
    x: jax.Array,
    w: jax.Array,
    labels: ArrayLike,
    *,
    transpose_w: bool = False,
    softcap: float | None = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Returns the mean cross-entropy of the logits `x @ w` against `labels`, in float32.

    The kernel takes bfloat16 or float16, and any V. Logits are float32 and stay in registers.
    For a gradient it holds 16-bit exponentials for one chunk of rows at a time.

    Args:
      x: `[..., D]`.
      w: `[D, V]`, or `[V, D]` with `transpose_w`, as a tied embedding is.
      labels: integers `[...]`. A label of -100 is left out of the mean, which is 0 if all
        are. Any other label outside `[0, V)` makes the loss NaN.
      softcap: a positive Python number. The logits become `softcap * tanh(logits / softcap)`.
    """
    op = "linear_cross_entropy"
    check_same_float_dtype(op, x=x, w=w)
    if x.ndim == 0 or w.ndim != 2 or w.shape[transpose_w] != x.shape[-1] or not w.size:
        form = "[V, D]" if transpose_w else "[D, V]"
        raise ValueError(f"{op}: x must be [..., D] and w {form}, not {x.shape} and {w.shape}")
    if softcap is not None and not 0 < softcap < jnp.inf:
        raise ValueError(f"{op}: softcap must be positive, not {softcap}")
    labels, share = checked_labels(op, labels, x, w.shape[not transpose_w])

    functions = chunks.total_loss, chunks.forward, reference.total_loss
    run, forward, total_loss = bind({"transpose_w": transpose_w, "softcap": softcap}, *functions)
    design = "GEMM with a softmax epilogue"
    kernel = Kernel(run, design, dtype_obstacle(x.dtype), vjp=(forward, chunks.backward))

    def part(x: jax.Array, w: jax.Array, labels: jax.Array, share: jax.Array) -> jax.Array:
        operands = x.reshape(labels.size, x.shape[-1]), w, labels.ravel(), share
        return dispatch(op, implementation, kernel, total_loss, operands, {"x": x, "w": w})[None]

    batched = x.ndim > 1
    return over_batch(part, x, w, labels, share, batched=(batched, False, batched, False)).sum()


def checked_labels(
    op: str, labels: ArrayLike, x: jax.Array, classes: int
) -> tuple[jax.Array, jax.Array]:
    """The labels of `x`'s rows, and each one's share of the mean: NaN if any is out of range."""
    labels = checked_integers(op, "labels", labels, x.shape[:-1])
    counted = labels != _IGNORED
    wrong = counted & ((labels < 0) | (labels >= classes))
    count = jnp.maximum(counted.sum(), 1).astype(jnp.promote_types(x.dtype, jnp.float32))
    return labels, jnp.where(wrong.any(), jnp.nan, 1 / count)
