"""Chooses a GEMM design and its tiles from the shapes alone."""

import dataclasses
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from pallas_kernels.matmul.problem import Problem
from pallas_kernels.shapes import cdiv, round_up
from pallas_kernels.target import SMEM_BYTES, Target

FEW_ROWS = 64  # Up to here, reading the weights takes longer than multiplying them.
BLOCK_ROWS = 128  # Rows in a tile of the persistent kernel: 64 for each of two consumers.

# A tile's time on an H100 by its accumulators' width, relative to the widest that fits.
_TILE_TIME = {256: 1.0, 128: 0.57, 64: 0.45}
# In steps of the main loop at the widest tile: storing a tile, and storing it in float32.
_STORE_STEPS = 2
_WIDE_STORE_STEPS = 6
_TAIL_STEPS = 6  # Launching a tail, and copying its rows.


@dataclasses.dataclass(frozen=True)
class SumCost:
    """The cost of adding up the shares of K, in steps of a kernel's main loop."""

    launch: int
    bytes_per_step: float

    def share(self, problem: Problem) -> float:
        """Estimates the time to read one share's result in float32."""
        return 4 * problem.m * sum(problem.widths) / self.bytes_per_step


_SUM = SumCost(launch=5, bytes_per_step=1.5e6)


@dataclasses.dataclass(frozen=True)
class Tiles:
    """The persistent kernel's tiles. A thread block computes `BLOCK_ROWS` by `n` at a time."""

    n: int
    stages: int
    cluster: int  # Thread blocks, stacked along M, that share each tile of B by multicast.
    band: int = 16  # Row tiles that are swept together, so that their operands stay in L2.
    splits: int = 1  # Shares of K, each of which gives a float32 result for XLA to add up.
    k: int = 64  # Values of K in a stage.
    pieces: int = 1  # Copies that each operand of a stage takes.
    tail: int = 0  # The last row tiles, which take a launch of their own: see `sm90.tail`.


@dataclasses.dataclass(frozen=True)
class SplitKTiles:
    """The few-rows kernel's tiles. `splits` thread blocks share K for `n` columns."""

    m: int
    n: int
    splits: int
    stages: int
    panels: int  # Panels of 128 bytes of K in each stage.


def has_few_rows(problem: Problem) -> bool:
    supported = problem.batch == 1 and not problem.transpose_a and not problem.keeps_products
    return problem.m <= FEW_ROWS and supported


def column_tiles(problem: Problem, tile_n: int) -> int:
    return sum(cdiv(n, tile_n) for n in problem.widths)


def residual_panels(problem: Problem, tile_n: int) -> int:
    """Returns how many 8 KiB panels hold a consumer's residual, which is fetched in advance."""
    return tile_n * jnp.dtype(problem.out_dtype).itemsize // 128 if problem.has_residual else 0


def staging_panels(problem: Problem, tile_n: int) -> int:
    """Returns how many panels stage results: the residual's, and two for any other result."""
    others = problem.keeps_products or not problem.has_residual
    return residual_panels(problem, tile_n) + (2 if others else 0)


def choose_tiles(problem: Problem, sms: int, may_split: bool = True, widest: int = 256) -> Tiles:
    """Takes the width and splits whose waves of tiles end soonest, with all the stages that fit."""
    return _ranked(problem, sms, may_split, widest)[0]


def candidates(problem: Problem, target: Target) -> Iterator[Tiles]:
    """Yields the tuner's options: the heuristic's choice, its runners-up, and other orders."""
    first, *others = ranked = _ranked(problem, target.sms, True, 256)
    yield from _with_tail(problem, first, target.sms)
    unsplit = [tiles for tiles in ranked if tiles.splits == 1]
    for tiles in first, *others[:3], *unsplit:
        yield tiles
        if problem.m > BLOCK_ROWS:
            yield dataclasses.replace(tiles, cluster=3 - tiles.cluster)
    for tiles, band in itertools.product((first, unsplit[0]), (4, 8, 16, 32)):
        if problem.m > min(band, tiles.band) * BLOCK_ROWS:
            yield dataclasses.replace(tiles, band=band)
    yield from _with_tail(problem, unsplit[0], target.sms)


def _with_tail(problem: Problem, best: Tiles, sms: int) -> Iterator[Tiles]:
    """Yields whole waves of the widest tiles with a tail, if they end clearly before the `best`."""
    is_simple = len(problem.outputs) == problem.weights_per_output == problem.batch == 1
    is_narrow = problem.a.dtype.itemsize == problem.out_dtype.itemsize == 2
    if not (is_simple and is_narrow) or problem.transpose_a or problem.keeps_products:
        return
    row_tiles = cdiv(problem.m, BLOCK_ROWS)
    columns = column_tiles(problem, 256)
    whole_waves = row_tiles * columns // sms
    top = whole_waves * sms // (2 * columns) * 2  # Even, for pairs of thread blocks.
    if top in (0, row_tiles):
        return
    head, tail = (
        dataclasses.replace(problem, a=jax.ShapeDtypeStruct((1, m, problem.k), problem.a.dtype))
        for m in (top * BLOCK_ROWS, problem.m - top * BLOCK_ROWS)
    )
    tiles = dataclasses.replace(_tiles(head, sms, 256, 1), tail=row_tiles - top)
    own = _time(head, sms, tiles) + _time(tail, sms, choose_tiles(tail, sms, False)) + _TAIL_STEPS
    if own < 0.94 * _time(problem, sms, best):
        yield tiles


def _stages(problem: Problem, n: int) -> int:
    free = SMEM_BYTES - 2048 - 2 * 8192 * staging_panels(problem, n)
    return min(free // (128 * (BLOCK_ROWS + n * problem.weights_per_output)), 8)


def _ranked(problem: Problem, sms: int, may_split: bool, widest: int) -> list[Tiles]:
    weights = problem.weights_per_output
    narrowest = 128 if problem.fp8 else problem.head_dim  # Whole blocks, or whole heads.
    widths = [n for n in _TILE_TIME if n * weights in _TILE_TIME and narrowest <= n <= widest]
    least_k = 1280 if problem.has_residual else 512  # The kernel itself adds a residual for free.
    most = min(problem.k // least_k, max(sms, 32)) if may_split and _can_split(problem) else 1
    options = itertools.product(
        (n for n in widths if _stages(problem, n) >= 3), range(1, max(most, 1) + 1)
    )
    tilings = (_tiles(problem, sms, *option) for option in options)
    return sorted(tilings, key=lambda tiles: _time(problem, sms, tiles))


def _can_split(problem: Problem) -> bool:
    """Says whether this is one matmul with at most a residual, which is added with the shares."""
    bare = tuple(dataclasses.replace(output, residual=None) for output in problem.outputs)
    return dataclasses.replace(problem, outputs=bare).is_plain


def _tiles(problem: Problem, sms: int, n: int, splits: int) -> Tiles:
    paired = cdiv(problem.m, BLOCK_ROWS) % 2 == 0 and _waves(problem, sms, n, splits) > 1
    b_size = problem.k * sum(problem.widths) * problem.weights_per_output
    band = 4 if b_size <= 2**22 else 16  # A small B stays in L2, whatever the order.
    k = 128 // problem.a.dtype.itemsize
    return Tiles(n, _stages(problem, n), 2 if paired else 1, band, splits, k)


def _waves(problem: Problem, sms: int, n: int, splits: int) -> int:
    rows = problem.batch * splits * cdiv(problem.m, BLOCK_ROWS)
    return cdiv(rows * column_tiles(problem, n), sms)


def _time(problem: Problem, sms: int, tiles: Tiles) -> float:
    waves = _waves(problem, sms, tiles.n, tiles.splits)
    steps = cdiv(problem.k, tiles.k * tiles.splits)
    step_time = _TILE_TIME[tiles.n * problem.weights_per_output]
    residual = _SUM.share(problem) if problem.has_residual and tiles.splits > 1 else 0
    return time_of(problem, waves, steps, step_time, tiles.splits, _SUM) + residual


def time_of(
    problem: Problem, waves: int, steps: int, step_time: float, splits: int, cost: SumCost
) -> float:
    """Estimates a kernel's time, in steps of the main loop at the widest tile."""
    if splits == 1:
        return waves * (steps + _STORE_STEPS) * step_time
    summing = cost.launch + splits * cost.share(problem)
    return waves * (steps + _WIDE_STORE_STEPS) * step_time + summing


def row_time(steps: int, n: int) -> float:
    """Estimates the time of a row of tiles that is `n` wide, in the unit of `time_of`."""
    return (steps + _STORE_STEPS) * min(cdiv(n, width) * time for width, time in _TILE_TIME.items())


def choose_split_k_tiles(problem: Problem, sms: int) -> SplitKTiles:
    """Splits K until most SMs have a thread block, each with 64 KiB of weights in flight."""
    m = round_up(problem.m, 8)
    n = max(64, problem.head_dim)
    # Clusters of four fill the chip in one wave only if two thread blocks fit on an SM.
    most = min(sms // column_tiles(problem, n), problem.k // 256, 4 if m <= 16 else 2)
    splits = 1 << max(most.bit_length() - 1, 0)
    return SplitKTiles(
        m, n, splits, stages=4, panels=max(128 // (n * problem.weights_per_output), 1)
    )


def split_k_candidates(problem: Problem, target: Target) -> Iterator[SplitKTiles]:
    yield (first := choose_split_k_tiles(problem, target.sms))
    m = first.m
    n = first.n
    weights = problem.weights_per_output
    rings = (4, 1), (3, 2), (4, 2), (6, 2), (4, 4)
    for splits, (stages, panels) in itertools.product((1, 2, 4), rings):
        smem = stages * panels * 128 * (m + n * weights) + 4 * m * n * (splits * weights + 1)
        blocks = splits * column_tiles(problem, n)
        fills = splits == 1 or (blocks <= 4 * target.sms and problem.k >= 128 * splits)
        if fills and smem <= SMEM_BYTES - 2048:
            yield SplitKTiles(m, n, splits, stages, panels)
