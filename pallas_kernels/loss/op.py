"""The public loss: its contract, argument checks and dispatch."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_kernels.dispatch import Implementation, Kernel, bind, dispatch, dtype_obstacle
from pallas_kernels.loss import chunks, reference
from pallas_kernels.loss.reference import Options
from pallas_kernels.matmul.splits import Splits
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.shapes import check_same_float_dtype, checked_integers
from pallas_kernels.sharding import devices

_IGNORED = -100
_DESIGN = "GEMM with a softmax epilogue"


@standard_promotion()
def linear_cross_entropy(
    x: jax.Array,
    w: jax.Array,
    labels: ArrayLike,
    *,
    transpose_w: bool = False,
    reduction: Literal["mean", "sum", "none"] = "mean",
    softcap: float | None = None,
    z_loss: float = 0.0,
    label_smoothing: float = 0.0,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Returns the cross-entropy of the logits `x @ w` against `labels`, in float32.

    The kernel takes bfloat16 or float16, and any V. Logits are float32 and stay in registers.
    For a gradient it holds 16-bit exponentials for one chunk of rows at a time. With no reduction,
    label smoothing, or a V that is split over devices, the gradient computes the logits again,
    which is a fourth matmul.

    Args:
      x: `[..., D]`.
      w: `[D, V]`, or `[V, D]` with `transpose_w`, as a tied embedding is.
      labels: integers `[...]`. A label of -100 has a loss of 0 and is left out of the mean, which
        is 0 if all are. Any other label outside `[0, V)` makes its loss NaN.
      reduction: "mean", "sum", or "none" for each token's loss, in the shape of `labels`.
      softcap: a positive Python number. The logits become `softcap * tanh(logits / softcap)`.
      z_loss: a Python number. Each loss gains `z_loss * logsumexp(logits) ** 2`.
      label_smoothing: a Python number from 0 to 1. That share of the target is spread evenly over
        all V classes, as in PyTorch and Optax.
    """
    op = "linear_cross_entropy"
    check_same_float_dtype(op, x=x, w=w)
    if x.ndim == 0 or w.ndim != 2 or w.shape[transpose_w] != x.shape[-1] or not w.size:
        form = "[V, D]" if transpose_w else "[D, V]"
        raise ValueError(f"{op}: x must be [..., D] and w {form}, not {x.shape} and {w.shape}")
    if softcap is not None and not 0 < softcap < jnp.inf:
        raise ValueError(f"{op}: softcap must be positive, not {softcap}")
    if not 0 <= z_loss < jnp.inf:
        raise ValueError(f"{op}: z_loss must be at least 0, not {z_loss}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"{op}: label_smoothing must be from 0 to 1, not {label_smoothing}")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{op}: reduction must be mean, sum or none, not {reduction!r}")
    labels, share = checked_labels(op, labels, x, w.shape[not transpose_w], reduction)
    splits = Splits.find(op, x, [w], (), (False, transpose_w), residual=labels[..., None])
    splits = dataclasses.replace(splits, k=None)  # A softmax needs whole logits.
    [of_classes] = splits.ns
    split = of_classes if of_classes and devices(splits.mesh, of_classes) > 1 else None
    options = Options(bool(transpose_w), softcap, float(z_loss), float(label_smoothing), split)

    by_token = reduction == "none" or bool(label_smoothing or split)
    functions = (
        (chunks.losses, chunks.losses_forward, chunks.losses_backward, reference.losses)
        if by_token
        else (chunks.total_loss, chunks.total_forward, chunks.total_backward, reference.total_loss)
    )
    run, forward, backward, plain = bind({"options": options}, *functions)
    kernel = Kernel(run, _DESIGN, dtype_obstacle(x.dtype), vjp=(forward, backward))

    def part(x: jax.Array, w: jax.Array, labels: jax.Array, *share: jax.Array) -> jax.Array:
        operands = x.reshape(labels.size, x.shape[-1]), w, labels.ravel(), *share
        result = dispatch(op, implementation, kernel, plain, operands, {"x": x, "w": w})
        return result.reshape(labels.shape if by_token else (1,) * labels.ndim)

    operands = {
        "x": (x, splits.rows),
        "w": (w, splits.of_weight(w, split, transpose_w)),
        "labels": (labels, splits.rows),
    }
    if not by_token:
        return splits.run(part, operands | {"share": (share, ())}, jax.P(*splits.rows)).sum()
    losses = share * splits.run(part, operands, jax.P(*splits.rows))
    return losses if reduction == "none" else losses.sum()


def checked_labels(
    op: str, labels: ArrayLike, x: jax.Array, classes: int, reduction: str = "mean"
) -> tuple[jax.Array, jax.Array]:
    """Returns the labels of `x`'s rows, and their losses' factor, which a wrong label makes NaN."""
    labels = checked_integers(op, "labels", labels, x.shape[:-1])
    counted = labels != _IGNORED
    wrong = counted & ((labels < 0) | (labels >= classes))
    count = jnp.maximum(counted.sum(), 1) if reduction == "mean" else jnp.int32(1)
    share = 1 / count.astype(jnp.promote_types(x.dtype, jnp.float32))
    return labels, jnp.where(wrong if reduction == "none" else wrong.any(), jnp.nan, share)
