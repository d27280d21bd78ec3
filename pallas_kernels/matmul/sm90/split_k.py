"""The Hopper GEMM for few rows, as in decoding, where only the weights' bandwidth matters.

wgmma wants 64 rows on its left but only 8 columns on its right, so this kernel computes
the transposed matmul with the weights on the left. To put every SM to work, the thread blocks
of a cluster each take a share of K and send their sums to the first, which finishes them.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Index, Ref, Tile, TileType, grid_index, mod, span
from pallas_kernels.matmul.common import operands
from pallas_kernels.matmul.common.epilogue import finish
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.tiles import SplitKTiles, column_tiles, split_k_candidates
from pallas_kernels.matmul.tuned import tiles_for
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target

# Blocks of 8 by 16 values, one a thread: a layout for tiles of fewer than 64 rows.
_THIN = plgpu.Layout.TILED(
    plgpu.Tiling(((8, 16), (2, 16), (1,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)


@functools.partial(jax.jit, static_argnames=("target", "tiles"))
def solve(
    problem: Problem, target: Target, tiles: SplitKTiles | None = None
) -> tuple[jax.Array, ...]:
    tiles = tiles or tiles_for("gemm_split_k", split_k_candidates, target, problem)
    weights = problem.weights_per_output
    dtype = problem.a.dtype
    panel = mosaic.panel_width(dtype)
    w_shape = operands.panel_shape(tiles.n, problem.transpose_b, panel)

    def main_loop(
        refs: Problem,
        column_tile: jax.Array,
        split: jax.Array,
        deliver: Callable[..., None],
        **ring: Ref,
    ) -> None:
        sums = pl.run_scoped(
            functools.partial(_multiply, refs, tiles, column_tile, split, **ring),
            *[plgpu.ACC((tiles.n, tiles.m), jnp.float32)] * weights,
        )
        deliver(jnp.concatenate(sums))

    ring = {
        "x": TileType((tiles.stages, tiles.panels, tiles.m, panel), dtype),
        "w": TileType((tiles.stages, tiles.panels, weights, *w_shape), dtype),
        "full": plgpu.Barrier(num_arrivals=tiles.panels * (1 + weights), num_barriers=tiles.stages),
    }
    padded = operands.aligned(problem, tiles.m, tiles.n)
    sizes = tiles.m, tiles.n, tiles.splits, 1
    return operands.trimmed(problem, launch(main_loop, "gemm_split_k", padded, sizes, target, ring))


def launch(
    main_loop: Callable[..., None],
    name: str,
    problem: Problem,
    sizes: tuple[int, int, int, int],
    target: Target,
    scratch: Mapping[str, Any],
    writers: int = 1,
    warpgroups: int = 1,
) -> tuple[jax.Array, ...]:
    """Runs `main_loop(refs, column_tile, split, deliver, **scratch)`, then the epilogue.

    `sizes` are a tile's m and n, the thread blocks that share K, and the shares within each thread
    block. The loop ends with `deliver(sums, writer)` from each of the first `writers` warpgroups,
    which together hold `[shares * weights * n, m]` sums.
    """
    m, n, splits, shares = sizes
    weights = problem.weights_per_output
    clusters = column_tiles(problem, n)
    mailbox = mosaic.Mailbox((shares * weights * n, m), splits, clusters, target, writers)
    width = mosaic.panel_width(problem.out_dtype)
    panels = n // width

    def body(
        refs: Problem,
        results: tuple[Ref, ...],
        spare: tuple[Ref, ...],
        *,
        staging: Tile,
        residual_landed: Ref,
        mail: tuple[Ref, Ref],
        **scratch: Ref,
    ) -> None:
        column_tile = grid_index("column")
        split = lax.axis_index("cluster") if splits > 1 else jnp.int32(0)

        def window(ref: Ref, column: Index, panel: int) -> Ref:
            return ref.at[0, span(0, m), span(column + panel * width, width)]

        def fetch_residual() -> None:
            for panel in range(panels):
                residual = window(refs.outputs[0].residual, column_tile * n, panel)
                plgpu.copy_gmem_to_smem(residual, staging[panel].tma, residual_landed)

        def store(sums: Ref, index: int, column: Index) -> None:
            def total(weight: int) -> jax.Array:
                # Reading the sums transposed turns them back into rows of the result.
                rows = [pl.ds((share * weights + weight) * n, n) for share in range(shares)]
                parts = (sums.at[sender, each].T for sender in range(splits) for each in rows)
                return functools.reduce(jnp.add, map(_load_thin, parts))

            products = [total(weight) for weight in range(weights)]
            y = finish(products, refs.outputs[index], 0, column, _THIN)
            if refs.has_residual:
                plgpu.barrier_wait(residual_landed)
            for panel in range(panels):
                value = y[:, panel * width : (panel + 1) * width]
                if refs.has_residual:
                    value += _load_thin(staging[panel].mma).astype(jnp.float32)
                mosaic.store_panel(value, staging[panel], window(results[index], column, panel))
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        def receive(sums: Ref) -> None:
            operands.with_output(refs, n, column_tile, functools.partial(store, sums))

        def deliver(sums: jax.Array, writer: Index = 0) -> None:
            mailbox.deliver(sums, receive, column_tile, mail, spare, writer)

        if refs.has_residual:
            warpgroup = lax.axis_index("warpgroup") if warpgroups > 1 else 0
            pl.when(split + warpgroup == 0)(fetch_residual)
        main_loop(refs, column_tile, split, deliver, **scratch)

    kernel = mosaic.launch(
        body,
        target,
        name=name,
        out_type=(operands.result_types(problem), mailbox.spare_outputs),
        grid={"column": clusters},
        cluster=splits,
        warpgroups=warpgroups,
        scratch={
            **scratch,
            "staging": TileType((panels, m, width), problem.out_dtype),
            "residual_landed": plgpu.Barrier(num_arrivals=panels),
            "mail": mailbox.scratch,
        },
    )
    return kernel(problem)[0]


def _load_thin(ref: Ref) -> jax.Array:
    return plgpu.load(ref, layout=_THIN, optimized=False)


def _multiply(
    problem: Problem,
    tiles: SplitKTiles,
    column_tile: jax.Array,
    split: jax.Array,
    *accumulators: Ref,
    x: Tile,
    w: Tile,
    full: Ref,
) -> list[jax.Array]:
    """Returns this thread block's share of `weights.T @ a.T`. Past K, TMA supplies zeros."""
    width = mosaic.panel_width(problem.a.dtype)
    steps = cdiv(cdiv(problem.k, width * tiles.panels), tiles.splits)
    panel_of = functools.partial(operands.panel_of, k=width)

    def fetch(step: jax.Array) -> None:
        slot = mod(step, tiles.stages)

        def copy(index: int, column: jax.Array) -> None:
            for panel in range(tiles.panels):
                k = (split * steps + step) * tiles.panels + panel
                for i, ref in enumerate(problem.outputs[index].weights):
                    source = panel_of(ref, 0, column, tiles.n, k, problem.transpose_b)
                    plgpu.copy_gmem_to_smem(source, w[slot, panel, i].tma, full.at[slot])
                source = panel_of(problem.a, 0, 0, tiles.m, k, k_last=True)
                plgpu.copy_gmem_to_smem(source, x[slot, panel].tma, full.at[slot])

        operands.with_output(problem, tiles.n, column_tile, copy)

    pl.loop(0, min(tiles.stages, steps))(fetch)

    @pl.loop(0, steps)
    def _(step: jax.Array) -> None:
        slot = mod(step, tiles.stages)
        plgpu.barrier_wait(full.at[slot])
        for panel in range(tiles.panels):
            for i, accumulator in enumerate(accumulators):
                left = w[slot, panel, i].mma
                plgpu.wgmma(
                    accumulator, left if problem.transpose_b else left.T, x[slot, panel].mma.T
                )
        plgpu.wgmma_wait(0)  # The slot has been read, so it can be refilled.
        pl.when(step + tiles.stages < steps)(lambda: fetch(step + tiles.stages))

    return [accumulator[...] for accumulator in accumulators]
