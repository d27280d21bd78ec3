"""Matmuls with quantized operands, in plain XLA."""

import dataclasses
from typing import Any

import jax

from pallas_kernels.matmul import reference as dense
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.quant.op import quantize
from pallas_kernels.quant.quantized import Quantized
from pallas_kernels.quant.reference import dequantize


def is_quantized(x: Any) -> bool:
    return isinstance(x, Quantized)


def dequantized(problem: Problem) -> Problem:
    """Returns the dense problem, with the quantized operands as constants and K last."""
    a = jax.lax.stop_gradient(dequantize(problem.a)) if is_quantized(problem.a) else problem.a
    problem = problem.with_weights(lambda w: jax.lax.stop_gradient(dequantize(w)).T[None])
    return dataclasses.replace(problem, a=a, transpose_b=True)


@jax.jit
def solve(problem: Problem) -> tuple[jax.Array, ...]:
    if problem.quantizes_a:
        a = problem.a
        bits = problem.outputs[0].weights[0].bits
        # Without the barrier, XLA on a GPU skips a rounding to fp8 that is widened at once.
        codes = jax.lax.optimization_barrier(quantize(a, bits, None, axis=-1, dtype="float32"))
        rounded = dequantize(codes).astype(a.dtype)
        # The gradient passes as if nothing were rounded.
        problem = dataclasses.replace(problem, a=rounded + (a - jax.lax.stop_gradient(a)))
    return dense.solve(dequantized(problem))
