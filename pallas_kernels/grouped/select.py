"""Picks the kernel for a grouped matmul, and for each of its gradients."""

import functools
from typing import Any

import jax

from pallas_kernels.gpu.mosaic import TMA_ALIGNMENT
from pallas_kernels.grouped import sm80, sm90, sm90_weight_gradient
from pallas_kernels.grouped.problem import Grouped
from pallas_kernels.matmul.problem import Output, Problem
from pallas_kernels.quant.quantized import Quantized
from pallas_kernels.quant.reference import dequantize
from pallas_kernels.shapes import cdiv, round_up
from pallas_kernels.target import Target


def solve(grouped: Grouped, target: Target) -> list[jax.Array]:
    return (sm80 if target.portable or grouped.is_packed else sm90).solve(grouped, target)


def input_gradient(
    cotangent: jax.Array, w: Any, transpose_w: bool, ends: jax.Array, target: Target, **options: Any
) -> jax.Array:
    """Returns the rows' gradient. Packed weights are dequantized, as it sums across their rows."""
    if isinstance(w, Quantized):  # The barrier keeps XLA from doing so for all layers at once.
        w, cotangent = jax.lax.optimization_barrier((w, cotangent))
        w = dequantize(w).mT
        transpose_w = True
    return solve(Grouped(cotangent, w, ends, w.dtype, not transpose_w, **options), target)[0]


@functools.partial(jax.jit, static_argnames=("target", "tiles"))
def weight_gradient(
    left: jax.Array, right: jax.Array, ends: jax.Array, target: Target, tiles: Any = None
) -> jax.Array:
    """Returns each group's `left[its rows].T @ right[its rows]`."""
    groups = len(ends)
    dtype = left.dtype
    m = left.shape[1]
    n = right.shape[1]

    def of(a: Any, b: Any) -> Problem:
        return Problem(a, (Output((b,)),), dtype, transpose_a=True)

    typical = (
        jax.ShapeDtypeStruct((groups, cdiv(len(left), groups), size), dtype) for size in (m, n)
    )
    out_type = jax.ShapeDtypeStruct((groups, m, round_up(n, TMA_ALIGNMENT)), dtype)
    run = sm80.weight_gradient if target.portable else sm90_weight_gradient.solve
    return run(of(left[None], right[None]), of(*typical), out_type, ends, target, tiles)[..., :n]
