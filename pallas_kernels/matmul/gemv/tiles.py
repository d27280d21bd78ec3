"""Chooses how the matmul of one row is shared among threads."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from pallas_kernels.matmul.problem import Problem
from pallas_kernels.quant.quantized import Quantized, planes_of
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target

VECTOR = 8  # 16-bit words in a load.


@dataclasses.dataclass(frozen=True)
class Tiles:
    pairs: int  # Pairs of sums in a thread block: 4, 8 or 16.
    lanes: int  # Threads that share a column: 32, or all 128.
    depth: int  # Loads that a thread has in flight for each of its columns.
    doubled: bool = False  # It starts the next loads before it uses the last.


def suits(problem: Problem) -> bool:
    """Says whether the problem has one 16-bit row, and each column's weights are contiguous."""
    packed = isinstance(problem.outputs[0].weights[0], Quantized)
    has_codes = isinstance(problem.a, Quantized) or problem.quantizes_a
    if has_codes or problem.transpose_a or problem.keeps_products:
        return False
    if problem.outputs[0].gate is not None:
        return False
    one_row = problem.batch == problem.m == 1 and problem.a.dtype.itemsize == 2
    return one_row and (packed or (problem.transpose_b and problem.k % VECTOR == 0))


def values_per_load(w: Any) -> int:
    return VECTOR * (planes_of(w.bits) if isinstance(w, Quantized) else 1)


def choose_tiles(problem: Problem, target: Target) -> Tiles:
    sums = sum(problem.widths) * problem.weights_per_output
    return tiles_of(problem.outputs[0].weights[0], problem.k, sums, target)


def tiles_of(w: Any, k: int, sums: int, target: Target) -> Tiles:
    """Chooses the tiles. Short columns go to single warps, so that few threads are idle."""
    loads = cdiv(k, count := values_per_load(w))
    lanes = 128 if loads >= 96 else 32
    if count == VECTOR and 256 < loads <= 384:  # A second turn of two loads would be half idle.
        return Tiles(4, 32, 5) if loads <= 320 and sums > 8192 else Tiles(4, 128, 1)
    if count < 32:
        return Tiles(4, lanes, min(cdiv(loads, lanes), 256 // lanes if count == VECTOR else 2))
    # With 4 bits, instructions are scarce, and more pairs share those that prepare the row.
    fitting = (n for n in (8, 16) if n * lanes <= 1024 and sums >= 5 * n * target.sms)
    pairs = max(fitting, default=4)
    return Tiles(pairs, lanes, 1, doubled=pairs == 4 and lanes < min(loads, 128))


def candidates(problem: Problem, target: Target) -> Iterator[Tiles]:
    """Yields the tiles that the tuner tries, with the heuristic's choice first."""
    yield choose_tiles(problem, target)
    w = problem.outputs[0].weights[0]
    loads = cdiv(problem.k, values_per_load(w))
    if isinstance(w, Quantized):
        options = [(4, 128, 1), (8, 128, 1), (4, 128, 2), (8, 32, 1), (16, 32, 1)]
    else:
        options = [(4, 128, 1), (4, 128, 2), (4, 128, 4), (8, 128, 1), (4, 32, 4), (4, 32, 8)]
    for pairs, lanes, depth in options:
        if depth <= cdiv(loads, lanes):
            yield Tiles(pairs, lanes, depth)
        if depth < cdiv(loads, lanes) and pairs * depth * lanes <= 1024:
            yield Tiles(pairs, lanes, depth, doubled=True)
