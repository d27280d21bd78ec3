"""A norm and a matmul as one op.

A single row takes one kernel, and rows that are quantized share that kernel with their norm. The
backward pass recomputes the norm. Its arrays, `affine`, are a scale for RMSNorm, or a scale and a
bias for LayerNorm.

Saving the norm instead would take 2 GiB in Llama-3.2-1B's training step, for 0.5% less time. With
several rows the norm is a launch of its own, since fusing it gains under 1% of a step at batch 32.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from pallas_kernels.dispatch import Kernel
from pallas_kernels.matmul.gemv import kernel as gemv
from pallas_kernels.matmul.gemv import tiles as gemv_tiles
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.norm import backward, forward
from pallas_kernels.norm.reference import Options, normalize
from pallas_kernels.target import Target

type _Arrays = tuple[jax.Array, ...]


def kernel(matmul: Kernel, reader: type[gemv.Dense], eps: float, keeps: bool = False) -> Kernel:
    """Returns a kernel of `(problem, *affine)` that normalizes the rows and multiplies them.

    With `keeps`, the rows as they came follow its results.
    """
    assert matmul.vjp
    multiply, pull_back = matmul.vjp

    def with_norm(problem: Problem, affine: _Arrays, target: Target) -> Problem:
        operands, options = _norm_operands(problem.a, affine, eps)
        [rows] = forward.normalize(*operands, None, None, options=options, target=target)
        return dataclasses.replace(problem, a=rows)

    def run(problem: Problem, *affine: jax.Array, target: Target) -> _Arrays:
        if gemv_tiles.suits(problem):
            results = gemv.solve(problem, *affine, eps=eps, reader=reader, target=target)
        elif problem.quantizes_a:
            results = matmul.run(problem, affine=affine, eps=eps, target=target)
        else:
            results = matmul.run(with_norm(problem, affine, target), target=target)
        return *results, *[problem.a] * keeps

    def save(problem: Problem, *affine: jax.Array, target: Target) -> tuple[_Arrays, Any]:
        results, (solved, kept) = multiply(with_norm(problem, affine, target), target=target)
        saved = dataclasses.replace(solved, a=problem.a), kept, affine
        return (*results, *[problem.a] * keeps), saved

    def gradients(saved: Any, cotangents: _Arrays, target: Target) -> tuple[Any, ...]:
        problem, kept, affine = saved
        count = len(cotangents) - keeps
        # Without the barrier, XLA would keep the forward pass's norm after all.
        a, last = jax.lax.optimization_barrier((problem.a, cotangents[-1]))
        cotangents = *cotangents[:-1], last
        again = with_norm(dataclasses.replace(problem, a=a), affine, target)
        [d] = pull_back((again, kept), cotangents[:count], target=target)
        d_a, *d_affine = through_norm(a, affine, (d.a, *cotangents[count:]), eps, target)
        return dataclasses.replace(d, a=d_a), *d_affine

    design = f"{matmul.design}, with its norm"
    portable = matmul.portable_design and f"{matmul.portable_design}, with its norm"
    return dataclasses.replace(
        matmul, run=run, design=design, portable_design=portable, vjp=(save, gradients)
    )


def through_norm(
    a: jax.Array, affine: _Arrays, cotangents: _Arrays, eps: float, target: Target
) -> _Arrays:
    """Returns the gradients of `a` and `affine`. A second cotangent is that of the kept rows."""
    operands, options = _norm_operands(a, affine, eps, keeps=len(cotangents) > 1)
    saved = *operands, None
    d_a, *d_affine = backward.gradients(saved, cotangents, options=options, target=target)
    return d_a, *(each[0] for each in d_affine[: len(affine)])


def reference(
    solve: Callable[..., Any], eps: float, problem: Problem, *affine: jax.Array, keeps: bool = False
) -> _Arrays:
    operands, options = _norm_operands(problem.a, affine, eps)
    [rows] = normalize(*operands, None, None, options=options)
    return *solve(dataclasses.replace(problem, a=rows)), *[problem.a] * keeps


def _norm_operands(
    a: jax.Array, affine: _Arrays, eps: float, keeps: bool = False
) -> tuple[tuple[Any, Any, Any], Options]:
    bias = affine[1][None] if len(affine) == 2 else None
    return (a, affine[0][None], bias), Options(eps, center=bias is not None, keeps=keeps)
