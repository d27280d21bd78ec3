"""The Hopper GEMM for the gradient of grouped weights, in which each group of rows is a K.

TMA needs these rows to start at a multiple of 8, and cannot stop at a group's end. So K starts at
the group's first such row, and wraps round. Its last steps are gathered, with zeros for the rest.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.gather import gather, row_tile, wait_for_gathers
from pallas_kernels.gpu.mosaic import MMA_ROWS, TMA_ALIGNMENT, Index, Ref, div, span
from pallas_kernels.grouped.problem import starts_of
from pallas_kernels.matmul.common.schedule import Schedule
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.sm90 import gemm as sm90
from pallas_kernels.matmul.tiles import BLOCK_ROWS, Tiles, choose_tiles
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target


def solve(
    problem: Problem,
    typical: Problem,
    out_type: jax.ShapeDtypeStruct,
    ends: jax.Array,
    target: Target,
    tiles: Tiles | None = None,
) -> jax.Array:
    tiles = tiles or choose_tiles(typical, target.sms, may_split=False)
    rows = cdiv(problem.m, BLOCK_ROWS * tiles.cluster)
    columns = cdiv(problem.widths[0], tiles.n)
    band = tiles.band // tiles.cluster
    workers = target.sms // tiles.cluster
    schedule = Schedule.of(len(ends), rows, columns, band, workers)
    block = functools.partial(_Block, target=target)
    name = "grouped_weight_gradient"
    return sm90.launch(block, name, problem, (out_type,), tiles, target, _by_size(ends), schedule)[
        0
    ]


def _by_size(ends: jax.Array) -> jax.Array:
    """Returns each group's index, start and end, largest first, which evens out the SMs' shares."""
    starts = starts_of(ends)
    index = jnp.arange(len(ends), dtype=jnp.int32)
    sizes = ends - starts
    ahead = (sizes > sizes[:, None]) | ((sizes == sizes[:, None]) & (index < index[:, None]))
    order = jnp.where(ahead.sum(axis=1) == index[:, None], index, 0).sum(axis=1, dtype=jnp.int32)
    return jnp.stack([order, starts[order], ends[order]], axis=1)


@dataclasses.dataclass(frozen=True)
class _Block(sm90.Block[Ref]):
    """A thread block whose `extra` is the table of `_by_size`."""

    target: Target

    def steps_of(self, place: Index) -> jax.Array:
        """Returns how many steps of K a group takes. An empty group takes one, of zeros."""
        size = self.extra[place, 2] - self.extra[place, 1]
        return jnp.maximum(div(size + self.tiles.k - 1, self.tiles.k), 1)

    def produce(self) -> None:
        plgpu.set_max_registers(56, action="decrease")
        self.ring.drain(lax.fori_loop(0, self.schedule.turns(), self.fetch_tile, jnp.int32(0)))

    def fetch_tile(self, turn: jax.Array, first_step: jax.Array) -> jax.Array:
        place, row, column_tile = self.locate(turn)
        tiles = self.tiles
        full = self.ring.full
        a = self.problem.a
        [b] = self.problem.outputs[0].weights
        column = column_tile * tiles.n
        start = self.extra[place, 1]
        end = self.extra[place, 2]
        steps = self.steps_of(place)
        first = jnp.minimum(div(start + TMA_ALIGNMENT - 1, TMA_ALIGNMENT) * TMA_ALIGNMENT, end)
        whole = div(end - first, tiles.k)

        @pl.loop(0, whole)
        def _(step: jax.Array) -> None:
            slot = self.ring.claim(first_step + step)
            rows = span(pl.multiple_of(first + step * tiles.k, TMA_ALIGNMENT), tiles.k)
            for i in range(sm90.CONSUMERS):
                source = a.at[0, rows, span(row + i * MMA_ROWS, MMA_ROWS)]
                plgpu.copy_gmem_to_smem(source, self.a[slot, i].tma, full.at[slot])
            self.fetch_shared(b.at[0, rows, span(column, tiles.n)], self.b[slot, 0].tma, slot)

        @pl.loop(whole, steps)
        def _(step: jax.Array) -> None:
            slot = self.ring.claim(first_step + step)
            rows = first + step * tiles.k + row_tile(self.target).iota(0)
            wrapped = rows - (end - start)
            rows = jnp.where(rows < end, rows, jnp.where(wrapped < first, wrapped, -1))
            for i in range(sm90.CONSUMERS):
                gather(a, rows, row + i * MMA_ROWS, self.a[slot, i], self.target)
            gather(b, rows, column, self.b[slot, 0], self.target)
            wait_for_gathers(self.target)
            for _ in range(sm90.CONSUMERS + 1):  # These stand for the three copies by TMA.
                plgpu.barrier_arrive(full.at[slot])

        return first_step + steps

    def consume(self, consumer: jax.Array) -> None:
        plgpu.set_max_registers(224, action="increase")

        def take_turn(turn: jax.Array, first_step: jax.Array) -> jax.Array:
            place, row, column_tile = self.locate(turn)
            group = self.extra[place, 0]
            steps = self.steps_of(place)
            multiply = functools.partial(self.multiply, first_step, steps, consumer)
            products = pl.run_scoped(multiply, plgpu.ACC((MMA_ROWS, self.tiles.n), jnp.float32))
            row += consumer * MMA_ROWS
            self.store(products, consumer, group, row, 0, column_tile * self.tiles.n)
            return first_step + steps

        lax.fori_loop(0, self.schedule.turns(), take_turn, jnp.int32(0))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
