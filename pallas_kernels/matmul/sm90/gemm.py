"""The Hopper GEMM: persistent, warp-specialized, with a fused epilogue.

There is one persistent thread block per SM, which loops over output tiles. Its *producer* warpgroup
only issues TMA copies into a ring of shared-memory slots, and runs ahead into the next tile. Its
two *consumer* warpgroups multiply what lands with wgmma, and write the results.

The consumers share each tile. Taking alternate tiles would hide the epilogue, but is slower at
large shapes. A small result with a long K, such as a weight's gradient, is split along K.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import MMA_ROWS, PANEL, WGMMA, Index, Ref, Tile, TileType, span
from pallas_kernels.gpu.ring import Ring
from pallas_kernels.matmul.common import operands
from pallas_kernels.matmul.common.epilogue import finish
from pallas_kernels.matmul.common.schedule import Schedule
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.tiles import (
    BLOCK_ROWS,
    Tiles,
    column_tiles,
    residual_panels,
    staging_panels,
)
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target

CONSUMERS = BLOCK_ROWS // MMA_ROWS

type PanelPlace = tuple[Index, Index, Index]  # A result panel's batch, row and column.


def solve_with(
    block_class: Callable[..., "Block"], name: str, problem: Problem, tiles: Tiles, target: Target
) -> tuple[jax.Array, ...]:
    run = functools.partial(launch, block_class, name, tiles=tiles, target=target)
    return operands.summed_over_shares(run, problem, tiles.splits)


def launch[Extra](
    block_class: Callable[..., "Block[Extra]"],
    name: str,
    problem: Problem,
    out_type: tuple[jax.ShapeDtypeStruct, ...],
    tiles: Tiles,
    target: Target,
    extra: Extra | None = None,
    schedule: Schedule | None = None,
    **more_scratch: Ref,
) -> tuple[jax.Array, ...]:
    """Runs the main loop.

    A subclass of `Block` can fetch or store its own way, with `extra` and `more_scratch`.
    """
    schedule = schedule or _schedule(problem, tiles, target.sms)
    stages = tiles.stages
    weights = problem.weights_per_output
    dtype = problem.a.dtype
    a_shape = operands.panel_shape(MMA_ROWS, not problem.transpose_a, tiles.k)
    b_shape = operands.panel_shape(tiles.n, problem.transpose_b, tiles.k)
    out_shape = (MMA_ROWS, mosaic.panel_width(problem.out_dtype))
    panels = staging_panels(problem, tiles.n)
    copies = tiles.pieces * (CONSUMERS + weights)

    def body(
        refs: Problem, extra: Extra, *results: Ref, ring: tuple[Ref, Ref], **scratch: Ref
    ) -> None:
        block = block_class(refs, extra, results, tiles, schedule, Ring(*ring), **scratch)
        warpgroup = lax.axis_index("warpgroup")
        pl.when(warpgroup == CONSUMERS)(block.produce)
        pl.when(warpgroup < CONSUMERS)(lambda: block.consume(warpgroup))

    kernel = mosaic.launch(
        body,
        target,
        name=name,
        out_type=out_type,
        grid={"worker": schedule.workers},
        cluster=tiles.cluster,
        warpgroups=CONSUMERS + 1,
        scratch={
            "a": TileType((stages, CONSUMERS, *a_shape), dtype),
            "b": TileType((stages, weights, *b_shape), dtype),
            "staging": TileType((CONSUMERS, panels, *out_shape), problem.out_dtype),
            "ring": Ring.barriers(stages, copies, CONSUMERS, tiles.cluster),
            "residual_landed": plgpu.Barrier(
                num_arrivals=max(residual_panels(problem, tiles.n), 1), num_barriers=CONSUMERS
            ),
            **more_scratch,
        },
    )
    return kernel(operands.aligned(problem, MMA_ROWS, _part_width(problem)), extra)


def _part_width(problem: Problem) -> int:
    """Returns how many columns the epilogue finishes at a time, which bounds its registers."""
    return max(PANEL, problem.head_dim)


def _schedule(problem: Problem, tiles: Tiles, sms: int) -> Schedule:
    rows = cdiv(problem.m - tiles.tail * BLOCK_ROWS, BLOCK_ROWS * tiles.cluster)
    columns = column_tiles(problem, tiles.n)
    band = tiles.band // tiles.cluster
    workers = sms // tiles.cluster
    return Schedule.of(problem.batch * tiles.splits, rows, columns, band, workers)


@dataclasses.dataclass(frozen=True)
class Block[Extra]:
    """One thread block's view of the kernel: global refs, shared memory and barriers."""

    problem: Problem
    extra: Extra  # What a subclass needs besides the operands. Its arrays are refs.
    results: tuple[Ref, ...]
    tiles: Tiles
    schedule: Schedule
    ring: Ring
    a: Tile
    b: Tile
    staging: Tile
    residual_landed: Ref

    finish = staticmethod(finish)

    @property
    def k_steps(self) -> int:
        return cdiv(self.problem.k, self.tiles.k * self.tiles.splits)

    def locate(self, turn: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the batch, this thread block's first row, and the column tile."""
        batch, row_tile, column_tile = self.schedule.tile(turn)
        rank = lax.axis_index("cluster") if self.tiles.cluster > 1 else 0
        return batch, (row_tile * self.tiles.cluster + rank) * BLOCK_ROWS, column_tile

    def produce(self) -> None:
        turns = self.schedule.turns()
        plgpu.set_max_registers(40, action="decrease")  # Leave the registers to the consumers.

        @pl.loop(0, turns)
        def _(turn: jax.Array) -> None:
            index, row, column_tile = self.locate(turn)
            batch, first_k = (index, 0) if self.tiles.splits == 1 else (0, index * self.k_steps)
            fetch = functools.partial(self.fetch, turn * self.k_steps, batch, first_k, row)
            operands.with_output(self.problem, self.tiles.n, column_tile, fetch)

        self.ring.drain(turns * self.k_steps)

    def fetch(
        self, first_step: Index, batch: Index, first_k: Index, row: Index, index: int, column: Index
    ) -> None:
        """Copies the operands of output `index`'s tile at (row, column), one step to a slot."""
        problem = self.problem
        panel_of = functools.partial(operands.panel_of, k=self.tiles.k)

        @pl.loop(0, self.k_steps)
        def _(step: jax.Array) -> None:
            slot = self.ring.claim(first_step + step)
            k = first_k + step
            for i in range(CONSUMERS):
                start = row + i * MMA_ROWS
                k_last = not problem.transpose_a
                a = panel_of(problem.a, batch, start, MMA_ROWS, k, k_last)
                plgpu.copy_gmem_to_smem(a, self.a[slot, i].tma, self.ring.full.at[slot])
            for i, w in enumerate(problem.outputs[index].weights):
                b = panel_of(w, batch, column, self.tiles.n, k, problem.transpose_b)
                self.fetch_shared(b, self.b[slot, i].tma, slot)

    def fetch_shared(self, source: Ref, destination: Ref, slot: Index) -> None:
        """Starts copying a tile of B. Each thread block of a cluster reads a share for all."""
        multicast = "cluster" if self.tiles.cluster > 1 else None
        landed = self.ring.full.at[slot]
        plgpu.copy_gmem_to_smem(source, destination, landed, collective_axes=multicast)

    def consume(self, consumer: jax.Array) -> None:
        problem = self.problem
        tiles = self.tiles
        plgpu.set_max_registers(232, action="increase")

        @pl.loop(0, self.schedule.turns())
        def _(turn: jax.Array) -> None:
            batch, row, column_tile = self.locate(turn)
            row += consumer * MMA_ROWS
            if problem.has_residual:
                self.fetch_residual(consumer, batch, row, column_tile * tiles.n)
            products = self.products(turn * self.k_steps, consumer, row, column_tile * tiles.n)
            store = functools.partial(self.store, products, consumer, batch, row)
            operands.with_output(problem, tiles.n, column_tile, store)

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def products(self, step: Index, consumer: Index, row: Index, column: Index) -> list[jax.Array]:
        """Returns one consumer's part of the tile at (row, column), from ring step `step` on."""
        accumulator = plgpu.ACC((MMA_ROWS, self.tiles.n), jnp.float32)
        multiply = functools.partial(self.multiply, step, self.k_steps, consumer)
        return pl.run_scoped(multiply, *[accumulator] * self.problem.weights_per_output)

    def multiply(
        self, first_step: Index, steps: Index, consumer: Index, *accumulators: Ref
    ) -> list[jax.Array]:
        """Runs the main loop for this many steps of K, and returns the tile's sums."""
        pl.loop(0, steps)(functools.partial(self.step, first_step, consumer, accumulators))
        products = [accumulator[...] for accumulator in accumulators]
        self.ring.release(first_step + steps - 1)
        return products

    def step(
        self, first_step: Index, consumer: Index, accumulators: Sequence[Ref], k: Index
    ) -> None:
        slot = self.ring.wait(first_step + k)
        a = self.a[slot, consumer].mma
        for i, accumulator in enumerate(accumulators):
            b = self.b[slot, i].mma
            plgpu.wgmma(
                accumulator,
                a.T if self.problem.transpose_a else a,
                b.T if self.problem.transpose_b else b,
            )
        # This step's wgmmas stay in flight; only the previous step's slot is free.
        plgpu.wgmma_wait(len(accumulators))
        pl.when(k > 0)(lambda: self.ring.release(first_step + k - 1))

    def fetch_residual(self, consumer: Index, batch: Index, row: Index, column: Index) -> None:
        """Starts copying the residual into the staging panels, to land during the main loop."""
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The last tile has left them.
        width = self.staging.mma.shape[-1]
        for panel in range(residual_panels(self.problem, self.tiles.n)):
            where = batch, row, column + panel * width
            staging = self.staging[consumer, panel]
            landed = self.residual_landed.at[consumer]
            self.load_panel(self.problem.outputs[0].residual, where, staging, landed)

    def load_panel(self, source: Ref, where: PanelPlace, staging: Tile, landed: Ref) -> None:
        plgpu.copy_gmem_to_smem(_panel(source, where, staging), staging.tma, landed)

    def store_panel(self, value: jax.Array, staging: Tile, result: Ref, where: PanelPlace) -> None:
        mosaic.store_panel(value, staging, _panel(result, where, staging))

    def store(
        self,
        products: list[jax.Array],
        consumer: Index,
        batch: Index,
        row: Index,
        index: int,
        column: Index,
    ) -> None:
        """Applies the epilogue part by part, and sends the tile out panel by panel."""
        problem = self.problem
        part_width = _part_width(problem)
        send = self.sender(consumer, batch, row)
        kept = self.results[1:] if problem.keeps_products else ()

        def keep(start: int, parts: Sequence[jax.Array]) -> None:
            for result, part in zip(kept, parts, strict=False):
                send(part, result, column + start)

        if problem.has_residual:
            plgpu.barrier_wait(self.residual_landed.at[consumer])
        for start in range(0, self.tiles.n, part_width):
            parts = [product[:, start : start + part_width] for product in products]
            output = problem.outputs[index]
            keep_part = functools.partial(keep, start)
            if problem.has_residual and output.residual_first:
                parts[0] += plgpu.load(self.staging[consumer, start // PANEL].mma, layout=WGMMA)
            part = self.finish(parts, output, row, column + start, WGMMA, keep_part)
            send(part, self.results[index], column + start, start if problem.has_residual else None)

    def sender(self, consumer: Index, batch: Index, row: Index) -> Callable[..., None]:
        """Returns a function that writes the parts of one tile, through the staging panels."""
        panels, _, width = self.staging.mma.shape[1:]
        sent = itertools.count()

        def send(
            part: jax.Array, result: Ref, column: Index, residual_at: int | None = None
        ) -> None:
            for offset in range(0, part.shape[1], width):
                value = part[:, offset : offset + width]
                if residual_at is None:
                    turn = next(sent)
                    staging = self.staging[consumer, panels - 2 + turn % 2]
                    # Wait for the copy that last used this panel.
                    plgpu.wait_smem_to_gmem(1 if turn else 0, wait_read_only=True)
                else:
                    staging = self.staging[consumer, (residual_at + offset) // width]
                    if not self.problem.outputs[0].residual_first:
                        value += plgpu.load(staging.mma, layout=WGMMA).astype(jnp.float32)
                self.store_panel(value, staging, result, (batch, row, column + offset))

        return send


def _panel(ref: Ref, where: PanelPlace, staging: Tile) -> Ref:
    batch, row, column = where
    return ref.at[batch, span(row, MMA_ROWS), span(column, staging.mma.shape[-1])]
