"""Chooses a GEMM design and its tiles from the shapes alone."""

import dataclasses

import jax.numpy as jnp

from pallas_kernels.matmul.problem import Problem
from pallas_kernels.shapes import cdiv, round_up
from pallas_kernels.target import SMEM_BYTES

FEW_ROWS = 64  # Up to here, reading the weights takes longer than multiplying them.
BLOCK_ROWS = 128  # Of the persistent kernel: 64 for each of two consumer warpgroups.

# A tile's time on an H100 by its accumulators' width, relative to the widest that fits.
_TILE_TIME = {256: 1.0, 128: 0.57, 64: 0.45}


@dataclasses.dataclass(frozen=True)
class Tiles:
    """For the persistent kernel, whose blocks compute `BLOCK_ROWS` by `n` at a time."""

    n: int
    stages: int
    cluster: int  # Blocks, stacked along M, that share each tile of B by multicast.
    band: int = 16  # Row tiles that are swept together, so that their operands stay in L2.


@dataclasses.dataclass(frozen=True)
class SplitKTiles:
    """For the few-rows kernel. A cluster of `splits` blocks shares K for `n` columns."""

    m: int
    n: int
    splits: int
    stages: int
    panels: int  # Of 64 values of K, in each stage.


def has_few_rows(problem: Problem) -> bool:
    return problem.m <= FEW_ROWS and problem.batch == 1 and not problem.transpose_a


def column_tiles(problem: Problem, tile_n: int) -> int:
    return sum(cdiv(n, tile_n) for n in problem.widths)


def staging_panels(problem: Problem, tile_n: int) -> int:
    """Output panels of 8 KiB for each consumer. A residual is fetched whole, in advance."""
    return tile_n * jnp.dtype(problem.out_dtype).itemsize // 128 if problem.has_residual else 2


def choose_tiles(problem: Problem, cores: int) -> Tiles:
    """Takes the width whose waves of tiles end soonest, with all the stages that fit."""
    weights, row_tiles = problem.weights_per_output, cdiv(problem.m, BLOCK_ROWS)

    def waves(n: int) -> int:
        return cdiv(problem.batch * row_tiles * column_tiles(problem, n), cores)

    def stages(n: int) -> int:
        free = SMEM_BYTES - 2048 - 2 * 8192 * staging_panels(problem, n)
        return min(free // (128 * (BLOCK_ROWS + n * weights)), 8)

    widths = [n for n in _TILE_TIME if n * weights in _TILE_TIME and n >= problem.head_dim]
    n = min((n for n in widths if stages(n) >= 3), key=lambda n: waves(n) * _TILE_TIME[n * weights])
    return Tiles(n, stages(n), cluster=2 if row_tiles % 2 == 0 and waves(n) > 1 else 1)


def choose_split_k_tiles(problem: Problem, cores: int) -> SplitKTiles:
    """Splits K until most cores have a block, and keeps 64 KiB of weights in flight on each."""
    m, n = round_up(problem.m, 8), max(64, problem.head_dim)
    # Clusters of four fill the chip in one wave only if two blocks fit on a core.
    most = min(cores // column_tiles(problem, n), problem.k // 256, 4 if m <= 16 else 2)
    splits = 1 << max(most.bit_length() - 1, 0)
    return SplitKTiles(
        m, n, splits, stages=4, panels=max(128 // (n * problem.weights_per_output), 1)
    )
