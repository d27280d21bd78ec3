"""Chooses a GEMM design and its tiles from the shapes alone."""

import dataclasses

import jax.numpy as jnp

from pallas_kernels.matmul.problem import Problem
from pallas_kernels.shapes import cdiv, round_up
from pallas_kernels.target import SMEM_BYTES

FEW_ROWS = 64  # Up to here, reading the weights takes longer than multiplying them.


@dataclasses.dataclass(frozen=True)
class Tiles:
    """For the persistent kernel. Each of two consumer warpgroups accumulates `m` by `n`."""

    m: int
    n: int
    stages: int
    # Whether the consumers take alternate tiles, so that one's epilogue hides behind the
    # other's products. Otherwise they stack, and share each tile of B.
    alternate: bool
    cluster: int  # Blocks, stacked along M, that share each tile of B by multicast.
    band: int = 8  # Row tiles that are swept together, so that their operands stay in L2.

    @property
    def stacked(self) -> int:
        return 1 if self.alternate else 2

    @property
    def cluster_rows(self) -> int:
        return self.m * self.stacked * self.cluster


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


def staging_panels(problem: Problem, m: int, n: int) -> int:
    """Output panels of 8 KiB for each consumer. A residual is fetched whole, in advance."""
    return m * n * jnp.dtype(problem.out_dtype).itemsize // 8192 if problem.has_residual else 2


def fit(problem: Problem, m: int, n: int, alternate: bool, cluster: int) -> Tiles:
    """Gives the tile as many stages as shared memory holds."""
    stage = 128 * (m * (1 if alternate else 2) + n * problem.weights_per_output)
    free = SMEM_BYTES - 2048 - 2 * 8192 * staging_panels(problem, m, n)
    return Tiles(m, n, min(free // stage, 8), alternate, cluster)


def choose_tiles(problem: Problem, cores: int) -> Tiles:
    return fit(problem, 64, max(128, problem.head_dim), False, 1)


def choose_split_k_tiles(problem: Problem, cores: int) -> SplitKTiles:
    m, n = round_up(problem.m, 8), max(64, problem.head_dim)
    return SplitKTiles(m, n, 2, 4, 2)
