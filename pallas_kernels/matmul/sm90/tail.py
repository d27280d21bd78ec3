"""The last rows of a Hopper GEMM whose last wave of tiles would leave most SMs idle.

The main launch stops after its whole waves. A second spreads the other rows over the SMs in
narrower tiles, and XLA copies them into the first one's result. No sum changes its order.

At 4608×9216×3072, which is 3.3 waves on an H100, this gains 7%, and narrower tiles throughout 2%.
"""

import dataclasses

import jax

from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.sm90 import gemm as sm90
from pallas_kernels.matmul.tiles import BLOCK_ROWS, Tiles, choose_tiles
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target


def completed(result: jax.Array, problem: Problem, tiles: Tiles, target: Target) -> jax.Array:
    """Fills in the rows that a launch with these `tiles` has left out."""
    top = (cdiv(problem.m, BLOCK_ROWS) - tiles.tail) * BLOCK_ROWS
    [output] = problem.outputs
    a, residual = jax.tree.map(lambda x: x[:, top:], (problem.a, output.residual))
    outputs = (dataclasses.replace(output, residual=residual),)
    tail = dataclasses.replace(problem, a=a, outputs=outputs)
    own = choose_tiles(tail, target.sms, may_split=False)
    [rows] = sm90.solve_with(sm90.Block, "gemm_tail", tail, own, target)
    # XLA 0.11.2 would merge the update with either kernel, and then fail to compile that.
    result, rows = map(jax.lax.optimization_barrier, (result, rows))
    return jax.lax.dynamic_update_slice(result, rows, (0, top, 0))
