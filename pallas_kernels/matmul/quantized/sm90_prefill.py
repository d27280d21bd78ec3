"""The weight-only kernel for many rows: persistent, with an epilogue on the transposed matmul.

Each unpacked strip meets up to 256 rows of activations, which leaves the tensor cores as busy
as in the dense kernel. A head's halves lie in different warps here, so RoPE is a separate pass.

With 128 rows or fewer, unpacking is the limit, and not L2: sharing the activations by multicast
would gain nothing.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import (
    MMA_ROWS,
    PER_ROW,
    WGMMA,
    Index,
    Ref,
    Tile,
    TileType,
    span,
    spread,
)
from pallas_kernels.matmul.common import operands
from pallas_kernels.matmul.common.epilogue import finish
from pallas_kernels.matmul.common.schedule import Schedule
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.quantized import sm90_pipeline
from pallas_kernels.matmul.quantized.sm90_pipeline import Pipeline, Strip
from pallas_kernels.matmul.quantized.tiles import (
    PREFILL_COLUMNS,
    Tiles,
    prefill_candidates,
    staging_tiles,
)
from pallas_kernels.matmul.reference import rotate_heads
from pallas_kernels.matmul.tiles import column_tiles
from pallas_kernels.matmul.tuned import tiles_for
from pallas_kernels.shapes import cdiv, pad_to_multiple, round_up
from pallas_kernels.target import Target

_CONSUMERS = PREFILL_COLUMNS // MMA_ROWS
_TRANSPOSED = plgpu.Layout.WGMMA_TRANSPOSED  # Pairs run down the columns, as a transpose needs.
_BAND_ROWS = 2048
_TRIED = 18  # The likeliest candidates, which the tuner compiles and times.


@functools.partial(jax.jit, static_argnames=("target", "tiles"))
def solve(problem: Problem, target: Target, tiles: Tiles | None = None) -> tuple[jax.Array, ...]:
    tiles = tiles or tiles_for("quant_prefill", prefill_candidates, target, problem, tried=_TRIED)
    return solve_with(MainLoop, "quant_prefill", problem, tiles, target)


def solve_with(
    loop: type["MainLoop"], name: str, problem: Problem, tiles: Tiles, target: Target, *extra: Any
) -> tuple[jax.Array, ...]:
    """Runs the kernel. A subclass of `MainLoop` may take `extra` operands."""
    launch = functools.partial(_launch, loop, name, tiles, target, extra)
    if tiles.splits > 1:
        return operands.summed_over_shares(launch, problem, tiles.splits)
    outputs = tuple(dataclasses.replace(output, rope=None) for output in problem.outputs)
    results = operands.summed_over_shares(launch, dataclasses.replace(problem, outputs=outputs), 1)
    ropes = [output.rope for output in problem.outputs]
    return tuple(
        rotate_heads(y, rope) if rope else y for y, rope in itertools.zip_longest(results, ropes)
    )


def _launch(
    loop: type["MainLoop"],
    name: str,
    tiles: Tiles,
    target: Target,
    extra: tuple[Any, ...],
    problem: Problem,
    out_type: Sequence[Any],
) -> tuple[jax.Array, ...]:
    rows = cdiv(problem.m, tiles.m)
    columns = column_tiles(problem, tiles.n)
    schedule = Schedule.of(tiles.splits, rows, columns, _BAND_ROWS // tiles.m, target.sms)
    staged = staging_tiles(problem, tiles.m)

    def body(
        refs: Problem, extra: Any, *results: Ref, staging: Tile, landed: Ref, **scratch: Any
    ) -> None:
        pipeline = loop(refs, tiles, target, *extra, **scratch)
        warpgroup = lax.axis_index("warpgroup")

        @pl.when(warpgroup == _CONSUMERS)
        def _() -> None:
            plgpu.set_max_registers(40, action="decrease")

            @pl.loop(0, schedule.turns())
            def _(turn: jax.Array) -> None:
                share, row_tile, column_tile = schedule.tile(turn)
                pipeline.fetch(turn, row_tile * tiles.m, column_tile, share)

            pipeline.drain(schedule.turns())

        @pl.when(warpgroup < _CONSUMERS)
        def _() -> None:
            plgpu.set_max_registers(232, action="increase")
            consumer = _Consumer(pipeline, warpgroup, results, staging[warpgroup], landed)
            pl.loop(0, schedule.turns())(lambda turn: consumer.do(turn, *schedule.tile(turn)))
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    # A float32 tile is two panels wide, so TMA needs whole blocks of it. See `Tile`.
    whole = (8, 32) if problem.out_dtype == jnp.float32 else (1, mosaic.TMA_ALIGNMENT)
    shapes = ((y.shape[0], *map(round_up, y.shape[1:], whole)) for y in out_type)
    kernel = mosaic.launch(
        body,
        target,
        name=name,
        out_type=tuple(jax.ShapeDtypeStruct(shape, problem.out_dtype) for shape in shapes),
        grid={"worker": schedule.workers},
        warpgroups=_CONSUMERS + 1,
        scratch={
            **sm90_pipeline.scratch(problem, tiles, _CONSUMERS),
            "staging": TileType((_CONSUMERS, staged, MMA_ROWS, MMA_ROWS), problem.out_dtype),
            "landed": plgpu.Barrier(num_arrivals=tiles.m // MMA_ROWS, num_barriers=_CONSUMERS),
        },
    )
    padded = sm90_pipeline.in_panels(operands.aligned(problem, MMA_ROWS, MMA_ROWS))
    if problem.has_residual:
        [output] = padded.outputs
        output = dataclasses.replace(output, residual=pad_to_multiple(output.residual, *whole))
        padded = dataclasses.replace(padded, outputs=(output,))
    return tuple(y[:, : problem.m] for y in kernel(padded, extra))


class MainLoop(Pipeline):
    """A consumer's loop over K. Scales that hold for all of K multiply the finished sums."""

    SUMS: ClassVar[Any] = jnp.float32

    def operand(self, strip: Strip, panel: int) -> jax.Array:
        return strip.panel(panel, bool(self.scheme.group_size), self.target)

    def products(self, turn: Index, own: Sequence[Index], row: Index) -> list[jax.Array]:
        """Returns the sums `[64, m]` of each of a consumer's `own` strips, in the tile at `row`."""
        shape = MMA_ROWS, self.tiles.m
        multiply = functools.partial(self._multiply, turn, own)
        sums, scales = pl.run_scoped(multiply, *[plgpu.ACC(shape, self.SUMS)] * len(own))
        if self.scheme.group_size:
            return sums
        pairs = zip(sums, scales, strict=True)
        return [each.astype(jnp.float32) * spread(scale, shape, 0) for each, scale in pairs]

    def _multiply(self, turn: Index, own: Sequence[Index], *accumulators: Ref) -> tuple[Any, Any]:
        """Returns the sums, and the scales that they lack."""
        panels = self.x_steps_per_step
        late = 0 if self.scheme.group_size else len(own)  # The strips that are not scaled.

        def take_step(i: jax.Array, _: Any) -> list[jax.Array]:
            step = turn * self.steps + i
            packed = self.take_strips(step, own)
            for panel in range(panels):
                x_step = step * panels + panel
                x = self.x[self.x_ring.wait(x_step), 0].mma.T
                for strip, accumulator in zip(packed, accumulators, strict=True):
                    plgpu.wgmma(accumulator, self.operand(strip, panel), x)
                    plgpu.wgmma_wait(1)  # It stays in flight while the next weights are unpacked.
                release_previous = functools.partial(self.x_ring.release, x_step - 1)
                pl.when(panel > 0 or i > 0)(release_previous)
            scales = [strip.scales(0) for strip in packed[:late]]
            self.release_strips(step)
            return scales

        unread = [mosaic.filled((MMA_ROWS,), 0, PER_ROW)] * late
        scales = lax.fori_loop(0, self.steps, take_step, unread)
        sums = [accumulator[...] for accumulator in accumulators]
        self.x_ring.release((turn + 1) * self.steps * panels - 1)
        return sums, scales


@dataclasses.dataclass(frozen=True)
class _Consumer:
    """A warpgroup that computes 64 columns of each tile, in parts of 64 rows."""

    pipeline: MainLoop
    index: jax.Array
    results: tuple[Ref, ...]
    staging: Tile  # A tile for each part of the residual, and two more for any other result.
    residual_landed: Ref

    def do(self, turn: jax.Array, share: Index, row_tile: Index, column_tile: jax.Array) -> None:
        problem = self.pipeline.problem
        tiles = self.pipeline.tiles
        row = row_tile * tiles.m
        weights = problem.weights_per_output
        if problem.has_residual:
            self.fetch_residual(row, column_tile * tiles.n)
        own = [weight * _CONSUMERS + self.index for weight in range(weights)]
        products = self.pipeline.products(turn, own, row)
        store = functools.partial(self.store, products, share, row)
        operands.with_output(problem, tiles.n, column_tile, store)

    def window(self, ref: Ref, row: Index, column: Index, share: Index = 0) -> Ref:
        return ref.at[share, span(row, MMA_ROWS), span(column + self.index * MMA_ROWS, MMA_ROWS)]

    def fetch_residual(self, row: Index, column: Index) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The last tile has left the staging.
        for part in range(self.pipeline.tiles.m // MMA_ROWS):
            plgpu.copy_gmem_to_smem(
                self.window(self.pipeline.problem.outputs[0].residual, row + part * 64, column),
                self.staging[part].tma,
                self.residual_landed.at[self.index],
            )

    def store(
        self, products: list[jax.Array], share: Index, row: Index, index: int, column: Index
    ) -> None:
        problem = self.pipeline.problem
        sent = itertools.count()
        kept = self.results[1:] if problem.keeps_products else ()

        def send(start: int, part: jax.Array, result: Ref, adds_residual: bool = False) -> None:
            if adds_residual:
                staging = self.staging[start // MMA_ROWS]
                residual = plgpu.load(staging.mma.T, layout=_TRANSPOSED)
                part += plgpu.layout_cast(residual, WGMMA).astype(jnp.float32)
            else:
                turn = next(sent)
                staging = self.staging[self.staging.mma.shape[0] - 2 + turn % 2]
                # Wait for the copy that last used this tile.
                plgpu.wait_smem_to_gmem(1 if turn else 0, wait_read_only=True)
            rounded = plgpu.layout_cast(part.astype(result.dtype), WGMMA)
            staging.mma.T[...] = plgpu.layout_cast(rounded, _TRANSPOSED)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staging.tma, self.window(result, row + start, column, share))

        def keep(start: int, parts: Any) -> None:
            for result, part in zip(kept, parts, strict=False):
                send(start, part, result)

        if problem.has_residual:
            plgpu.barrier_wait(self.residual_landed.at[self.index])
        for start in range(0, self.pipeline.tiles.m, MMA_ROWS):
            parts = [product[:, start : start + MMA_ROWS] for product in products]
            own = column + self.index * MMA_ROWS
            keep_part = functools.partial(keep, start)
            part = finish(parts, problem.outputs[index], row, own, WGMMA, keep_part, column_axis=0)
            send(start, part, self.results[index], problem.has_residual)
