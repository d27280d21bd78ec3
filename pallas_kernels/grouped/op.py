"""`grouped_matmul`: its contract, argument checks, dispatch and VJP."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.dispatch import Implementation, Kernel, dispatch, dtype_obstacle
from pallas_kernels.grouped import reference, select
from pallas_kernels.grouped.problem import Grouped, running_sum
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.quant.quantized import Quantized
from pallas_kernels.shapes import check_same_float_dtype, checked_integers
from pallas_kernels.sharding import over_batch
from pallas_kernels.target import Target


@standard_promotion()
def grouped_matmul(
    x: jax.Array,
    w: jax.Array | Quantized,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    transpose_w: bool = False,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Multiplies each group of rows by a weight of its own, as `jax.lax.ragged_dot` does.

    Returns `[M, N]`, summed in float32. The sizes are data, so they cause no compilation. Rows past
    the last group give zeros, and an empty group's gradient is zero. The kernel takes bfloat16 and
    float16.

    Args:
      x: `[M, K]`, with the groups' rows end to end.
      w: `[groups, K, N]`, or with `transpose_w` `[groups, N, K]`. It may be `Quantized`, and then
        has no gradient.
      group_sizes: integers `[groups]`. A negative one counts as 0, and the groups stop at row M.
      precision: for float32, which XLA multiplies.
      preferred_element_type: of the result; by default that of `x`.
    """
    op = "grouped_matmul"
    is_packed = isinstance(w, Quantized)
    if isinstance(w, Quantized) and (transpose_w or w.axis != -2):
        raise ValueError(f"{op}: quantized weights must be [groups, K, N], with axis=-2")
    if x.ndim != 2 or w.ndim != 3 or x.shape[1] != w.shape[2 if transpose_w else 1]:
        wanted = "[groups, N, K]" if transpose_w else "[groups, K, N]"
        raise ValueError(f"{op}: x must be [M, K] and w {wanted}, not {x.shape} and {w.shape}")
    check_same_float_dtype(op, x=x, w=w)
    sizes = checked_integers(op, "group_sizes", group_sizes, w.shape[:1])
    out_dtype = jnp.dtype(preferred_element_type or x.dtype)
    if not x.size or not w.size:
        return jnp.zeros((len(x), w.shape[1 if transpose_w else 2]), out_dtype)

    def multiply(x: jax.Array, w: Any, sizes: jax.Array) -> jax.Array:
        sizes = jnp.clip(sizes, 0, len(x))
        if len(x) * len(sizes) < 2**31:
            ends = jnp.minimum(running_sum(sizes), len(x))
        else:  # The sum could overflow.
            ends = lax.associative_scan(lambda a, b: a + jnp.minimum(b, len(x) - a), sizes)
        grouped = Grouped(x, w, ends, out_dtype, transpose_w, fills=True)
        obstacle = dtype_obstacle(x.dtype) or dtype_obstacle(out_dtype, jnp.float32)
        design = "grouped weight-only mma GEMM" if is_packed else "grouped persistent GEMM"
        portable = None if is_packed else "grouped mma GEMM"
        kernel = Kernel(_run, design, obstacle, portable_design=portable, vjp=(_forward, _backward))
        plain = functools.partial(reference.solve, precision=precision)
        return dispatch(op, implementation, kernel, plain, (grouped,), {"x": x, "w": w})

    return over_batch(op, multiply, x, w, sizes, batched=(False, False, False))


def _run(grouped: Grouped, target: Target) -> jax.Array:
    return select.solve(grouped, target)[0]


def _forward(grouped: Grouped, target: Target) -> tuple[jax.Array, Grouped]:
    return _run(grouped, target), grouped


def _backward(grouped: Grouped, cotangent: jax.Array, target: Target) -> tuple[Grouped]:
    x = grouped.x
    ends = grouped.ends
    d = cotangent.astype(x.dtype)
    d_x = select.input_gradient(d, grouped.w, grouped.transpose_w, ends, target, fills=True)
    factors = (d, x) if grouped.transpose_w else (x, d)
    d_w = None if grouped.is_packed else select.weight_gradient(*factors, ends, target)
    return (dataclasses.replace(grouped, x=d_x, w=d_w, ends=None),)
