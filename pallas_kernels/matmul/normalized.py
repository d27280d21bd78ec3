"""RMSNorm and the product of one row as one kernel. A gradient takes them one after the other."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from pallas_kernels.dispatch import Kernel
from pallas_kernels.matmul import gemv
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.norm import backward, forward
from pallas_kernels.norm.reference import Options, normalize
from pallas_kernels.target import Target


def kernel(product: Kernel, reader: type[gemv.Dense], eps: float) -> Kernel:
    """It takes `(problem, scale)`."""
    assert product.vjp
    (multiply, pull_back), options = product.vjp, Options(eps, center=False)

    def save(problem: Problem, scale: jax.Array, target: Target) -> tuple[Any, Any]:
        [row], of_norm = forward.normalize_and_save(
            problem.a, scale[None], None, None, None, options=options, target=target
        )
        results, of_product = multiply(dataclasses.replace(problem, a=row), target=target)
        return results, (of_norm, of_product)

    def gradients(saved: Any, cotangents: Any, target: Target) -> tuple[Problem, jax.Array]:
        [d] = pull_back(saved[1], cotangents, target=target)
        d_a, d_scale, *_ = backward.gradients(saved[0], (d.a,), options=options, target=target)
        return dataclasses.replace(d, a=d_a), d_scale[0]

    run = functools.partial(gemv.solve, eps=eps, reader=reader)
    return Kernel(run, f"{product.design}, with its norm", product.obstacle, vjp=(save, gradients))


def reference(solve: Callable[..., Any], eps: float, problem: Problem, scale: jax.Array) -> Any:
    [row] = normalize(problem.a, scale[None], None, None, None, options=Options(eps, center=False))
    return solve(dataclasses.replace(problem, a=row))
