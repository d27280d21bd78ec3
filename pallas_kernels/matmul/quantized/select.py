"""Picks the kernel that suits a quantized problem, and differentiates it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from pallas_kernels.dispatch import Kernel, dtype_obstacle
from pallas_kernels.matmul import vjp as gradient
from pallas_kernels.matmul.gemv import kernel as gemv
from pallas_kernels.matmul.gemv import tiles as gemv_tiles
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.quantized import (
    activations,
    reference,
    sm80,
    sm90_4bit,
    sm90_8bit,
    sm90_decode,
    sm90_prefill,
)
from pallas_kernels.matmul.quantized.gemv import Packed
from pallas_kernels.matmul.quantized.tiles import suits_decode
from pallas_kernels.matmul.vjp import Factor
from pallas_kernels.quant.reference import dequantize
from pallas_kernels.target import Target


def kernel(problem: Problem) -> Kernel:
    w = problem.outputs[0].weights[0]
    vjp = functools.partial(gradient.forward, solve), _backward
    obstacle = dtype_obstacle(problem.out_dtype, jnp.float32)
    if _multiplies_codes(problem):
        obstacle = obstacle or sm90_8bit.obstacle(problem.a, w)
        if sm90_4bit.suits(w):
            design = "8-bit GEMM that widens the weights"
            return Kernel(
                solve, design, obstacle, hopper_only=True, simulator_since=(0, 12), vjp=vjp
            )
        return Kernel(solve, "8-bit GEMM", obstacle, hopper_only=True, vjp=vjp)
    if problem.quantizes_a:
        obstacle = dtype_obstacle(problem.a.dtype) or obstacle
        return Kernel(solve, "8-bit GEMM on rounded rows", obstacle, hopper_only=True, vjp=vjp)
    design = f"weight-only GEMM for {'few' if suits_decode(problem) else 'many'} rows"
    obstacle = dtype_obstacle(problem.a.dtype) or obstacle
    portable = "weight-only mma GEMM"
    return Kernel(
        solve, design, obstacle, portable_design=portable, simulator_since=(0, 12), vjp=vjp
    )


def solve(
    problem: Problem, target: Target, affine: tuple[jax.Array, ...] = (), eps: float = 0.0
) -> tuple[jax.Array, ...]:
    """Runs the kernel that suits. The one that quantizes rows can apply a norm's `affine`."""
    if problem.quantizes_a:
        bits = problem.outputs[0].weights[0].bits
        rows = activations.quantize(problem.a, *affine, bits=bits, eps=eps, target=target)
        problem = dataclasses.replace(problem, a=rows)
    if _multiplies_codes(problem):
        w = problem.outputs[0].weights[0]
        return (sm90_4bit if sm90_4bit.suits(w) else sm90_8bit).solve(problem, target)
    if reference.is_quantized(problem.a):
        problem = dataclasses.replace(problem, a=dequantize(problem.a))
    if gemv_tiles.suits(problem):
        return gemv.solve(problem, reader=Packed, target=target)
    if target.portable:
        return sm80.solve(problem, target)
    return (sm90_decode if suits_decode(problem) else sm90_prefill).solve(problem, target)


def _multiplies_codes(problem: Problem) -> bool:
    """Says whether the tensor cores take both operands' codes.

    Scaling each group's sums takes longer than 8 bits save. So with groups, the activations are
    dequantized for a weight-only kernel, if their dtype suits one.
    """
    x = problem.a
    if not reference.is_quantized(x):
        return False
    has_groups = x.group_size or problem.outputs[0].weights[0].group_size
    return not has_groups or bool(dtype_obstacle(x.dtype))


@functools.partial(jax.jit, static_argnames="target")
def _backward(
    saved: tuple[Problem, tuple[jax.Array, ...]], cotangents: tuple[jax.Array, ...], target: Target
) -> tuple[Problem]:
    """Computes the dense gradient, on weights that are dequantized only while it needs them.

    It sums over N, across the packed rows, which no thread could unpack into its own operands.
    """
    # Without the barrier XLA could dequantize every layer's weights before the first is needed.
    (problem, kept), cotangents = jax.lax.optimization_barrier((saved, cotangents))
    dense = reference.dequantized(problem)
    d_a = None
    d_outputs = []
    for output, cotangent in zip(dense.outputs, cotangents, strict=True):
        d_products, d_output = gradient.through_epilogue(dense, output, kept, cotangent, target)
        d_outputs.append(dataclasses.replace(d_output, weights=(None,) * len(output.weights)))
        if not reference.is_quantized(problem.a):
            for w, d in zip(output.weights, d_products, strict=True):
                d_a = gradient.product(Factor(d.astype(w.dtype)), Factor(w), target, plus=d_a)
    return (dataclasses.replace(problem, a=d_a, outputs=tuple(d_outputs)),)
