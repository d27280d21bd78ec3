"""A matmul's forward and backward pass in fp8. Each operand is rounded once, for both its matmuls.

They take `(problem, *affine)`, as `fused_norm`'s do, with or without a norm.
"""

import dataclasses
import functools
from typing import Any

import jax

from pallas_kernels.dispatch import Kernel, bind, dtype_obstacle
from pallas_kernels.matmul import fused_norm
from pallas_kernels.matmul import vjp as dense
from pallas_kernels.matmul.fp8 import cast, gemm
from pallas_kernels.matmul.fp8.cast import Cast
from pallas_kernels.matmul.problem import Output, Problem
from pallas_kernels.target import Target

type _Arrays = tuple[jax.Array, ...]


def kernel(problem: Problem, eps: float, keeps: bool) -> Kernel:
    obstacle = dtype_obstacle(problem.a.dtype, "float32")
    obstacle = obstacle or dtype_obstacle(problem.out_dtype, "float32")
    run, *vjp = bind({"eps": eps, "keeps": keeps}, _run, _forward, _backward)
    options: dict[str, Any] = {"hopper_only": True, "simulator_since": (0, 12)}
    return Kernel(run, "fp8 GEMM with block scales", obstacle, vjp=(vjp[0], vjp[1]), **options)


_jit = functools.partial(jax.jit, static_argnames=("eps", "keeps", "target"))


@_jit
def _run(problem: Problem, *affine: jax.Array, eps: float, keeps: bool, target: Target) -> _Arrays:
    rounded = _rounded(problem, affine, eps, target, both=False)
    return *_solve(rounded, target), *[problem.a] * keeps


@_jit
def _forward(
    problem: Problem, *affine: jax.Array, eps: float, keeps: bool, target: Target
) -> tuple[_Arrays, Any]:
    results, (rounded, kept) = dense.forward(_solve, _rounded(problem, affine, eps, target), target)
    rounded = dataclasses.replace(
        rounded.with_weights(lambda w: w.transposed), a=rounded.a.transposed
    )
    return (*results, *[problem.a] * keeps), (problem, affine, rounded, kept)


@_jit
def _backward(saved: Any, cotangents: _Arrays, *, eps: float, keeps: bool, target: Target) -> Any:
    problem, affine, rounded, kept = saved
    terms = []
    d_outputs = []
    dtype = problem.a.dtype
    count = len(problem.outputs)
    for plain, output, cotangent in zip(problem.outputs, rounded.outputs, cotangents, strict=False):
        whole = dataclasses.replace(output, weights=plain.weights)
        d_products, d_output = _through_epilogue(problem, whole, kept, cotangent, target)
        terms += [(d.plain, w) for d, w in zip(d_products, output.weights, strict=True)]
        d_weights = []
        for d in d_products:
            left, right = (d.transposed, rounded.a)[:: 1 if problem.transpose_b else -1]
            product = Problem(left, (Output((right,)),), dtype, transpose_b=True)
            d_weights.append(gemm.solve(product, target)[0])
        d_outputs.append(dataclasses.replace(d_output, weights=tuple(d_weights)))
    d_a, *d_affine = [gemm.sum_of_products(terms, dtype, target)]
    if affine:
        d_a, *d_affine = fused_norm.through_norm(
            problem.a, affine, (d_a, *cotangents[count:]), eps, target
        )
    return dataclasses.replace(problem, a=d_a, outputs=tuple(d_outputs)), *d_affine


def _rounded(
    problem: Problem, affine: _Arrays, eps: float, target: Target, both: bool = True
) -> Problem:
    """Returns the problem with a `Cast` for each operand. A weight's is of `[N, K]`."""
    order = 1 if problem.transpose_b else -1

    def weight(w: jax.Array) -> Cast:
        return Cast(*cast.cast(w[0], target, Cast(*(True, both)[::order]), is_weight=True)[::order])

    rows = functools.partial(cast.normalized, eps=eps) if affine else cast.cast
    a = rows(problem.a[0], *affine, target=target, layouts=Cast(True, both))
    return dataclasses.replace(problem.with_weights(weight), a=a, transpose_b=True)


def _solve(rounded: Problem, target: Target) -> _Arrays:
    problem = dataclasses.replace(rounded.with_weights(lambda w: w.plain), a=rounded.a.plain)
    return gemm.solve(problem, target)


def _through_epilogue(
    problem: Problem, output: Output, kept: _Arrays, cotangent: jax.Array, target: Target
) -> tuple[list[Cast], Output]:
    """Does `dense.through_epilogue`, and rounds. A bias's gradient takes unrounded cotangents."""
    if not output.activation or output.bias is not None:
        d_products, d_output = dense.through_epilogue(problem, output, kept, cotangent, target)
        return [cast.cast(d[0], target) for d in d_products], d_output
    options: dict[str, Any] = {"activation": output.activation, "divides": output.divisible}
    casts = cast.through_activation(*(x[0] for x in (cotangent, *kept)), target=target, **options)
    d_residual = None if output.residual is None else cotangent
    return casts, Output((), residual=d_residual, activation=output.activation)
