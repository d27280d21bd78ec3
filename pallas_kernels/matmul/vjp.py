"""The dense matmuls' custom VJP. Both gradients are GEMMs that read their operands as stored."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.matmul import reference
from pallas_kernels.matmul.common import epilogue_gradient
from pallas_kernels.matmul.problem import Output, Problem
from pallas_kernels.matmul.select import solve
from pallas_kernels.matmul.sm90 import summed
from pallas_kernels.matmul.tiles import FEW_ROWS
from pallas_kernels.target import Target

type _Arrays = tuple[jax.Array, ...]


class Factor(NamedTuple):
    """A stack of matrices: `stored`, or its transpose."""

    stored: jax.Array
    transposed: bool = False

    @property
    def T(self) -> "Factor":
        return Factor(self.stored, not self.transposed)


def product(
    left: Factor,
    right: Factor,
    target: Target,
    transposed: bool = False,
    plus: jax.Array | None = None,
    dtype: Any = None,
) -> jax.Array:
    """Returns `left @ right` or its transpose. It is in `dtype`, or added to `plus` in its own."""
    if transposed:
        left, right = right.T, left.T
    return solve(_problem(left, right, plus, dtype), target)[0]


def sum_of_products(
    pairs: Sequence[tuple[Factor, Factor]], target: Target, transposed: bool
) -> jax.Array:
    """Sums several matmuls: on Hopper in registers, and otherwise each onto the last result."""
    terms = [_problem(*pair) for pair in pairs]
    has_kernel = not target.portable and terms[0].a.dtype.itemsize == 2 and terms[0].m > FEW_ROWS
    if len(terms) > 1 and has_kernel and not transposed:
        return summed.solve(terms, target)
    total: Any = None
    for pair in pairs:
        total = product(*pair, target, transposed, plus=total)
    return total


def _problem(
    left: Factor, right: Factor, plus: jax.Array | None = None, dtype: Any = None
) -> Problem:
    output = Output((right.stored,), residual=plus)
    dtype = jnp.dtype(dtype or (left.stored if plus is None else plus).dtype)
    return Problem(left.stored, (output,), dtype, left.transposed, right.transposed)


def forward(
    solve: Callable[[Problem, Target], _Arrays], problem: Problem, target: Target
) -> tuple[_Arrays, tuple[Problem, _Arrays]]:
    first = problem.outputs[0]
    count = len(problem.outputs)
    # The next layer saves a gated result anyway. Only bfloat16 has the range to divide it.
    smooth = first.activation in ("silu", "gelu") and problem.out_dtype == jnp.bfloat16
    if divisible := smooth and len(first.weights) == 2:
        problem = dataclasses.replace(
            problem, outputs=(dataclasses.replace(first, divisible=True),)
        )
    results = solve(dataclasses.replace(problem, keeps_products=bool(first.activation)), target)
    return results[:count], (problem, results[count:] + results[:divisible])


@functools.partial(jax.jit, static_argnames="target")
def backward(saved: tuple[Problem, _Arrays], cotangents: _Arrays, target: Target) -> tuple[Problem]:
    problem, kept = saved
    a = Factor(problem.a, problem.transpose_a)
    terms = []
    d_outputs = []
    for output, cotangent in zip(problem.outputs, cotangents, strict=True):
        d_products, d_output = through_epilogue(problem, output, kept, cotangent, target)
        d_weights = []
        for w, d_product in zip(output.weights, d_products, strict=True):
            b = Factor(w, problem.transpose_b)
            d = Factor(d_product.astype(w.dtype))
            terms.append((d, b.T))
            d_weights.append(product(a.T, d, target, b.transposed))
        d_outputs.append(dataclasses.replace(d_output, weights=tuple(d_weights)))
    d_a = sum_of_products(terms, target, a.transposed)
    return (dataclasses.replace(problem, a=d_a, outputs=tuple(d_outputs)),)


def through_epilogue(
    problem: Problem, output: Output, kept: _Arrays, cotangent: jax.Array, target: Target
) -> tuple[_Arrays, Output]:
    """Returns the cotangents of the output's matmuls, and of its bias, residual and tables."""
    d_residual = None if output.residual is None else cotangent
    d_bias = d_rope = None
    if output.rope:
        # Only the tables' own gradient needs this matmul, so it is almost always dead code.
        plain = dataclasses.replace(problem, outputs=(dataclasses.replace(output, rope=None),))
        by_tables = functools.partial(reference.rotate_heads, solve(plain, target)[0])
        [d_rope] = jax.vjp(by_tables, output.rope)[1](cotangent)
        # XLA takes half as long for this as for the same rotation from `jax.vjp`.
        cotangent = reference.rotate_heads(cotangent, (output.rope[0], -output.rope[1]))
    d_products: _Arrays = (cotangent,)
    if output.activation or output.bias is not None:
        d_products, d_bias = epilogue_gradient.pull_back(
            cotangent, kept, output.activation, output.bias is not None, target, output.divisible
        )
    if d_bias is not None:
        d_bias = d_bias.astype(output.bias.dtype)
    return d_products, Output((), d_bias, d_residual, d_rope, output.activation)
