"""The Hopper GEMM on 8-bit operands, for when the activations are quantized too.

With one scale for each row and column, the dense main loop runs unchanged and the epilogue
scales. With groups, each group's product is scaled and added to a float32 sum of its own.
Hopper has no 4-bit wgmma, so XLA first widens 4-bit codes, less their zero points, to int8.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.matmul import operands, sm90
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.tiles import BLOCK_ROWS, Tiles, choose_tiles
from pallas_kernels.mosaic import (
    MMA_ROWS,
    PER_COLUMN,
    PER_ROW,
    WGMMA,
    Index,
    Ref,
    load_global,
    spread,
)
from pallas_kernels.quant import reference
from pallas_kernels.quant.quantized import Quantized, pack
from pallas_kernels.shapes import cdiv, pad_to_multiple
from pallas_kernels.target import Target


def obstacle(x: Quantized, w: Quantized) -> str | None:
    if any(q.bits == 8 and q.zero_points is not None for q in (x, w)):
        return "int8 codes less their zero points do not fit the tensor cores' 8 bits"
    return None


@functools.partial(jax.jit, static_argnames=("target", "tiles"))
def solve(problem: Problem, target: Target, tiles: Tiles | None = None) -> tuple[jax.Array, ...]:
    x, [[w]] = problem.a, [output.weights for output in problem.outputs]
    group = min((q.group_size for q in (x, w) if q.group_size), default=None)
    codes = dataclasses.replace(problem.with_weights(_codes), a=_codes(x), transpose_b=True)
    # A grouped tile is held twice, as the group's product and as the sum.
    tiles = tiles or choose_tiles(codes, target.cores, False, widest=128 if group else 256)
    tiles = dataclasses.replace(tiles, k=group or 128)

    def by_group(q: Quantized, scales: jax.Array, tile: int) -> jax.Array:
        shared = q.group_size // group if q.group_size and group else None
        count = cdiv(problem.k, group) if group else 1
        return pad_to_multiple(reference.spread_groups(scales, shared, count, 0), tile)

    scales = by_group(x, x.scales[0].T, BLOCK_ROWS), by_group(w, w.scales, tiles.n)
    block, out_type = _GroupedBlock if group else _Block, operands.result_types(codes)
    results = sm90.launch(block, "gemm_8bit", codes, out_type, tiles, target, scales)
    return operands.trimmed(problem, results)


def _codes(q: Quantized) -> jax.Array:
    """`[1, rows, K]` in 8 bits. Both operands have K in the same packed order."""
    words = q._words
    if q.bits == 4:
        words = pack(jnp.moveaxis(reference.steps(q, jnp.int8), q.axis, -1), 8)
    return words.reshape(1, *words.shape[-2:])


@dataclasses.dataclass(frozen=True)
class _Block(sm90.Block):
    @property
    def accumulator(self) -> plgpu.ACC:
        dtype = jnp.int32 if self.problem.a.dtype == jnp.int8 else jnp.float32
        return plgpu.ACC((MMA_ROWS, self.tiles.n), dtype)

    def scales(self, group: Index, row: Index, column: Index) -> tuple[jax.Array, jax.Array]:
        of_rows, of_columns = self.extra
        return (
            load_global(of_rows.at[group, pl.ds(row, MMA_ROWS)], PER_ROW),
            load_global(of_columns.at[group, pl.ds(column, self.tiles.n)], PER_COLUMN),
        )

    def products(self, step: Index, consumer: Index, row: Index, column: Index) -> list[jax.Array]:
        scales = self.scales(0, row, column)  # They arrive during the main loop.
        return [_scaled(y, *scales) for y in super().products(step, consumer, row, column)]


@dataclasses.dataclass(frozen=True)
class _GroupedBlock(_Block):
    def products(self, step: Index, consumer: Index, row: Index, column: Index) -> list[jax.Array]:
        def add_group(group: jax.Array, total: jax.Array) -> jax.Array:
            scales = self.scales(group, row, column)
            slot = self.ring.wait(step + group)

            def multiply(accumulator: Ref) -> jax.Array:
                plgpu.wgmma(accumulator, self.a[slot, consumer].mma, self.b[slot, 0].mma.T)
                return accumulator[...]

            product = pl.run_scoped(multiply, self.accumulator)
            self.ring.release(step + group)
            return total + _scaled(product, *scales)

        zeros = plgpu.layout_cast(jnp.zeros((MMA_ROWS, self.tiles.n), jnp.float32), WGMMA)
        return [jax.lax.fori_loop(0, self.k_steps, add_group, zeros)]


def _scaled(product: jax.Array, of_rows: jax.Array, of_columns: jax.Array) -> jax.Array:
    rows = spread(of_rows.astype(jnp.float32), product.shape, 0)
    columns = spread(of_columns.astype(jnp.float32), product.shape, 1)
    return product.astype(jnp.float32) * rows * columns
