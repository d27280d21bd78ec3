"""The matmul for training in fp8: it and both of its gradients are the 8-bit GEMM.

Each of the three rounds its own operands, with a scale for each row and column of its result. So
no scale depends on an earlier step, and an outlier coarsens only the sums that it is part of.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from pallas_kernels.dispatch import Implementation, Kernel, dispatch, dtype_obstacle
from pallas_kernels.matmul.problem import Output, Problem
from pallas_kernels.matmul.quantized import reference, sm90_8bit
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.quant.op import quantize
from pallas_kernels.shapes import check_same_float_dtype
from pallas_kernels.sharding import over_batch

_OP = "fp8_matmul"

type _Solve = Callable[..., tuple[jax.Array, ...]]


@standard_promotion()
def fp8_matmul(
    x: jax.Array,
    w: jax.Array,
    *,
    transpose_w: bool = False,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Returns `x @ w` in x's dtype, from operands that are rounded to float8_e4m3fn.

    The two matmuls of its gradient round theirs too, and treat the first rounding as exact. The
    kernel needs Hopper, and bfloat16 or float32. XLA does the rounding, in passes of its own.

    Args:
      x: `[..., K]`.
      w: `[K, N]`, or `[N, K]` with `transpose_w`.
    """
    check_same_float_dtype(_OP, x=x, w=w)
    if x.ndim == 0 or w.ndim != 2 or w.shape[transpose_w] != x.shape[-1]:
        form = "[N, K]" if transpose_w else "[K, N]"
        raise ValueError(f"{_OP}: x must be [..., K] and w {form}, not {x.shape} and {w.shape}")
    if x.dtype == "float16":
        raise TypeError(f"{_OP}: float16 lacks the range for a gradient's scales; use bfloat16")
    run, *vjp = (functools.partial(f, sm90_8bit.solve) for f in (_product, _forward, _backward))
    obstacle = dtype_obstacle(x.dtype, "float32")
    kernel = Kernel(run, "8-bit GEMM", obstacle, hopper_only=True, vjp=(vjp[0], vjp[1]))

    def multiply(x: jax.Array, w: jax.Array) -> jax.Array:
        operands = jax.lax.collapse(x[None], 0, -1), w.T if transpose_w else w
        result = dispatch(_OP, implementation, kernel, _reference, operands, {"x": x, "w": w})
        return result.reshape(*x.shape[:-1], result.shape[1])

    return over_batch(multiply, x, w, batched=(x.ndim > 1, False))


@standard_promotion()
def _product(solve: _Solve, a: jax.Array, b: jax.Array, **target: Any) -> jax.Array:
    if not (a.size and b.size):
        return a @ b
    rows, columns = quantize(a[None], "fp8", None, axis=-1), quantize(b, "fp8", None)
    return solve(Problem(rows, (Output((columns,)),), a.dtype), **target)[0][0]


def _forward(solve: _Solve, x: jax.Array, w: jax.Array, **target: Any) -> tuple[jax.Array, Any]:
    return _product(solve, x, w, **target), (x, w)


def _backward(solve: _Solve, saved: Any, d_y: jax.Array, **target: Any) -> tuple[jax.Array, ...]:
    x, w = saved
    return _product(solve, d_y, w.T, **target), _product(solve, x.T, d_y, **target)


_reference = jax.custom_vjp(lambda x, w: _product(reference.solve, x, w))
_reference.defvjp(
    functools.partial(_forward, reference.solve), functools.partial(_backward, reference.solve)
)
