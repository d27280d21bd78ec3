"""RMSNorm and a matmul as one op.

A single row takes one kernel. The backward pass recomputes the fused RMSNorm.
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
    """It takes `(problem, scale)`. With `keeps`, the rows as they came follow its results."""
    assert matmul.vjp
    (multiply, pull_back), options = matmul.vjp, Options(eps, center=False, keeps=keeps)

    def with_norm(problem: Problem, scale: jax.Array, target: Target) -> Problem:
        operands = problem.a, scale[None], None, None, None
        rows, *_ = forward.normalize(*operands, options=Options(eps, center=False), target=target)
        return dataclasses.replace(problem, a=rows)

    def run(problem: Problem, scale: jax.Array, target: Target) -> _Arrays:
        if gemv_tiles.suits(problem):
            results = gemv.solve(problem, scale, eps=eps, reader=reader, target=target)
        else:
            results = matmul.run(with_norm(problem, scale, target), target=target)
        return *results, *[problem.a] * keeps

    def save(problem: Problem, scale: jax.Array, target: Target) -> tuple[_Arrays, Any]:
        results, (solved, kept) = multiply(with_norm(problem, scale, target), target=target)
        saved = dataclasses.replace(solved, a=problem.a), kept, scale
        return (*results, *[problem.a] * keeps), saved

    def gradients(saved: Any, cotangents: _Arrays, target: Target) -> tuple[Problem, jax.Array]:
        (problem, kept, scale), count = saved, len(cotangents) - keeps
        # Without the barrier, XLA would keep the forward pass's norm after all.
        a, last = jax.lax.optimization_barrier((problem.a, cotangents[-1]))
        cotangents = *cotangents[:-1], last
        again = with_norm(dataclasses.replace(problem, a=a), scale, target)
        [d] = pull_back((again, kept), cotangents[:count], target=target)
        d_a, d_scale, *_ = backward.gradients(
            (a, scale[None], None, None), (d.a, *cotangents[count:]), options=options, target=target
        )
        return dataclasses.replace(d, a=d_a), d_scale[0]

    design = f"{matmul.design}, with its norm"
    portable = matmul.portable_design and f"{matmul.portable_design}, with its norm"
    return dataclasses.replace(
        matmul, run=run, design=design, portable_design=portable, vjp=(save, gradients)
    )


def reference(
    solve: Callable[..., Any], eps: float, problem: Problem, scale: jax.Array, keeps: bool = False
) -> _Arrays:
    [rows] = normalize(problem.a, scale[None], None, None, None, options=Options(eps, center=False))
    return *solve(dataclasses.replace(problem, a=rows)), *[problem.a] * keeps
