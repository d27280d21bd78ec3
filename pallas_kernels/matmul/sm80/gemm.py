"""The portable GEMM: a ring of `cp.async` stages, `mma`, and the shared epilogue.

A thread block makes one tile. All its threads both copy and multiply, and meet at one barrier for
each step of K. The same loop serves any number of rows, and dense or packed weights.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Index, Ref, filled, mod
from pallas_kernels.gpu.sm80.fragments import DEPTH
from pallas_kernels.gpu.sm80.global_memory import GlobalMatrix
from pallas_kernels.gpu.sm80.shared_memory import Copies, Shared
from pallas_kernels.matmul.common import operands
from pallas_kernels.matmul.common.epilogue import finish
from pallas_kernels.matmul.common.schedule import Schedule
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.sm80.tiles import Tiles, candidates
from pallas_kernels.matmul.tiles import column_tiles
from pallas_kernels.matmul.tuned import tiles_for
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target

BAND = 2048  # Rows that are swept together, so that their operands stay in L2.

type _Arrays = list[jax.Array]


@functools.partial(jax.jit, static_argnames=("target", "tiles"))
def solve(problem: Problem, target: Target, tiles: Tiles | None = None) -> tuple[jax.Array, ...]:
    tiles = tiles or tiles_for("mma_gemm", candidates, target, problem)
    run = functools.partial(launch, Block, "mma_gemm", tiles=tiles, target=target)
    return operands.summed_over_shares(run, problem, tiles.splits)


def launch[Extra](
    block_class: type["Block[Extra]"],
    name: str,
    problem: Problem,
    out_type: tuple[jax.ShapeDtypeStruct, ...],
    tiles: Tiles,
    target: Target,
    extra: Extra | None = None,
    schedule: Schedule | None = None,
) -> tuple[jax.Array, ...]:
    """Runs the main loop. A subclass of `Block` can read weights or store its own way."""
    height, width = tiles.block
    batch = problem.batch * tiles.splits
    rows = cdiv(problem.m, height)
    columns = column_tiles(problem, width)
    order = schedule or Schedule.of(batch, rows, columns, BAND // height, batch * rows * columns)

    def body(refs: Problem, extra: Extra, *results: Ref, barrier: Ref, **buffers: Any) -> None:
        copies = Copies(target, tiles.warpgroups, barrier)
        shared = jax.tree.map(lambda ref: Shared(ref, copies), buffers)
        batch, row_tile, column_tile = order.tile(jnp.int32(0))
        block = block_class(refs, extra, results, tiles, copies, batch, row_tile * height, **shared)
        block.start(column_tile)

    a_shape = operands.panel_shape(height, not problem.transpose_a, tiles.k)
    kernel = mosaic.launch(
        body,
        target,
        name=name,
        out_type=out_type,
        grid={"worker": order.workers},
        warpgroups=tiles.warpgroups,
        scratch={
            "a": plgpu.SMEM((tiles.stages, *a_shape), problem.a.dtype),
            "b": [block_class.weight_buffers(problem, tiles)] * problem.weights_per_output,
            "barrier": Copies.scratch(target, tiles.warpgroups),
        },
    )
    return kernel(operands.aligned(problem, tiles.m, tiles.n, multiple=8), extra)


@dataclasses.dataclass(frozen=True)
class Block[Extra]:
    """One thread block's view of the kernel: global refs, its place, and shared memory."""

    problem: Problem
    extra: Extra  # What a subclass needs besides the operands. Its arrays are refs.
    results: tuple[Ref, ...]
    tiles: Tiles
    copies: Copies
    batch: Index  # Or its share, if K is split.
    row: Index
    a: Shared
    b: list[list[Shared]]  # The buffers of each weight.

    finish = staticmethod(finish)

    @staticmethod
    def weight_buffers(problem: Problem, tiles: Tiles) -> list[Any]:
        shape = operands.panel_shape(tiles.block[1], problem.transpose_b, tiles.k)
        return [plgpu.SMEM((tiles.stages, *shape), problem.a.dtype)]

    @property
    def steps(self) -> Index:
        return cdiv(self.problem.k, self.tiles.k * self.tiles.splits)

    def start(self, column_tile: jax.Array) -> None:
        operands.with_output(self.problem, self.tiles.block[1], column_tile, self.run)

    def run(self, index: int, column: Index) -> None:
        """Makes the tile of output `index` that starts at `column`."""
        tiles = self.tiles
        warps = tiles.warps
        target = self.copies.target
        across = lax.axis_index("warpgroup") * tiles.n if tiles.warpgroups > 1 else 0
        fetch = functools.partial(self.fetch, self.problem.outputs[index].weights, column)

        def multiply(sums: _Arrays, factors: _Arrays) -> _Arrays:
            left, *rights = factors
            return [warps.multiply(s, left, b, target) for s, b in zip(sums, rights, strict=True)]

        def take_step(step: jax.Array, carry: tuple[_Arrays, _Arrays]) -> tuple[_Arrays, _Arrays]:
            # This step's slot has landed, and every warp has read the previous one.
            self.copies.wait(in_flight=tiles.stages - 2)
            # Each slice is multiplied only after the next is asked for, even across the barrier.
            sums, waiting = carry
            for i, factors in enumerate(self.slices(mod(step, tiles.stages), across)):
                sums = multiply(sums, waiting)
                waiting = factors
                if i == 0:
                    fetch(step + tiles.stages - 1)
            return sums, waiting

        lax.fori_loop(0, tiles.stages - 1, lambda step, _: fetch(step), None)
        count = len(self.b)
        dtype = self.problem.a.dtype
        left = filled((tiles.m, DEPTH), 0, warps.left.layout, dtype)
        right = filled((tiles.n, DEPTH), 0, warps.right.layout, dtype)
        start = [warps.zeros(tiles.m, tiles.n)] * count, [left, *[right] * count]
        products = multiply(*lax.fori_loop(0, self.steps, take_step, start))
        self.copies.storing(lambda: self.store(products, index, self.row, column + across))
        self.copies.drain()

    def fetch(self, weights: Sequence[Any], column: Index, step: jax.Array) -> None:
        """Starts copying a step's operands. Past the end of K, they are zeros."""
        batch, first = (self.batch, 0) if self.tiles.splits == 1 else (0, self.batch * self.steps)
        slot = mod(step, self.tiles.stages)
        k = (first + step) * self.tiles.k
        start = (k, self.row) if self.problem.transpose_a else (self.row, k)
        self.a[slot].fetch(GlobalMatrix(self.problem.a, (batch, *start)))
        for w, buffers in zip(weights, self.b, strict=True):
            self.fetch_weight(w, [each[slot] for each in buffers], batch, k, column)
        self.copies.commit()

    def fetch_weight(
        self, w: Any, buffers: list[Shared], batch: Index, k: jax.Array, column: Index
    ) -> None:
        start = (column, k) if self.problem.transpose_b else (k, column)
        buffers[0].fetch(GlobalMatrix(w, (batch, *start)))

    def slices(self, slot: Index, across: Index) -> Iterator[_Arrays]:
        """Reads a slot's A and each weight into registers, 16 values of K at a time."""
        a = self.a[slot].T if self.problem.transpose_a else self.a[slot]
        tiles = self.tiles
        weights = [self.weight_slices([each[slot] for each in b], across) for b in self.b]
        for k in range(0, tiles.k, DEPTH):
            yield [a.load(tiles.warps.left, (tiles.m, DEPTH), 0, k), *map(next, weights)]

    def weight_slices(self, buffers: list[Shared], across: Index) -> Iterator[jax.Array]:
        b = buffers[0] if self.problem.transpose_b else buffers[0].T
        tiles = self.tiles
        for k in range(0, tiles.k, DEPTH):
            yield b.load(tiles.warps.right, (tiles.n, DEPTH), across, k)

    def store(self, products: _Arrays, index: int, row: Index, column: Index) -> None:
        """Applies the epilogue to one round of the warps at a time, which bounds its registers."""
        output = self.problem.outputs[index]
        partition = self.tiles.warps.sums
        kept = self.results[1:] if self.problem.keeps_products else ()
        for top in range(0, self.tiles.m, height := partition.tile[0]):
            start = self.batch, row + top, column
            parts = [product[top : top + height] for product in products]
            send = functools.partial(self.send, start)
            y = self.finish(
                parts, output, *start[1:], partition.layout, functools.partial(send, kept)
            )
            if self.problem.has_residual:
                y += GlobalMatrix(output.residual, start).load(
                    y.shape, partition, self.copies.target
                )
            send([self.results[index]], [y])

    def send(
        self, start: tuple[Index, ...], results: Sequence[Ref], parts: Sequence[jax.Array]
    ) -> None:
        for result, part in zip(results, parts, strict=False):
            GlobalMatrix(result, start).store(part, self.tiles.warps.sums, self.copies.target)
