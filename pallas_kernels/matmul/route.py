"""Takes a checked matmul to its kernel or its reference."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.dispatch import Implementation, Kernel, dispatch, dtype_obstacle
from pallas_kernels.matmul import fused_norm, reference, select, tuned
from pallas_kernels.matmul import vjp as gradient
from pallas_kernels.matmul.fp8 import passes as fp8
from pallas_kernels.matmul.gemv import tiles as gemv_tiles
from pallas_kernels.matmul.gemv.kernel import Dense
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.quantized import reference as quant_reference
from pallas_kernels.matmul.quantized import select as quant_select
from pallas_kernels.matmul.quantized.gemv import Packed
from pallas_kernels.matmul.sm90 import tf32
from pallas_kernels.norm.forward import MAX_WIDTH
from pallas_kernels.norm.op import layer_norm, rms_norm
from pallas_kernels.quant.quantized import Quantized
from pallas_kernels.target import current_target

_MEMORY_BOUND_SIZE = 128  # With a side this short, `mma` keeps up with a B200's memory.


def solve(
    op: str,
    implementation: Implementation,
    problem: Problem,
    named: Mapping[str, Any],
    affine: tuple[jax.Array, ...] = (),
    eps: float = 0.0,
    keep: bool = False,
) -> tuple[jax.Array, ...]:
    """Dispatches a matmul, fused with its norm where a kernel can do both.

    `affine` is the scale of an RMSNorm of the rows, or the scale and bias of a LayerNorm.

    With `keep`, `problem.a` is a last result.
    """
    packed = isinstance(problem.outputs[0].weights[0], Quantized)
    fits = bool(affine) and problem.k <= MAX_WIDTH  # The norm can join the matmul.
    plain: Any = quant_reference.solve if packed else reference.solve
    if problem.fp8:  # Its kernel fuses the norm by itself.
        kernel = fp8.kernel(problem, eps, keep and fits)
    else:
        kernel = quant_select.kernel(problem) if packed else _dense_kernel(problem)
        if gemv_tiles.suits(problem):
            kernel = Kernel(kernel.run, "GEMV for one row", kernel.obstacle, vjp=kernel.vjp)
        if fits := fits and not kernel.obstacle:
            kernel = fused_norm.kernel(kernel, Packed if packed else Dense, eps, keep)
        slower = _why_xla_is_faster(problem, packed, fits and gemv_tiles.suits(problem))
        kernel = dataclasses.replace(kernel, slower=slower)
    if fits:
        plain = functools.partial(fused_norm.reference, plain, eps, keeps=keep)
        return dispatch(op, implementation, kernel, plain, (problem, *affine), named)
    kept = [problem.a] * keep
    if affine:
        problem = dataclasses.replace(problem, a=normalized(problem.a, affine, eps, implementation))
    return *dispatch(op, implementation, kernel, plain, (problem,), named), *kept


def normalized(x: Any, affine: tuple[Any, ...], eps: float, implementation: Implementation) -> Any:
    """Applies a matmul's norm, if it has one, as an op of its own."""
    norm: Any = layer_norm if len(affine) == 2 else rms_norm
    return norm(x, *affine, eps, implementation=implementation) if affine else x


def _why_xla_is_faster(problem: Problem, is_packed: bool, has_norm: bool) -> str | None:
    target = current_target()
    if isinstance(problem.a, Quantized) or problem.quantizes_a:
        return None
    if (percent := tuned.xla_percent(target, problem, has_norm)) is not None:
        finding = f"the tuner found that XLA takes {percent}% of the kernel's time"
        return finding if percent < 100 else None
    is_large = min(problem.m, problem.k, sum(problem.widths)) > _MEMORY_BOUND_SIZE
    if int(target.capability) == 10 and is_large and not is_packed:
        return "cuBLAS uses this GPU's own tensor instructions, and the kernel does not"
    return None


def _dense_kernel(problem: Problem) -> Kernel:
    is_tf32 = problem.a.dtype == jnp.float32
    obstacle = tf32.obstacle() if is_tf32 else None
    for dtype in problem.a.dtype, problem.out_dtype:
        obstacle = obstacle or dtype_obstacle(dtype, jnp.float32)
    vjp = functools.partial(gradient.forward, select.solve), gradient.backward
    return Kernel(select.solve, select.describe(problem), obstacle, is_tf32, "mma GEMM", vjp=vjp)
