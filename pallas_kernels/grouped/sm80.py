"""The portable GEMM over groups of rows, and its weights' gradient.

Every GPU takes it for packed weights. There is a thread block for each tile that there could be,
and those past the table's end leave at once.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu.mosaic import Index, Ref, div, grid_index, mod
from pallas_kernels.gpu.sm80.global_memory import GlobalMatrix
from pallas_kernels.grouped.problem import Grouped, Groups
from pallas_kernels.matmul.common.schedule import Schedule
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.quantized import sm80 as packed
from pallas_kernels.matmul.sm80 import gemm as sm80
from pallas_kernels.matmul.sm80.tiles import Tiles, choose_tiles
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target


def tiles_for(grouped: Grouped, target: Target) -> Tiles:
    """Chooses tiles with room for more than the mean group, so that most groups take only one."""
    groups = min(len(grouped.ends), grouped.m)
    rows = cdiv(3 * grouped.m, 2 * groups)
    return dataclasses.replace(choose_tiles(grouped.like_plain(groups, rows), target), splits=1)


@functools.partial(jax.jit, static_argnames=("target", "tiles"))
def solve(grouped: Grouped, target: Target, tiles: Tiles | None = None) -> list[jax.Array]:
    target = dataclasses.replace(target, capability=8.0)
    tiles = tiles or tiles_for(grouped, target)
    groups = grouped.groups(tiles.m, sm80.BAND // tiles.m)
    rows = len(groups.table)
    columns = cdiv(grouped.n, tiles.block[1])
    block, name = (_Packed, "mma_grouped_quant") if grouped.is_packed else (_Block, "mma_grouped")
    schedule = Schedule.of(1, rows, columns, 1, rows * columns)
    types = grouped.out_types()
    results = sm80.launch(block, name, grouped.problem, types, tiles, target, groups, schedule)
    return [y[0, :, : grouped.n] for y in results]


def weight_gradient(
    problem: Problem,
    typical: Problem,
    out_type: jax.ShapeDtypeStruct,
    ends: jax.Array,
    target: Target,
    tiles: Tiles | None = None,
) -> jax.Array:
    tiles = tiles or dataclasses.replace(choose_tiles(typical, target), splits=1)
    sizes = len(ends), cdiv(problem.m, tiles.m), cdiv(problem.widths[0], tiles.block[1])
    schedule = Schedule.of(*sizes, sm80.BAND // tiles.m, 2**31)
    bounds = jnp.pad(ends, (1, 0))
    name = "mma_grouped_weight_gradient"
    return sm80.launch(_Gradient, name, problem, (out_type,), tiles, target, bounds, schedule)[0]


@dataclasses.dataclass(frozen=True)
class _Block(sm80.Block[Groups]):
    """A thread block that multiplies one tile of one group, whose index is in `batch`."""

    end: Index = 0
    rows: Any = None  # The rows that it gathers.

    def start(self, column_tile: jax.Array) -> None:
        extra = self.extra
        index = grid_index("worker")
        group, row, end, column = extra.locate(index, *self.tiles.block)
        own = dataclasses.replace(self, batch=group, row=row, end=end)
        slot = div(self.row, self.tiles.m)

        @pl.when(slot < extra.row_tiles())
        def _() -> None:
            rows = None
            tile = self.a.row_tile
            if extra.rows is not None:
                places = row + self.a.first_row + tile.iota(0)
                rows = tile.load(extra.rows, jnp.where(places < end, places, -1), fill=-1)
            dataclasses.replace(own, rows=rows).run(0, column)

        if extra.fills:
            pl.when((slot >= extra.row_tiles()) & (slot < extra.row_tiles(with_zeros=True)))(
                lambda: own.fill(column)
            )

    def fill(self, column: Index) -> None:
        tiles = self.tiles
        column += lax.axis_index("warpgroup") * tiles.n if tiles.warpgroups > 1 else 0
        zeros = [tiles.warps.zeros(tiles.m, tiles.n)]
        self.copies.storing(lambda: self.store(zeros, 0, self.row, column))

    def fetch(self, weights: Sequence[Any], column: Index, step: jax.Array) -> None:
        slot = mod(step, self.tiles.stages)
        k = step * self.tiles.k
        if self.rows is None:
            self.a[slot].fetch(GlobalMatrix(self.problem.a, (0, self.row, k), end=self.end))
        else:
            self.a[slot].gather(self.problem.a, self.rows, k)
        for i, (w, buffers) in enumerate(zip(weights, self.b, strict=True)):
            start = column + i * self.extra.n
            self.fetch_weight(w, [each[slot] for each in buffers], self.batch, k, start)
        self.copies.commit()

    def finish(  # type: ignore[override]
        self, parts: Sequence[jax.Array], _: Any, row: Index, *place: Any
    ) -> jax.Array:
        return self.extra.finish(self.batch, parts, *place)

    def send(
        self, start: tuple[Index, ...], results: Sequence[Ref], parts: Sequence[jax.Array]
    ) -> None:
        for result, part in zip(results, parts, strict=False):
            window = GlobalMatrix(result, (0, *start[1:]), end=self.end)
            window.store(part, self.tiles.warps.sums, self.copies.target)


class _Packed(_Block, packed.Block[Groups]):
    pass


@dataclasses.dataclass(frozen=True)
class _Gradient(sm80.Block[Ref]):
    """A thread block of the weights' gradient, whose K is the rows of the group `batch`.

    `extra` lists where each group starts, and where the last one ends.
    """

    first: Index = 0
    end: Index = 0

    @property
    def steps(self) -> Index:
        return div(self.end - self.first + self.tiles.k - 1, self.tiles.k)

    def start(self, column_tile: jax.Array) -> None:
        first = self.extra[self.batch]
        end = self.extra[self.batch + 1]
        dataclasses.replace(self, first=first, end=end).run(0, column_tile * self.tiles.block[1])

    def fetch(self, weights: Sequence[Any], column: Index, step: jax.Array) -> None:
        slot = mod(step, self.tiles.stages)
        k = self.first + step * self.tiles.k
        self.a[slot].fetch(GlobalMatrix(self.problem.a, (0, k, self.row), end=self.end))
        self.b[0][0][slot].fetch(GlobalMatrix(weights[0], (0, k, column), end=self.end))
        self.copies.commit()
