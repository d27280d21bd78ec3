"""The public pooling ops: contracts, argument checks and dispatch."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.conv.window import Padding, Pair, checked_window
from pallas_kernels.dispatch import Implementation, Kernel, bind, dispatch, dtype_obstacle
from pallas_kernels.gpu import elementwise
from pallas_kernels.pool import kernel, reference
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.shapes import check_same_float_dtype
from pallas_kernels.sharding import over_batch


@standard_promotion()
def max_pool(
    x: jax.Array,
    window: Pair,
    stride: Pair | None = None,
    padding: Padding = "VALID",
    *,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Returns the maximum of each window of `x[batch, height, width, channels]`.

    The kernel takes bfloat16, float16 or float32, and windows of up to 32,768 pixels. Of equal
    maxima, the first gets the gradient.

    Args:
      window: a number, or one for each axis.
      stride: the same; by default the window, so that windows do not overlap.
      padding: as in `conv2d`. It never wins.
    """
    slides = checked_window("max_pool", x, window, window if stride is None else stride, padding)
    taps = slides[0].taps * slides[1].taps
    obstacle = None
    if taps > kernel.MOST_TAPS:
        obstacle = f"the kernel takes windows of up to {kernel.MOST_TAPS} pixels, not {taps}"
    passes = kernel.maximum, kernel.maximum_and_save, kernel.maximum_gradient, reference.maximum
    return _pool("max_pool", implementation, x, bind({"window": slides}, *passes), obstacle)


@standard_promotion()
def avg_pool(
    x: jax.Array,
    window: Pair,
    stride: Pair | None = None,
    padding: Padding = "VALID",
    *,
    count_include_pad: bool = True,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Returns the mean of each window, summed in float32. The arguments are as in `max_pool`.

    Padding counts as zeros, or not at all if `count_include_pad` is false.
    """
    slides = checked_window("avg_pool", x, window, window if stride is None else stride, padding)
    passes = kernel.average, kernel.average_and_save, kernel.average_gradient, reference.average
    options = {"window": slides, "count_padding": bool(count_include_pad)}
    return _pool("avg_pool", implementation, x, bind(options, *passes), None)


def _pool(
    op: str,
    implementation: Implementation,
    x: jax.Array,
    functions: Sequence[Callable[..., Any]],
    obstacle: str | None,
) -> jax.Array:
    check_same_float_dtype(op, x=x)
    run, save, gradient, plain = functions
    obstacle = (
        obstacle or dtype_obstacle(x.dtype, jnp.float32) or elementwise.obstacle(x.shape, x.dtype)
    )
    design = "a thread for each vector of channels"
    chosen = Kernel(run, design, obstacle, vjp=(save, gradient))
    return over_batch(
        op, lambda x: dispatch(op, implementation, chosen, plain, (x,), {"x": x}), x, batched=[True]
    )
