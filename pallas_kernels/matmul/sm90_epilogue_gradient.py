"""Takes a cotangent back through a GEMM's gate, activation and bias, in one pass.

Each block handles one small tile. Several fit on a core, so they hide each other's copies.
"""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.activation.formulas import pulled_back
from pallas_kernels.activation.reference import Activation
from pallas_kernels.mosaic import (
    MMA_ROWS,
    TMA_ALIGNMENT,
    WGMMA,
    Ref,
    Tile,
    TileType,
    grid_index,
    span,
)
from pallas_kernels.shapes import cdiv, pad_to_multiple
from pallas_kernels.target import Target


@functools.partial(jax.jit, static_argnames=("activation", "biased", "target"))
def pull_back(
    cotangent: jax.Array,
    kept: tuple[jax.Array, ...],
    activation: Activation | None,
    biased: bool,
    target: Target,
) -> tuple[tuple[jax.Array, ...], jax.Array | None]:
    """Returns the cotangent of each product, and the bias's in float32.

    All arrays are `[batch, M, N]`. `kept` has the activation's input, and for a gate also what
    it multiplies.
    """
    (batch, m, n), dtype = cotangent.shape, cotangent.dtype
    inputs = [pad_to_multiple(x, TMA_ALIGNMENT) for x in (cotangent, *kept)]
    # A tile is one panel wide. More parts of 64 rows share the cost of summing for the bias.
    width, parts = mosaic.panel_width(dtype), 2 if biased else 1
    grid = {"batch": batch, "row": cdiv(m, parts * MMA_ROWS), "column": cdiv(n, width)}

    def body(
        inputs: list[Ref], results: list[Ref], sums: list[Ref], *, tiles: Tile, landed: Ref
    ) -> None:
        batch, row, column = map(grid_index, grid)

        def window(ref: Ref, part: int) -> Ref:
            rows = span((row * parts + part) * MMA_ROWS, MMA_ROWS)
            return ref.at[batch, rows, span(column * width, width)]

        for part in range(parts):
            for i, ref in enumerate(inputs):
                plgpu.copy_gmem_to_smem(window(ref, part), tiles[part, i].tma, landed.at[part])

        for_bias = []
        for part in range(parts):
            plgpu.barrier_wait(landed.at[part])
            values = (plgpu.load(tiles[part, i].mma, layout=WGMMA) for i in range(len(inputs)))
            wide = [x.astype(jnp.float32) for x in values]
            gradients = pulled_back(activation, *wide) if activation else wide
            for_bias.append(gradients[0])
            for i, ref in enumerate(results):  # Each goes out through the tile that it came in.
                mosaic.store_panel(gradients[i], tiles[part, 1 + i], window(ref, part))
        for ref in sums:
            total = functools.reduce(jnp.add, for_bias).sum(axis=0)
            ref[batch, row, pl.ds(column * width, width)] = total
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    sums_type = jax.ShapeDtypeStruct((batch, grid["row"], grid["column"] * width), jnp.float32)
    kernel = mosaic.launch(
        body,
        target,
        name="gemm_epilogue_gradient",
        out_type=(
            [jax.ShapeDtypeStruct(x.shape, dtype) for x in inputs[1:]],
            [sums_type] if biased else [],
        ),
        grid=grid,
        scratch={
            "tiles": TileType((parts, len(inputs), MMA_ROWS, width), dtype),
            "landed": plgpu.Barrier(num_arrivals=len(inputs), num_barriers=parts),
        },
        reduction_bytes=2048,
    )
    results, sums = kernel(inputs)
    products = tuple(x[:, :, :n] for x in results) or (cotangent,)
    return products, sums[0].sum((0, 1))[:n] if biased else None
