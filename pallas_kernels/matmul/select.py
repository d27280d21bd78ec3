"""Picks the GEMM kernel that suits a problem."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.matmul.gemv import kernel as gemv
from pallas_kernels.matmul.gemv import tiles as gemv_tiles
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.sm80 import gemm as sm80
from pallas_kernels.matmul.sm90 import gemm as sm90
from pallas_kernels.matmul.sm90 import short_k, split_k, tail, tf32
from pallas_kernels.matmul.tiles import Tiles, candidates, has_few_rows
from pallas_kernels.matmul.tuned import tiles_for
from pallas_kernels.target import Target


def describe(problem: Problem) -> str:
    return "split-K GEMM for few rows" if has_few_rows(problem) else "persistent GEMM"


def solve(problem: Problem, target: Target) -> tuple[jax.Array, ...]:
    if gemv_tiles.suits(problem):
        return gemv.solve(problem, target=target)
    if target.portable:
        return sm80.solve(problem, target)
    if problem.a.dtype == jnp.float32:
        problem = tf32.prepared(problem, target)
    return (split_k.solve if has_few_rows(problem) else persistent)(problem, target)


@functools.partial(jax.jit, static_argnames=("target", "tiles"))
def persistent(
    problem: Problem, target: Target, tiles: Tiles | None = None
) -> tuple[jax.Array, ...]:
    tiles = tiles or tiles_for("gemm", candidates, target, problem)
    block = short_k.Block if short_k.suits(problem, tiles) else sm90.Block
    results = sm90.solve_with(block, "gemm", problem, tiles, target)
    return (tail.completed(results[0], problem, tiles, target),) if tiles.tail else results
