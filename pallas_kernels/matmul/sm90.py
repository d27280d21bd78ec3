"""The Hopper GEMM: persistent, warp-specialized, with a fused epilogue.

One block sits on each core and walks over output tiles. Its *producer* warpgroup only
issues TMA copies into a ring of shared-memory slots, and runs ahead into the next tile. Its
two *consumer* warpgroups multiply what lands with wgmma, and write the results.
"""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.matmul import operands
from pallas_kernels.matmul.epilogue import finish
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.tiles import Tiles, choose_tiles, column_tiles, staging_panels
from pallas_kernels.mosaic import MMA_ROWS, PANEL, WGMMA, Index, Ref, Tile, TileType, div, mod
from pallas_kernels.ring import Ring
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target

_CONSUMERS = 2


@functools.partial(jax.jit, static_argnames=("target", "tiles"))
def solve(problem: Problem, target: Target, tiles: Tiles | None = None) -> tuple[jax.Array, ...]:
    tiles = tiles or choose_tiles(problem, target.cores)
    schedule = _Schedule.of(problem, tiles, target.cores)
    stages, weights, dtype = tiles.stages, problem.weights_per_output, problem.a.dtype
    a_shape = operands.panel_shape(tiles.m, not problem.transpose_a)
    b_shape = operands.panel_shape(tiles.n, problem.transpose_b)
    out_shape = (MMA_ROWS, mosaic.panel_width(problem.out_dtype))
    panels = staging_panels(problem, tiles.m, tiles.n)
    empty = plgpu.Barrier
    if tiles.cluster > 1:  # A multicast overwrites the slot in every block of the cluster.
        empty = functools.partial(plgpu.ClusterBarrier, collective_axes=("cluster",))

    def body(refs: Problem, *results: Ref, **scratch: Ref) -> None:
        block = _Block(refs, results, tiles, schedule, **scratch)
        warpgroup = lax.axis_index("warpgroup")
        pl.when(warpgroup == _CONSUMERS)(block.produce)
        pl.when(warpgroup < _CONSUMERS)(lambda: block.consume(warpgroup))

    kernel = mosaic.launch(
        body,
        target,
        name="gemm",
        out_type=operands.result_types(problem),
        grid={"worker": schedule.workers},
        cluster=tiles.cluster,
        warpgroups=_CONSUMERS + 1,
        scratch={
            "a": TileType((stages, tiles.stacked, *a_shape), dtype),
            "b": TileType((stages, weights, *b_shape), dtype),
            "staging": TileType((_CONSUMERS, panels, *out_shape), problem.out_dtype),
            # A warpgroup must see every phase of a barrier that it waits on, so consumers
            # that alternate each have their own set.
            "full": plgpu.Barrier(
                num_arrivals=tiles.stacked + weights, num_barriers=_CONSUMERS * stages
            ),
            "empty": empty(num_arrivals=tiles.stacked, num_barriers=stages),
            "residual_landed": plgpu.Barrier(num_arrivals=panels, num_barriers=_CONSUMERS),
        },
    )
    padded = operands.aligned(problem, MMA_ROWS, _part_width(problem))
    return operands.trimmed(problem, kernel(padded))


def _part_width(problem: Problem) -> int:
    """The epilogue finishes so many columns at a time, which bounds its registers."""
    return max(PANEL, problem.head_dim)


@dataclasses.dataclass(frozen=True)
class _Schedule:
    """Deals tiles out to clusters in turn, down a band of rows and then across."""

    batch: int
    rows: int
    columns: int
    band: int
    workers: int

    @classmethod
    def of(cls, problem: Problem, tiles: Tiles, cores: int) -> "_Schedule":
        rows, columns = cdiv(problem.m, tiles.cluster_rows), column_tiles(problem, tiles.n)
        workers = min(problem.batch * rows * columns, cores // tiles.cluster)
        return cls(problem.batch, rows, columns, min(tiles.band, rows), workers)

    def turns(self) -> jax.Array:
        """How many tiles this worker gets."""
        total = self.batch * self.rows * self.columns
        return div(total - lax.axis_index("worker") + self.workers - 1, self.workers)

    def tile(self, turn: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The batch, row tile and column tile of this worker's turn."""
        index = turn * self.workers + lax.axis_index("worker")
        batch, index = div(index, self.rows * self.columns), mod(index, self.rows * self.columns)
        top = div(index, self.band * self.columns) * self.band
        index, height = index - top * self.columns, jnp.minimum(self.band, self.rows - top)
        return batch, top + mod(index, height), div(index, height)


@dataclasses.dataclass(frozen=True)
class _Block:
    """One block's view of the kernel: global refs, shared memory and barriers."""

    problem: Problem
    results: tuple[Ref, ...]
    tiles: Tiles
    schedule: _Schedule
    a: Tile
    b: Tile
    staging: Tile
    full: Ref
    empty: Ref
    residual_landed: Ref

    @property
    def k_steps(self) -> int:
        return cdiv(self.problem.k, PANEL)

    def ring(self, turn: jax.Array) -> Ring:
        reader = mod(turn, _CONSUMERS) if self.tiles.alternate else 0
        return Ring(self.full, self.empty, self.tiles.stages, reader)

    def locate(self, turn: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The batch, this block's first row, and the column tile."""
        batch, row_tile, column_tile = self.schedule.tile(turn)
        rank = lax.axis_index("cluster") if self.tiles.cluster > 1 else 0
        row = row_tile * self.tiles.cluster_rows + rank * self.tiles.stacked * self.tiles.m
        return batch, row, column_tile

    def produce(self) -> None:
        problem, tiles, turns = self.problem, self.tiles, self.schedule.turns()
        plgpu.set_max_registers(40, action="decrease")  # Leave the registers to the consumers.
        multicast = "cluster" if tiles.cluster > 1 else None

        @pl.loop(0, turns)
        def _(turn: jax.Array) -> None:
            batch, row, column_tile = self.locate(turn)
            ring = self.ring(turn)

            def fetch(index: int, column: jax.Array) -> None:
                @pl.loop(0, self.k_steps)
                def _(k: jax.Array) -> None:
                    slot = ring.claim(turn * self.k_steps + k)
                    landed = ring.landed(slot)
                    for i in range(tiles.stacked):
                        start, k_last = row + i * tiles.m, not problem.transpose_a
                        a = operands.panel_of(problem.a, batch, start, tiles.m, k, k_last)
                        plgpu.copy_gmem_to_smem(a, self.a[slot, i].tma, landed)
                    for i, w in enumerate(problem.outputs[index].weights):
                        b = operands.panel_of(w, batch, column, tiles.n, k, problem.transpose_b)
                        plgpu.copy_gmem_to_smem(
                            b, self.b[slot, i].tma, landed, collective_axes=multicast
                        )

            operands.with_output(problem, tiles.n, column_tile, fetch)

        self.ring(turns).drain(turns * self.k_steps)

    def consume(self, consumer: jax.Array) -> None:
        problem, tiles = self.problem, self.tiles
        plgpu.set_max_registers(232, action="increase")
        first, stride, level = (consumer, _CONSUMERS, 0) if tiles.alternate else (0, 1, consumer)

        @pl.loop(0, div(self.schedule.turns() - first + stride - 1, stride))
        def _(i: jax.Array) -> None:
            turn = first + i * stride
            batch, row, column_tile = self.locate(turn)
            row += level * tiles.m
            if problem.has_residual:
                self.fetch_residual(consumer, batch, row, column_tile * tiles.n)
            accumulator = plgpu.ACC((tiles.m, tiles.n), jnp.float32)
            products = pl.run_scoped(
                functools.partial(self.multiply, turn, level),
                *[accumulator] * problem.weights_per_output,
            )
            store = functools.partial(self.store, products, consumer, batch, row)
            operands.with_output(problem, tiles.n, column_tile, store)

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def multiply(self, turn: jax.Array, level: Index, *accumulators: Ref) -> list[jax.Array]:
        """The main loop: one tile's products over all of K."""
        ring, first_step = self.ring(turn), turn * self.k_steps

        @pl.loop(0, self.k_steps)
        def _(k: jax.Array) -> None:
            slot = ring.wait(first_step + k)
            a = self.a[slot, level].mma
            for i, accumulator in enumerate(accumulators):
                b = self.b[slot, i].mma
                plgpu.wgmma(
                    accumulator,
                    a.T if self.problem.transpose_a else a,
                    b.T if self.problem.transpose_b else b,
                )
            # This step's wgmmas stay in flight; only the previous step's slot is free.
            plgpu.wgmma_wait(len(accumulators))
            pl.when(k > 0)(lambda: ring.release(first_step + k - 1))

        products = [accumulator[...] for accumulator in accumulators]
        ring.release(first_step + self.k_steps - 1)
        return products

    def fetch_residual(self, consumer: Index, batch: Index, row: Index, column: Index) -> None:
        """Starts copying the residual into the staging panels, to land during the main loop."""
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The last tile has left them.
        residual, width = self.problem.outputs[0].residual, self.staging.mma.shape[-1]
        corners = itertools.product(range(0, self.tiles.m, MMA_ROWS), range(0, self.tiles.n, width))
        for panel, (i, j) in enumerate(corners):
            plgpu.copy_gmem_to_smem(
                residual.at[batch, pl.ds(row + i, MMA_ROWS), pl.ds(column + j, width)],
                self.staging[consumer, panel].tma,
                self.residual_landed.at[consumer],
            )

    def store(
        self,
        products: list[jax.Array],
        consumer: Index,
        batch: Index,
        row: Index,
        index: int,
        column: Index,
    ) -> None:
        """The epilogue: finishes the tile part by part, and sends it out panel by panel."""
        output, part_width = self.problem.outputs[index], _part_width(self.problem)
        panels, _, width = self.staging.mma.shape[1:]
        if self.problem.has_residual:
            plgpu.barrier_wait(self.residual_landed.at[consumer])
        sent = itertools.count()
        for i, j in itertools.product(
            range(0, self.tiles.m, MMA_ROWS), range(0, self.tiles.n, part_width)
        ):
            parts = [product[i : i + MMA_ROWS, j : j + part_width] for product in products]
            part = finish(parts, output, row + i, column + j, WGMMA)
            for offset in range(0, part_width, width):
                value, count = part[:, offset : offset + width], next(sent)
                staging = self.staging[consumer, count % panels]
                if self.problem.has_residual:
                    value += plgpu.load(staging.mma, layout=WGMMA).astype(jnp.float32)
                else:  # Wait for the copy that last used this panel.
                    plgpu.wait_smem_to_gmem(panels - 1 if count else 0, wait_read_only=True)
                where = batch, pl.ds(row + i, MMA_ROWS), pl.ds(column + j + offset, width)
                mosaic.store_panel(value, staging, self.results[index].at[where])
