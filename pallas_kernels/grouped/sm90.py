"""The Hopper GEMM over groups of rows: the same main loop, on tiles that a table lists.

A tile starts wherever its group does, which TMA can load. It may reach into the next group, whose
rows are multiplied in vain and not stored. The two thread blocks of a cluster take neighbours in
the list, and share the weights if these are the same, so a group needs no even number of tiles.

Pairing only within a group would waste twice the rows, and gain nothing over single thread blocks.
Tiles of 256 rows by 128 columns would gain 4% where they fit N better, and lose as much elsewhere.
Prefetching the weights into L2 would be slower.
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

from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.gather import gather, row_tile, wait_for_gathers
from pallas_kernels.gpu.mosaic import MMA_ROWS, WGMMA, Index, Ref, Tile, div, grid_index, mod
from pallas_kernels.gpu.sm80.fragments import TALL
from pallas_kernels.gpu.sm80.global_memory import GlobalMatrix
from pallas_kernels.grouped.problem import Grouped, Groups
from pallas_kernels.matmul.common import operands
from pallas_kernels.matmul.common.schedule import Schedule
from pallas_kernels.matmul.sm90 import gemm as sm90
from pallas_kernels.matmul.tiles import BLOCK_ROWS, Tiles, choose_tiles
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target

_PAIRED_FROM = 256  # Rows in a mean group. With fewer, too many partners wait for each other.


def tiles_for(grouped: Grouped, target: Target) -> Tiles:
    groups = len(grouped.ends)
    m = grouped.m
    expected = max(min(groups, m), cdiv(m, BLOCK_ROWS) + groups // 2)
    tiles = choose_tiles(grouped.like_plain(1, expected * BLOCK_ROWS), target.sms, may_split=False)
    return dataclasses.replace(tiles, cluster=2 if m >= _PAIRED_FROM * groups else 1, band=16)


@functools.partial(jax.jit, static_argnames=("target", "tiles"))
def solve(grouped: Grouped, target: Target, tiles: Tiles | None = None) -> list[jax.Array]:
    tiles = tiles or tiles_for(grouped, target)
    groups = grouped.groups(BLOCK_ROWS, tiles.band)
    most = len(groups.table), cdiv(grouped.n, tiles.n)
    schedule = Schedule.of(1, *most, 1, target.sms // tiles.cluster)
    block = functools.partial(_Block, target=target)
    types = grouped.out_types()
    results = sm90.launch(
        block, "grouped_gemm", grouped.problem, types, tiles, target, groups, schedule
    )
    return [y[0, :, : grouped.n] for y in results]


@dataclasses.dataclass(frozen=True)
class _Block(sm90.Block[Groups]):
    target: Target
    group: Index = 0  # The group of the tile that is being stored.
    end: Index = 0

    @property
    def blocks(self) -> int:
        return self.schedule.workers * self.tiles.cluster

    def total(self, with_zeros: bool = False) -> jax.Array:
        return self.extra.row_tiles(with_zeros) * self.schedule.columns

    def halved(self) -> jax.Array:
        """Returns how many tiles are cut in two, because most SMs would sit out the last wave."""
        rest = mod(self.total(), self.blocks)
        return jnp.where(2 * rest <= self.blocks, rest, 0)

    def turns(self) -> jax.Array:
        count = div(self.total() + self.halved() + self.tiles.cluster - 1, self.tiles.cluster)
        whole = div(count, self.schedule.workers)
        return whole + (self.ticket(whole) < count).astype(jnp.int32)

    def ticket(self, turn: Index) -> jax.Array:
        """Returns which tile, or pair of tiles, this cluster takes in a turn.

        Odd turns are dealt backwards. Otherwise groups of equal size could give the same SMs all
        the tiles that are half empty.
        """
        workers = self.schedule.workers
        worker = grid_index("worker")
        return turn * workers + jnp.where(turn & 1 == 1, workers - 1 - worker, worker)

    def index(self, turn: Index, partner: int = 0) -> jax.Array:
        """Returns the index of this thread block's tile, or of its partner's."""
        rank = lax.axis_index("cluster") ^ partner if self.tiles.cluster > 1 else 0
        return self.ticket(turn) * self.tiles.cluster + rank

    def place(self, index: jax.Array) -> tuple[jax.Array, ...]:
        """Locates a tile, as `Groups.locate` does. An empty tile partners an odd last one."""
        total = self.total()
        halves = index - (total - self.halved())  # How many halves come before this tile.
        is_half = (halves >= 0) & (self.halved() > 0)
        index = jnp.where(is_half, index - div(halves + 1, 2), index)
        inside = jnp.minimum(index, total - 1)
        group, row, end, column = self.extra.locate(inside, BLOCK_ROWS, self.tiles.n)
        row += jnp.where(is_half, (halves & 1) * MMA_ROWS, 0)
        end = jnp.where(is_half, jnp.minimum(end, row + MMA_ROWS), end)
        return group, row, jnp.where(index < total, end, 0), column

    def produce(self) -> None:
        turns = self.turns()
        gathers = self.extra.rows is not None
        plgpu.set_max_registers(56 if gathers else 40, action="decrease")
        pl.loop(0, turns)(self.fetch_tile)
        if gathers:
            wait_for_gathers(self.target)
            pl.loop(turns * self.k_steps - self.lag, turns * self.k_steps)(self.announce)
        self.ring.drain(turns * self.k_steps)

    @property
    def lag(self) -> int:
        """How many steps later the producer waits for a gather, which no barrier sees land."""
        return self.tiles.stages - 2

    def announce(self, step: jax.Array) -> None:
        def arrive() -> None:
            for _ in range(sm90.CONSUMERS):
                plgpu.barrier_arrive(self.ring.full.at[mod(step, self.tiles.stages)])

        pl.when(step >= 0)(arrive)

    def fetch_tile(self, turn: jax.Array) -> None:
        first_step = turn * self.k_steps
        group, row, end, column = self.place(self.index(turn))
        other_group, _, _, other_column = self.place(self.index(turn, partner=1))
        shares = (group == other_group) & (column == other_column)
        problem = self.problem
        tiles = self.tiles
        full = self.ring.full
        starts = [row + i * MMA_ROWS for i in range(sm90.CONSUMERS)]
        tile = row_tile(self.target)
        if gathers := self.extra.rows is not None:  # Past the group's end, no row is read.
            places = (start + tile.iota(0) for start in starts)
            rows = [tile.load(self.extra.rows, jnp.where(p < end, p, -1), fill=-1) for p in places]

        @pl.loop(0, self.k_steps)
        def step(k: jax.Array) -> None:
            slot = self.ring.claim(first_step + k)
            landed = full.at[slot]
            for i, w in enumerate(problem.outputs[0].weights):
                start = column + i * self.extra.n
                b = operands.panel_of(w, group, start, tiles.n, k, problem.transpose_b)
                together = functools.partial(self.fetch_shared, b, self.b[slot, i].tma, slot)
                alone = functools.partial(plgpu.copy_gmem_to_smem, b, self.b[slot, i].tma, landed)
                lax.cond(shares, together, alone) if tiles.cluster > 1 else alone()
            for i, start in enumerate(starts):
                panel = self.a[slot, i]
                if gathers:
                    where = problem.a, rows[i], k * tiles.k
                    pl.when(start < end)(functools.partial(gather, *where, panel, self.target))
                else:
                    a = operands.panel_of(problem.a, 0, start, MMA_ROWS, k, k_last=True)
                    copy = functools.partial(plgpu.copy_gmem_to_smem, a, panel.tma, landed)
                    lax.cond(start < end, copy, functools.partial(plgpu.barrier_arrive, landed))
            if gathers:
                wait_for_gathers(self.target, but=self.lag)
                self.announce(first_step + k - self.lag)

    def consume(self, consumer: jax.Array) -> None:
        turns = self.turns()
        plgpu.set_max_registers(232 if self.extra.rows is None else 224, action="increase")

        @pl.loop(0, turns)
        def _(turn: jax.Array) -> None:
            group, row, end, column = self.place(self.index(turn))
            row += consumer * MMA_ROWS
            first_step = turn * self.k_steps

            def work() -> None:
                products = self.products(first_step, consumer, row, column)
                own = dataclasses.replace(self, group=group, end=end)
                own.store(products, consumer, 0, row, 0, column)

            def pass_on(k: jax.Array) -> None:
                self.ring.wait(first_step + k)
                self.ring.release(first_step + k)

            # A consumer with no rows leaves the tensor cores to the other.
            lax.cond(row < end, work, lambda: pl.loop(0, self.k_steps)(pass_on))

        if self.extra.fills:
            fill = functools.partial(self.fill, consumer)
            pl.loop(self.total() + self.index(0), self.total(True), step=self.blocks)(fill)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def fill(self, consumer: jax.Array, index: jax.Array) -> None:
        _, row, end, column = self.extra.locate(index, BLOCK_ROWS, self.tiles.n)
        [result] = self.results
        zeros = mosaic.filled((MMA_ROWS, self.tiles.n), 0, WGMMA, result.dtype)
        self.store_rows(zeros, result, (0, row + consumer * MMA_ROWS, column), end)

    def finish(  # type: ignore[override]
        self, parts: Sequence[jax.Array], _: Any, row: Index, *place: Any
    ) -> jax.Array:
        return self.extra.finish(self.group, parts, *place)

    def store_panel(
        self, value: jax.Array, staging: Tile, result: Ref, where: sm90.PanelPlace
    ) -> None:
        """Stores a panel. TMA cannot stop at a group's end, so its last rows go from registers."""
        value = value.astype(result.dtype)
        whole = functools.partial(super().store_panel, value, staging, result, where)
        part = functools.partial(self.store_rows, value, result, where, self.end)
        lax.cond(where[1] + MMA_ROWS <= self.end, whole, part)

    def store_rows(self, value: jax.Array, result: Ref, where: sm90.PanelPlace, end: Index) -> None:
        if not self.target.interpret:
            return GlobalMatrix(result, where, end=end).store(value, TALL.sums, self.target)
        # In the simulator a `GlobalMatrix` rewrites the whole array, which races with other panels.
        _, top, left = where
        rows = jnp.clip(end - top, 0, MMA_ROWS)
        columns = result.shape[-1]

        def store(width: int) -> None:
            @pl.loop(0, rows)
            def _(row: jax.Array) -> None:
                result[0, top + row, pl.ds(left, width)] = value[row, :width]

        whole = value.shape[1]
        if whole <= columns:
            pl.when(left + whole <= columns)(functools.partial(store, whole))
        if rest := columns % whole:
            pl.when(left + rest == columns)(functools.partial(store, rest))
