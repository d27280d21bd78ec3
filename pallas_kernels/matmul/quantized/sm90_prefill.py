"""The weight-only kernel for many rows: persistent, with an epilogue on the transposed matmul.

Each unpacked strip meets up to 256 rows of activations, which leaves the tensor cores as busy
as in the dense kernel. A head's halves lie in different warps here, so RoPE is a separate pass.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import MMA_ROWS, WGMMA, Index, Ref, Tile, TileType, span
from pallas_kernels.matmul.common import operands
from pallas_kernels.matmul.common.epilogue import finish
from pallas_kernels.matmul.common.schedule import Schedule
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.quantized import sm90_pipeline
from pallas_kernels.matmul.quantized.sm90_pipeline import Pipeline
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


@functools.partial(jax.jit, static_argnames=("target", "tiles"))
def solve(problem: Problem, target: Target, tiles: Tiles | None = None) -> tuple[jax.Array, ...]:
    tiles = tiles or tiles_for("quant_prefill", prefill_candidates, target, problem)
    launch = functools.partial(_launch, target=target, tiles=tiles)
    if tiles.splits > 1:
        return operands.summed_over_shares(launch, problem, tiles.splits)
    outputs = tuple(dataclasses.replace(output, rope=None) for output in problem.outputs)
    results = operands.summed_over_shares(launch, dataclasses.replace(problem, outputs=outputs), 1)
    ropes = [output.rope for output in problem.outputs]
    return tuple(
        rotate_heads(y, rope) if rope else y for y, rope in itertools.zip_longest(results, ropes)
    )


def _launch(
    problem: Problem, out_type: Sequence[Any], target: Target, tiles: Tiles
) -> tuple[jax.Array, ...]:
    rows = cdiv(problem.m, tiles.m)
    columns = column_tiles(problem, tiles.n)
    schedule = Schedule.of(tiles.splits, rows, columns, _BAND_ROWS // tiles.m, target.sms)
    staged = staging_tiles(problem, tiles.m)

    def body(refs: Problem, *results: Ref, staging: Tile, landed: Ref, **scratch: Any) -> None:
        pipeline = Pipeline(refs, tiles, target, **scratch)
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
        name="quant_prefill",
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
    return tuple(y[:, : problem.m] for y in kernel(padded))


@dataclasses.dataclass(frozen=True)
class _Consumer:
    """A warpgroup that computes 64 columns of each tile, in parts of 64 rows."""

    pipeline: Pipeline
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
        products = pl.run_scoped(
            functools.partial(self.pipeline.multiply, turn, 0, own),
            *[plgpu.ACC((MMA_ROWS, tiles.m), jnp.float32)] * weights,
        )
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
