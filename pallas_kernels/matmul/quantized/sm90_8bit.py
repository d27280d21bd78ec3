"""The Hopper GEMM on 8-bit operands, for when the activations are quantized too.

With one scale for each row and column, the dense main loop runs unchanged and the epilogue
scales. With groups, each group's partial result is scaled and added to a float32 sum of its own.
Hopper has no 4-bit wgmma, so XLA first widens 4-bit codes, less their zero points, to int8.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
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
from pallas_kernels.quant.quantized import Quantized, pack
from pallas_kernels.shapes import cdiv, pad_to_multiple, round_up
from pallas_kernels.target import Target

# wgmma sums fp8 products in fewer bits than float32, and truncates. So it sums no more than these.
_FP8_RUN = 4096


def obstacle(x: Quantized, w: Quantized) -> str | None:
    if any(q.bits == 8 and q.zero_points is not None for q in (x, w)):
        return "int8 codes less their zero points do not fit the tensor cores' 8 bits"
    return None


@functools.partial(jax.jit, static_argnames=("target", "tiles"))
def solve(problem: Problem, target: Target, tiles: Tiles | None = None) -> tuple[jax.Array, ...]:
    x = problem.a
    w = problem.outputs[0].weights[0]
    group = min((q.group_size for q in (x, w) if q.group_size), default=None)
    codes = dataclasses.replace(problem.with_weights(_codes), a=_codes(x), transpose_b=True)
    longest = group or (_FP8_RUN if w.bits == "fp8" else problem.k)
    parts = cdiv(problem.k, longest)
    # A tile that is summed in parts is held twice, as the part and as the sum.
    widest = max((128 if parts > 1 else 256) // problem.weights_per_output, problem.head_dim)
    tiles = tiles or choose_tiles(codes, target.sms, may_split=False, widest=widest)
    tiles = dataclasses.replace(tiles, k=group or 128)

    def by_part(q: Quantized, scales: jax.Array, tile: int) -> jax.Array:
        if q.group_size:
            scales = reference.spread_groups(scales, q.group_size // longest, parts, 0)
        return pad_to_multiple(scales, tile)

    columns = [[by_part(w, w.scales, tiles.n) for w in each.weights] for each in problem.outputs]
    scales = _Scales(by_part(x, x.scales[0].T, BLOCK_ROWS), columns)
    block = functools.partial(_Block, parts=parts)
    out_type = operands.result_types(codes)
    results = sm90.launch(block, "gemm_8bit", codes, out_type, tiles, target, scales)
    return operands.trimmed(problem, results)


def _codes(q: Quantized) -> jax.Array:
    """Returns 8-bit codes `[1, rows, K]`. Both operands have K in the same packed order."""
    words = q._words
    if q.bits == 4:
        words = pack(jnp.moveaxis(reference.steps(q, jnp.int8), q.axis, -1), 8)
    return words.reshape(1, *words.shape[-2:])


class _Scales(NamedTuple):
    """The operands' scales, with one row for all of K or one for each part."""

    rows: Ref
    columns: list[list[Ref]]  # A table for each weight of each output.


@dataclasses.dataclass(frozen=True)
class _Block(sm90.Block[_Scales]):
    """A thread block that multiplies codes, and scales the sums of each of `parts` parts of K."""

    parts: int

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

    def products(self, step: Index, consumer: Index, row: Index, column: Index) -> list[jax.Array]:
        shape = MMA_ROWS, self.tiles.n
        steps = self.k_steps // self.parts
        dtype = jnp.int32 if self.problem.a.dtype == jnp.int8 else jnp.float32
        weights = range(self.problem.weights_per_output)

        def scaled(part: Index) -> list[jax.Array]:
            # The scales arrive while the tensor cores work.
            rows = _load(self.extra.rows, part, pl.ds(row, MMA_ROWS), PER_ROW)
            columns = [self.column_scales(weight, part, column) for weight in weights]
            multiply = functools.partial(self.multiply, step + part * steps, steps, consumer)
            products = pl.run_scoped(multiply, *[plgpu.ACC(shape, dtype) for _ in weights])
            rows = spread(rows.astype(jnp.float32), shape, 0)
            return [
                product.astype(jnp.float32) * rows * spread(own.astype(jnp.float32), shape, 1)
                for product, own in zip(products, columns, strict=True)
            ]

        def add(part: Index, totals: list[jax.Array]) -> list[jax.Array]:
            return list(map(jnp.add, totals, scaled(part)))

        if self.parts == 1:
            return scaled(0)
        return jax.lax.fori_loop(0, self.parts, add, [filled(shape, 0, WGMMA) for _ in weights])


def _load(scales: Ref, part: Index, span: Any, layout: Any) -> jax.Array:
    return load_global(scales.at[part if scales.shape[0] > 1 else 0, span], layout)
