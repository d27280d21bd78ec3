"""Chooses the tiles of the weight-only kernels from the shapes alone."""

import dataclasses
import itertools
from collections.abc import Iterator

import jax.numpy as jnp

from pallas_kernels.gpu.mosaic import MMA_ROWS, PANEL
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.tiles import FEW_ROWS, SumCost, column_tiles, has_few_rows, time_of
from pallas_kernels.quant.quantized import Quantized, width_of
from pallas_kernels.shapes import cdiv, round_up
from pallas_kernels.target import SMEM_BYTES, Target

PREFILL_COLUMNS = 2 * MMA_ROWS  # A strip of each weight for each of two consumers.

# A prefill tile's time on Hopper by its accumulators' width, relative to the widest.
_TILE_TIME = {256: 1.0, 128: 0.58, 64: 0.43}
_SUM = SumCost(launch=3, bytes_per_step=4e6)  # The shares of so few rows are read from L2.


@dataclasses.dataclass(frozen=True)
class Tiles:
    """The tiles of a weight-only kernel, whose thread blocks compute `m` rows by `n` columns.

    A *strip* is 64 columns of one weight.
    """

    m: int
    n: int
    stages: int  # Slots in the weights' ring, each a step of K.
    x_stages: int
    x_panels: int  # Panels of 64 values of K in each slot of the activations' ring.
    splits: int = 1  # Thread blocks of a cluster, each with a share of K.
    teams: int = 1  # Sets of consumers in a thread block, which take its steps in turns.
    # One warpgroup copies and takes every strip, so that several thread blocks fit on an SM.
    alone: bool = False


def step_size(w: Quantized) -> int:
    """Returns how many values of K fill one 128-byte row of shared memory."""
    return 256 if width_of(w.bits) == 4 else 128


def groups_per_step(w: Quantized) -> int:
    return step_size(w) // w.group_size if w.group_size else 1


def strips(problem: Problem, tile_n: int) -> int:
    return problem.weights_per_output * tile_n // MMA_ROWS


def suits_decode(problem: Problem) -> bool:
    """Says whether the rows are few. Past 32, a gated tile's four consumers lack the registers."""
    return has_few_rows(problem) and problem.m * problem.weights_per_output <= FEW_ROWS


def choose_decode_tiles(problem: Problem, sms: int) -> Tiles:
    """Aims at one thread block per SM, with enough consumers to unpack as fast as memory reads."""
    w = problem.outputs[0].weights[0]
    m = round_up(problem.m, 8)
    n = max(64 if column_tiles(problem, 64) <= sms else 128, problem.head_dim)
    steps = cdiv(problem.k, step_size(w))
    room = {2: sms, 4: sms * 3 // 4}  # A full chip of clusters of four takes two waves.
    fitting = (s for s in room if s * column_tiles(problem, n) <= room[s])
    splits = max((s for s in fitting if 2 * s <= steps and s * m <= 128), default=1)
    few_strips = strips(problem, n) <= (2 if width_of(w.bits) == 4 else 1)
    teams = 2 if few_strips and m <= 16 and steps >= 4 * splits else 1
    tiles = _decode_tiles(problem, n, splits, teams)
    blocks = splits * column_tiles(problem, n)
    is_uneven = blocks < 0.8 * round_up(blocks, sms)
    return next(_evener_tiles(problem, sms), tiles) if is_uneven else tiles


def _evener_tiles(problem: Problem, sms: int) -> Iterator[Tiles]:
    """Yields tiles that load every SM evenly: several small thread blocks, or one large one.

    With 4 bits an SM unpacks no faster than its share of the memory reads, so none may idle.
    """
    w = problem.outputs[0].weights[0]
    weights = problem.weights_per_output
    if (m := round_up(problem.m, 8)) > 16 or width_of(w.bits) != 4 or problem.head_dim > 64:
        return
    steps = cdiv(problem.k, step_size(w))
    resident = 3 if m * weights <= 16 else 2
    for splits in 8, 4, 2, 1:
        if sms < splits * column_tiles(problem, 64) <= resident * sms and 4 * splits <= steps:
            yield Tiles(m, 64, 2, 2, step_size(w) // PANEL, splits, alone=True)
    is_lean = w.group_size == 128 and w.zero_points is None
    if is_lean and not problem.head_dim and 0.7 * sms < column_tiles(problem, 192) <= sms:
        yield _decode_tiles(problem, 192, 1, 1)


def decode_candidates(problem: Problem, target: Target) -> Iterator[Tiles]:
    """Yields the tiles that the tuner tries, with the heuristic's choice first."""
    yield (first := choose_decode_tiles(problem, target.sms))
    for n, splits, teams in itertools.product((64, 128), (1, 2, 4), (1, 2)):
        fits = n >= problem.head_dim and teams * strips(problem, n) <= (4 if first.m <= 32 else 2)
        fills = splits == 1 or splits * column_tiles(problem, n) <= 2 * target.sms
        if fits and fills and (tiles := _decode_tiles(problem, n, splits, teams)).stages >= 2:
            yield tiles
    yield from _evener_tiles(problem, target.sms)


def _decode_tiles(problem: Problem, n: int, splits: int, teams: int) -> Tiles:
    w = problem.outputs[0].weights[0]
    m = round_up(problem.m, 8)
    panels = step_size(w) // PANEL
    free = SMEM_BYTES - 2048 - _decode_epilogue_bytes(problem, m, n, splits * teams)
    # More than 96 KiB of weights in flight is slower, and so is a long queue of quick steps.
    most = min(12 // strips(problem, n), 8 if teams == 2 and width_of(w.bits) == 4 else 4)
    stages = min(free // (_stage_bytes(problem, n) + 128 * m * panels), most) // teams * teams
    return Tiles(m, n, stages, stages, panels, splits, teams)


def prefill_candidates(problem: Problem, target: Target) -> list[Tiles]:
    """Returns all tiles that fit, with those whose waves end soonest first."""
    weights = problem.weights_per_output
    n = PREFILL_COLUMNS
    step = step_size(problem.outputs[0].weights[0])

    def tiles(m: int, splits: int, stages: int) -> Tiles:
        count = staging_tiles(problem, m)
        itemsize = jnp.dtype(problem.out_dtype).itemsize
        staging = 2 * 64 * 64 * (count * itemsize if splits == 1 else 2 * 4)  # Shares are float32.
        free = SMEM_BYTES - 2048 - staging - stages * _stage_bytes(problem, n)
        return Tiles(m, n, stages, min(free // (128 * m), 8), 1, splits)

    def time(tiles: Tiles) -> float:
        waves = cdiv(tiles.splits * cdiv(problem.m, tiles.m) * column_tiles(problem, n), target.sms)
        panels = cdiv(problem.k, step * tiles.splits) * step // PANEL
        return time_of(problem, waves, panels, _TILE_TIME[tiles.m * weights], tiles.splits, _SUM)

    heights = (m for m in _TILE_TIME if m * weights in _TILE_TIME)
    may_split = weights == 1 and not problem.keeps_products
    shares = range(1, min(max(problem.k // 512, 1), 8) + 1) if may_split else [1]
    rings = (3, 2) if step == 256 else (4, 3, 2)
    options = itertools.starmap(tiles, itertools.product(heights, shares, rings))
    return sorted((each for each in options if each.x_stages >= 3), key=time)


def staging_tiles(problem: Problem, tile_m: int) -> int:
    """Returns how many tiles of 64 by 64 values each consumer stages its results in.

    They hold its whole residual, and there are two for any other result.
    """
    others = problem.keeps_products or not problem.has_residual
    return (tile_m // MMA_ROWS if problem.has_residual else 0) + (2 if others else 0)


def _stage_bytes(problem: Problem, tile_n: int) -> int:
    w = problem.outputs[0].weights[0]
    tables = groups_per_step(w) * (1 if w.zero_points is None else 2)
    return strips(problem, tile_n) * MMA_ROWS * (128 + 2 * tables)


def _decode_epilogue_bytes(problem: Problem, m: int, n: int, shares: int) -> int:
    return m * n * (4 * shares * problem.weights_per_output + jnp.dtype(problem.out_dtype).itemsize)
