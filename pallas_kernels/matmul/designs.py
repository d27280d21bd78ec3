"""Picks the GEMM kernel that suits a problem."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.matmul import gemv, gemv_tiles, sm80, sm90, sm90_short_k, sm90_split_k, tf32
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.tiles import Tiles, candidates, has_few_rows
from pallas_kernels.target import Target
from pallas_kernels.tune.table import tiles_for


def describe(problem: Problem) -> str:
    return "split-K GEMM for few rows" if has_few_rows(problem) else "persistent GEMM"


def solve(problem: Problem, target: Target) -> tuple[jax.Array, ...]:
    if gemv_tiles.suits(problem):
        return gemv.solve(problem, target=target)
    if target.portable:
        return sm80.solve(problem, target)
    if problem.a.dtype == jnp.float32:
        problem = tf32.prepared(problem, target)
    return (sm90_split_k.solve if has_few_rows(problem) else persistent)(problem, target)


@functools.partial(jax.jit, static_argnames=("target", "tiles"))
def persistent(
    problem: Problem, target: Target, tiles: Tiles | None = None
) -> tuple[jax.Array, ...]:
    tiles = tiles or tiles_for("gemm", candidates, target, problem)
    block = sm90_short_k.Block if sm90_short_k.suits(problem, tiles) else sm90.Block
    return sm90.solve_with(block, "gemm", problem, tiles, target)
