"""The Hopper GEMM on fp8 codes whose scales change with each step of its main loop.

The usual way adds each step's scaled result to a second accumulator, which halves the tile. Here
there is only one. After each step it is multiplied by that step's scales over the next step's, and
after the last by its scales alone. Meanwhile the other consumer has the tensor cores.

A slot is freed a step late, as in the dense kernel. Freeing it at once made Llama's training step
4% slower on an H100.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.mosaic import (
    MMA_ROWS,
    PER_ROW,
    WGMMA,
    Index,
    div,
    filled,
    load_global,
    spread,
)
from pallas_kernels.matmul.common import operands
from pallas_kernels.matmul.fp8.cast import Scaled
from pallas_kernels.matmul.fp8_reference import BLOCK
from pallas_kernels.matmul.problem import Output, Problem
from pallas_kernels.matmul.sm90 import gemm as sm90
from pallas_kernels.matmul.sm90 import summed
from pallas_kernels.matmul.tiles import Tiles, choose_tiles
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target

# wgmma truncates its fp8 sums to about 14 bits. Over this many products, they shrink by 0.05%.
_RUN = 16384

type _Arrays = list[jax.Array]


@functools.partial(jax.jit, static_argnames="target")
def solve(problem: Problem, target: Target) -> tuple[jax.Array, ...]:
    """Solves a problem with `Scaled` operands. A weight's scales must be those of whole blocks."""
    codes = dataclasses.replace(problem.with_weights(lambda w: w.codes), a=problem.a.codes)
    tiles = _tiles(codes, target, may_split=True)
    weights = zip(*(output.weights for output in problem.outputs), strict=True)
    of_weights = [
        jnp.concatenate([_by_block(w.scales, tiles) for w in each], axis=1) for each in weights
    ]
    extra = _Scales(problem.a.scales, of_weights)
    launch = functools.partial(sm90.launch, _Block, "gemm_fp8", tiles=tiles, target=target)
    return operands.summed_over_shares(functools.partial(launch, extra=extra), codes, tiles.splits)


@functools.partial(jax.jit, static_argnames=("dtype", "target"))
def sum_of_products(
    pairs: Sequence[tuple[Scaled, Scaled]], dtype: Any, target: Target
) -> jax.Array:
    """Returns the sum of each `left @ right.T`, as `[1, M, N]`."""
    first, *others = (
        Problem(a.codes, (Output((b.codes,)),), dtype, transpose_b=True) for a, b in pairs
    )
    tiles = _tiles(summed.like_one([first, *others]), target, may_split=False)
    left, right = (jnp.concatenate([x.scales for x in side]) for side in zip(*pairs, strict=True))
    extra = _Scales(left, [_by_block(right, tiles)], others)
    out_type = operands.result_types(first)
    results = sm90.launch(_SummedBlock, "gemm_fp8_sum", first, out_type, tiles, target, extra)
    return operands.trimmed(first, results)[0]


def _tiles(codes: Problem, target: Target, may_split: bool) -> Tiles:
    return choose_tiles(dataclasses.replace(codes, fp8=True), target.sms, may_split)


def _by_block(scales: jax.Array, tiles: Tiles) -> jax.Array:
    """Returns one of a weight's scales for each block, padded to whole tiles."""
    blocks = scales[:, ::BLOCK]
    return jnp.pad(blocks, ((0, 0), (0, -blocks.shape[1] % (tiles.n // BLOCK))), mode="edge")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Scales:
    rows: Any  # [steps, M]
    columns: Any  # For each of an output's weights, [steps, the blocks of all outputs].
    terms: Any = ()  # The other matmuls of a sum.


@dataclasses.dataclass(frozen=True)
class _Block(sm90.Block[_Scales]):
    @property
    def runs(self) -> int:
        return cdiv(cdiv(self.extra.rows.shape[0], self.tiles.splits) * BLOCK, _RUN)

    def products(self, step: Index, consumer: Index, row: Index, column: Index) -> _Arrays:
        share = self.locate(div(step, self.k_steps))[0]
        first_k = share * self.k_steps
        length = cdiv(self.k_steps, self.runs)

        def run(index: Index) -> _Arrays:
            start = index * length
            end = jnp.minimum((index + 1) * length, self.k_steps)
            return self.multiply_scaled(
                step + start, end - start, first_k + start, consumer, row, column
            )

        if self.runs == 1:
            return run(0)

        def add(index: Index, totals: _Arrays) -> _Arrays:
            """Adds a run's sums in bfloat16, which fits the registers and is far finer than fp8."""
            return [(a + b).astype(b.dtype) for a, b in zip(run(index), totals, strict=True)]

        zeros = [filled((MMA_ROWS, self.tiles.n), 0, WGMMA, jnp.bfloat16)] * len(self.extra.columns)
        return [total.astype(jnp.float32) for total in lax.fori_loop(0, self.runs, add, zeros)]

    def multiply_scaled(
        self,
        first_step: Index,
        steps: Index,
        first_k: Index,
        consumer: Index,
        row: Index,
        column: Index,
    ) -> _Arrays:
        scales = self.extra
        starts = range(0, self.tiles.n, BLOCK)

        def load(k: Index) -> tuple[jax.Array, list[_Arrays]]:
            k = jnp.minimum(first_k + k, scales.rows.shape[0] - 1)
            blocks = [
                [w[k, div(column + start, BLOCK)] for start in starts] for w in scales.columns
            ]
            return load_global(scales.rows.at[k, pl.ds(row, MMA_ROWS)], PER_ROW), blocks

        def converted(tile: jax.Array, rows: jax.Array, blocks: _Arrays) -> jax.Array:
            factors = (spread(rows * block, (MMA_ROWS, BLOCK), 0) for block in blocks)
            parts = [tile[:, i : i + BLOCK] * f for i, f in zip(starts, factors, strict=True)]
            return jnp.concatenate(parts, axis=1)

        def take_step(k: Index, state: Any) -> Any:
            """Multiplies one step of K, and converts the sums to the next step's scales.

            Time any change of order here: ptxas may then wait for scales between two wgmmas.
            """
            tiles, own, following = state
            step = functools.partial(self.step, first_step, consumer, k=k)
            tiles = pl.run_state(step)([plgpu.ACC.init(tile) for tile in tiles])
            ends = jnp.where(k + 1 < steps, 0.0, 1.0)
            rows, blocks = jax.tree.map(lambda a, b: a / (b * (1 - ends) + ends), own, following)
            later = load(k + 2)  # They take about a step to arrive.
            tiles = [converted(tile, rows, b) for tile, b in zip(tiles, blocks, strict=True)]
            return tiles, following, later

        zeros = [filled((MMA_ROWS, self.tiles.n), 0, WGMMA)] * len(scales.columns)
        tiles, *_ = lax.fori_loop(0, steps, take_step, (zeros, load(0), load(1)))
        self.ring.release(first_step + steps - 1)
        return tiles


class _SummedBlock(_Block, summed.Block[_Scales]):
    @property
    def others(self) -> Sequence[Problem]:
        return self.extra.terms
