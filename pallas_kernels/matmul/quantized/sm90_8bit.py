"""The Hopper GEMM on 8-bit operands, for when the activations are quantized too.

With one scale for each row and column, the dense main loop runs unchanged and the epilogue
scales. With groups, each group's partial result is scaled and added to a float32 sum of its own.
That takes about as long as multiplying, so the consumers ping-pong: one scales while the other
multiplies. Hopper has no 4-bit wgmma, so XLA first widens 4-bit codes, less their zero points, to
int8.

Operands that were quantized from 16 bits take a faster kernel if they have groups or the weights
have 4 bits. So this one sees those only from float32, and groups also beside `quantize_x`.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.mosaic import (
    MMA_ROWS,
    PER_COLUMN,
    PER_ROW,
    WGMMA,
    Index,
    Ref,
    filled,
    load_global,
    spread,
)
from pallas_kernels.matmul.common import operands
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.sm90 import gemm as sm90
from pallas_kernels.matmul.tiles import BLOCK_ROWS, Tiles, choose_tiles
from pallas_kernels.quant import reference
from pallas_kernels.quant.quantized import PLANE, Quantized, pack
from pallas_kernels.shapes import cdiv, pad_to_multiple, round_up
from pallas_kernels.target import Target

# wgmma sums fp8 products in fewer bits than float32, and truncates. So it sums no more than these.
_FP8_RUN = 4096

type _Arrays = list[jax.Array]


def obstacle(x: Quantized, w: Quantized) -> str | None:
    if any(q.bits == 8 and q.zero_points is not None for q in (x, w)):
        return "int8 codes less their zero points do not fit the tensor cores' 8 bits"
    return None


@functools.partial(jax.jit, static_argnames=("target", "tiles"))
def solve(problem: Problem, target: Target, tiles: Tiles | None = None) -> tuple[jax.Array, ...]:
    x = problem.a
    w = problem.outputs[0].weights[0]
    group = min((q.group_size for q in (x, w) if q.group_size), default=None)
    codes = dataclasses.replace(problem.with_weights(in_8_bits), a=in_8_bits(x), transpose_b=True)
    longest = group or (_FP8_RUN if w.bits == "fp8" else problem.k)
    parts = cdiv(problem.k, longest)
    # A tile that is summed in parts is held twice, as the part and as the sum.
    widest = max((128 if parts > 1 else 256) // problem.weights_per_output, problem.head_dim)
    # K is not split: its float32 shares would cost as much as the idle SMs.
    tiles = tiles or choose_tiles(codes, target.sms, may_split=False, widest=widest)
    tiles = dataclasses.replace(tiles, k=group or 128)

    def by_part(q: Quantized, scales: jax.Array, tile: int) -> jax.Array:
        if q.group_size:
            scales = reference.spread_groups(scales, q.group_size // longest, parts, 0)
        # With groups, a conversion in each step would cost time. Without, float32 costs registers.
        return pad_to_multiple(scales.astype(jnp.float32) if group else scales, tile)

    columns = [[by_part(w, w.scales, tiles.n) for w in each.weights] for each in problem.outputs]
    scales = _Scales(by_part(x, x.scales[0].T, BLOCK_ROWS), columns)
    block = functools.partial(_Block, parts=parts)
    out_type = operands.result_types(codes)
    turns = plgpu.Barrier(num_barriers=sm90.CONSUMERS)
    results = sm90.launch(
        block, "gemm_8bit", codes, out_type, tiles, target, scales, ping_pong=turns
    )
    return operands.trimmed(problem, results)


def in_8_bits(q: Quantized) -> jax.Array:
    """Returns 8-bit codes `[1, rows, K]`. Both operands have K in the same packed order."""
    words = _widened(q) if q.bits == 4 else q._words
    return words.reshape(1, *words.shape[-2:])


def _widened(q: Quantized) -> jax.Array:
    """Returns 4-bit codes less their zero points, as `pack` would store them in 8 bits.

    It works on 32 bits at a time. In each run of 32 codes, the low bytes of the 16-bit words hold
    the first 16 codes, and the high bytes the others.
    """
    runs = q._words.reshape(-1, q._words.shape[-1] // PLANE, 1, PLANE // 2, 2)
    words = lax.bitcast_convert_type(runs, jnp.uint32)
    words >>= 8 * lax.broadcasted_iota(jnp.uint32, (1, 1, 2, 1), 2)
    nibbles = words & 0x000F000F | (words & 0x00F000F0) << 4
    zero: Any = 8
    if q.zero_points is not None:
        by_group = jnp.moveaxis(q.zero_points + 8, q.axis, -1).reshape(len(runs), -1, 1, 1)
        group = q.group_size and q.group_size // 32
        zero = reference.spread_groups(by_group.astype(jnp.uint32), group, runs.shape[1], 1)
    signs = jnp.uint32(0x80808080)  # They keep a byte from borrowing from the next.
    codes = lax.bitcast_convert_type(((nibbles | signs) - zero * 0x01010101) ^ signs, jnp.int8)
    codes = codes.reshape(len(runs), -1)[:, : round_up(q._k, 16)]
    return codes * pack(jnp.ones((1, q._k), jnp.int8), 8) if q._k % 16 else codes


class _Scales(NamedTuple):
    """The operands' scales, with one row for all of K or one for each part."""

    rows: Ref
    columns: list[list[Ref]]  # A table for each weight of each output.


@dataclasses.dataclass(frozen=True)
class _Block(sm90.Block[_Scales]):
    """A thread block that multiplies codes, and scales the sums of each of `parts` parts of K."""

    parts: int
    ping_pong: Ref  # A barrier for each consumer, which completes when its turn has come.

    @property
    def k_steps(self) -> int:
        return round_up(cdiv(self.problem.k, self.tiles.k), self.parts)

    def column_scales(self, weight: int, part: Index, column: Index) -> jax.Array:
        """Loads a tile's column scales. `column` counts through all outputs, in whole tiles."""
        scales: Any = None
        for output in self.extra.columns:
            table = output[weight]
            start = jnp.clip(column, 0, table.shape[1] - self.tiles.n)
            own = _load(table, part, pl.ds(start, self.tiles.n), PER_COLUMN)
            is_before = filled(own.shape, column, PER_COLUMN, jnp.int32) < 0
            scales = own if scales is None else jnp.where(is_before, scales, own)
            column -= table.shape[1]
        return scales

    def scales(self, part: Index, row: Index, column: Index) -> _Arrays:
        """Loads a tile's scales for one part of K: the rows', and then each weight's columns'."""
        part = jnp.minimum(part, self.parts - 1)
        weights = range(self.problem.weights_per_output)
        rows = _load(self.extra.rows, part, pl.ds(row, MMA_ROWS), PER_ROW)
        return [rows, *(self.column_scales(weight, part, column) for weight in weights)]

    def consume(self, consumer: jax.Array) -> None:
        if not self.alternates:
            return super().consume(consumer)
        pl.when(consumer == 1)(lambda: plgpu.barrier_arrive(self.ping_pong.at[0]))
        super().consume(consumer)
        pl.when(consumer == 0)(lambda: plgpu.barrier_wait(self.ping_pong.at[0]))

    @property
    def alternates(self) -> bool:
        """Says whether the consumers ping-pong, as they do if each step has its own scales."""
        return self.parts == self.k_steps

    def step(
        self, first_step: Index, consumer: Index, accumulators: Sequence[Ref], k: Index
    ) -> None:
        if self.alternates:
            plgpu.barrier_wait(self.ping_pong.at[consumer])
        super().step(first_step, consumer, accumulators, k)
        if self.alternates:
            plgpu.barrier_arrive(self.ping_pong.at[1 - consumer])

    def products(self, step: Index, consumer: Index, row: Index, column: Index) -> _Arrays:
        shape = MMA_ROWS, self.tiles.n
        steps = self.k_steps // self.parts
        dtype = jnp.int32 if self.problem.a.dtype == jnp.int8 else jnp.float32
        weights = self.problem.weights_per_output

        def scaled(part: Index, scales: _Arrays) -> _Arrays:
            multiply = functools.partial(self.multiply, step + part * steps, steps, consumer)
            products = pl.run_scoped(multiply, *[plgpu.ACC(shape, dtype)] * weights)
            rows, *columns = (each.astype(jnp.float32) for each in scales)
            return [
                product.astype(jnp.float32) * spread(rows, shape, 0) * spread(own, shape, 1)
                for product, own in zip(products, columns, strict=True)
            ]

        def add(part: Index, state: tuple[_Arrays, _Arrays]) -> tuple[_Arrays, _Arrays]:
            totals, scales = state
            following = self.scales(part + 1, row, column)  # They take about a step to arrive.
            return list(map(jnp.add, totals, scaled(part, scales))), following

        first = self.scales(0, row, column)
        if self.parts == 1:
            return scaled(0, first)
        zeros = [filled(shape, 0, WGMMA)] * weights
        return lax.fori_loop(0, self.parts, add, (zeros, first))[0]


def _load(scales: Ref, part: Index, span: Any, layout: Any) -> jax.Array:
    return load_global(scales.at[part if scales.shape[0] > 1 else 0, span], layout)
