"""Picks the GEMM kernel that suits a problem."""

import jax
import jax.numpy as jnp

from pallas_kernels.matmul import gemv, gemv_tiles, sm80, sm90, sm90_split_k, tf32
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.tiles import has_few_rows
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
    return (sm90_split_k if has_few_rows(problem) else sm90).solve(problem, target)
