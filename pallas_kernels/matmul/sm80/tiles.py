"""Chooses the portable GEMM's tiles from the shapes and the chip's shared memory."""

import dataclasses
import itertools
from collections.abc import Iterator

from pallas_kernels.gpu.sm80.fragments import TALL, WIDE, Warps
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.tiles import FEW_ROWS, column_tiles
from pallas_kernels.quant.quantized import Quantized, width_of
from pallas_kernels.shapes import cdiv, round_up
from pallas_kernels.target import Target

# A warpgroup's rows and accumulators' width, and warpgroups: the relative speed on an H100.
_SPEEDS = {
    (256, 64, 2): 1.0,
    (128, 128, 1): 0.92,
    (128, 64, 1): 0.75,
    (64, 128, 1): 0.65,
    (64, 64, 1): 0.57,
}
# What storing a tile takes, and summing the shares of K, in steps of 64 values of K.
_STORE_STEPS = 2
_SUM_STEPS = 8


@dataclasses.dataclass(frozen=True)
class Tiles:
    """The portable GEMM's tiles. Each warpgroup computes `m` by `n` of each weight, `k` a step."""

    m: int
    n: int
    warpgroups: int = 1  # They lie side by side.
    k: int = 64
    stages: int = 2
    warps: Warps = TALL
    splits: int = 1  # Shares of K, each of which gives a float32 result for XLA to add up.

    @property
    def block(self) -> tuple[int, int]:
        return self.m, self.n * self.warpgroups


def has_few_rows(problem: Problem) -> bool:
    """Says whether the warps should lie side by side. They would split a head of 32's halves."""
    return problem.m <= FEW_ROWS and not problem.transpose_a and problem.head_dim != 32


def choose_tiles(problem: Problem, target: Target, least_n: int = 0) -> Tiles:
    """Chooses the tiles. `least_n` is for an epilogue that needs whole rows in each warp."""
    if has_few_rows(problem) and not least_n:
        return _for_few_rows(problem, target)
    return _ranked(problem, target, least_n)[0]


def candidates(problem: Problem, target: Target) -> Iterator[Tiles]:
    """Yields the tuner's options: the heuristic's choice, its runners-up, and other stages."""
    if has_few_rows(problem):
        first = _for_few_rows(problem, target)
        widths = (n for n in (first.n, 32, 64) if n >= problem.head_dim)
        options = [dataclasses.replace(first, n=n) for n in widths]
    else:
        options = _ranked(problem, target, 0)[:5]
    yield options[0]
    for tiles, most in itertools.product(options, (2, 3, 4)):
        if (staged := _with_stages(problem, tiles, target.smem, most)).stages >= 2:
            yield staged


def _ranked(problem: Problem, target: Target, least_n: int) -> list[Tiles]:
    weights = problem.weights_per_output

    def time(tiles: Tiles) -> float:
        height, width = tiles.block
        batch = problem.batch * tiles.splits
        waves = cdiv(batch * cdiv(problem.m, height) * column_tiles(problem, width), target.sms)
        steps = cdiv(problem.k, tiles.k * tiles.splits) + _STORE_STEPS
        steps += _SUM_STEPS if tiles.splits > 1 else 0
        speed = _SPEEDS[tiles.m, tiles.n * weights, tiles.warpgroups]
        return waves * steps * height * width / speed

    most = min(problem.k // 512, 32) if problem.is_plain and not least_n else 1
    # Warps that lie side by side each dequantize only a quarter of the weights.
    warps = WIDE if _bits(problem) < 16 and problem.head_dim != 32 else TALL
    options = (
        Tiles(m, n // weights, warpgroups, warps=warps, splits=splits)
        for (m, n, warpgroups), splits in itertools.product(_SPEEDS, range(1, max(most, 1) + 1))
        if n // weights >= max(problem.head_dim, least_n) and (warpgroups == 1 or warps is TALL)
    )
    return [_with_stages(problem, each, target.smem, most=3) for each in sorted(options, key=time)]


def _for_few_rows(problem: Problem, target: Target) -> Tiles:
    """Chooses narrow tiles, so that every SM has a thread block or two that walk all of K."""
    many = problem.batch * column_tiles(problem, 64) >= target.sms
    m = round_up(problem.m, 16)
    n = max(64 if many else 32, problem.head_dim)
    k = ({4: 256, 8: 128, 16: 128} if m <= 32 else {4: 128, 8: 128, 16: 64})[_bits(problem)]
    return _with_stages(problem, Tiles(m, n, k=k, warps=WIDE), min(target.smem, 96 * 1024), most=4)


def _with_stages(problem: Problem, tiles: Tiles, smem: int, most: int) -> Tiles:
    height, width = tiles.block
    bits = _bits(problem) + (_bits(problem) < 16)  # At most one more for scales and zero points.
    stage = tiles.k * (2 * height + problem.weights_per_output * width * bits // 8)
    return dataclasses.replace(tiles, stages=min((smem - 2048) // stage, most))


def _bits(problem: Problem) -> int:
    w = problem.outputs[0].weights[0]
    return width_of(w.bits) if isinstance(w, Quantized) else 16
