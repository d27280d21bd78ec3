"""The public convolution: its contract, argument checks and dispatch."""

from typing import Any

import jax

from pallas_kernels.activation.reference import Activation, check_activation
from pallas_kernels.conv import passes, reference
from pallas_kernels.conv.window import Padding, Pair, checked_window
from pallas_kernels.dispatch import Implementation, Kernel, bind, dispatch, dtype_obstacle
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.shapes import check_same_float_dtype, check_shape
from pallas_kernels.sharding import over_batch


@standard_promotion()
def conv2d(
    x: jax.Array,
    w: jax.Array,
    stride: Pair = 1,
    padding: Padding = "SAME",
    dilation: Pair = 1,
    bias: jax.Array | None = None,
    activation: Activation | None = None,
    residual: jax.Array | None = None,
    *,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Returns `activation(convolution(x, w) + bias + residual)`, as `[batch, height, width, out]`.

    The residual comes before the activation, as in a ResNet; in `matmul` it comes after. The
    kernel takes bfloat16 or float16, and works in float32 until the final rounding.

    Args:
      x: `[batch, height, width, in]`.
      w: `[window height, window width, in, out]`. It is not flipped.
      stride, dilation: a number, or one for each axis.
      padding: "SAME" or "VALID", as in JAX; a number for all four sides, as in PyTorch; or for
        each axis a number or a pair `(before, after)`. With a stride, "SAME" can put more
        after than before, so give a PyTorch checkpoint its number.
      bias: `[out]`.
      activation: as in `matmul`.
      residual: like the result.
    """
    op = "conv2d"
    check_same_float_dtype(op, x=x, w=w, **({} if residual is None else {"residual": residual}))
    if x.ndim != 4 or w.ndim != 4 or w.shape[2] != x.shape[3]:
        raise ValueError(
            f"{op}: x must be [batch, height, width, in] and w [height, width, in, out], "
            f"not {x.shape} and {w.shape}"
        )
    window = checked_window(op, x, w.shape[:2], stride, padding, dilation)
    check_shape(op, "bias", bias, w.shape[3:])
    check_shape(op, "residual", residual, (len(x), *(s.outputs for s in window), w.shape[3]))
    check_activation(op, activation, None)

    functions = passes.convolve, passes.convolve_and_save, passes.gradients, reference.convolve
    run, save, gradients, plain = bind({"window": window, "activation": activation}, *functions)
    kernel = Kernel(
        run, "implicit GEMM", dtype_obstacle(x.dtype), hopper_only=True, vjp=(save, gradients)
    )

    def convolve(*operands: Any) -> jax.Array:
        return dispatch(
            op, implementation, kernel, plain, operands, {"x": operands[0], "w": operands[1]}
        )

    return over_batch(op, convolve, x, w, bias, residual, batched=(True, False, False, True))
