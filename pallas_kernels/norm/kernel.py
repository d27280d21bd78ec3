"""The norm kernel. It uses only plain loads and stores, so it suits any GPU from Ampere on.

A block holds whole rows in registers, so each value is read once and written once.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.mosaic import Ref, load_global, spread
from pallas_kernels.norm.tiles import Tiles, choose_tiles
from pallas_kernels.shapes import pad_to_multiple
from pallas_kernels.target import Target


@functools.partial(jax.jit, static_argnames=("eps", "center", "target", "tiles"))
def normalize(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    *,
    eps: float,
    center: bool,
    target: Target,
    tiles: Tiles | None = None,
) -> tuple[jax.Array, ...]:
    """As `reference.normalize`, for `x[rows, width]`."""
    rows, width = x.shape
    tiles = tiles or choose_tiles(rows, width, x.dtype.itemsize)
    whole_blocks, spare_rows = divmod(rows, tiles.rows)

    def normalize_rows(first: jax.Array, tiles: Tiles, *refs: Ref) -> None:
        x, scale, bias, residual, out, *total = refs
        layout, shape, block = _layout(tiles), (tiles.rows, tiles.width), pl.ds(first, tiles.rows)

        def mean(values: jax.Array) -> jax.Array:
            return values.sum(axis=1) * (1 / width)

        def per_column(ref: Ref) -> jax.Array:
            return spread(load_global(ref, layout.reduce(0)).astype(jnp.float32), shape, 1, layout)

        y = load_global(x.at[block], layout)
        if residual is not None:
            y += load_global(residual.at[block], layout)
            total[0][block] = y
        y = y.astype(jnp.float32)
        gain = per_column(scale)
        if center:
            y -= spread(mean(y), shape, 0, layout)
            if tiles.width > width:  # Keep the padding out of the variance.
                column = plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=layout)
                y = jnp.where(column < width, y, 0)
        y *= spread(lax.rsqrt(mean(y * y) + eps), shape, 0, layout) * gain
        if bias is not None:
            y += per_column(bias)
        out[block] = y.astype(out.dtype)

    def body(*refs: Ref) -> None:
        block = lax.axis_index("block")
        pl.when(block < whole_blocks)(lambda: normalize_rows(block * tiles.rows, tiles, *refs))
        if spare_rows:  # Each row that fills no whole block gets a block to itself.
            row, single = (
                block + whole_blocks * (tiles.rows - 1),
                dataclasses.replace(tiles, rows=1),
            )
            pl.when(block >= whole_blocks)(lambda: normalize_rows(row, single, *refs))

    result = jax.ShapeDtypeStruct((rows, tiles.width), x.dtype)
    kernel = mosaic.launch(
        body,
        target,
        name="layer_norm" if center else "rms_norm",
        out_type=(result,) if residual is None else (result, result),
        grid={"block": whole_blocks + spare_rows},
    )
    padded = jax.tree.map(lambda a: pad_to_multiple(a, tiles.width), (x, scale, bias, residual))
    return tuple(y[:, :width] for y in kernel(*padded))


def _layout(tiles: Tiles) -> Any:
    """Neighbouring threads hold neighbouring vectors of a row, so that accesses coalesce."""
    warp = 32 * tiles.vector
    tiling: tuple[tuple[int, ...], ...]
    warps: Any
    if tiles.warps_per_row == 4:
        tiling, warps = ((1, 4 * warp), (warp,), (tiles.vector,)), -3
    elif tiles.rows == 4:
        tiling, warps = ((4, warp), (tiles.vector,)), -3
    else:
        tiling, warps = ((1, warp), (tiles.vector,)), plgpu.Replicated(4)
    return plgpu.Layout.TILED(plgpu.Tiling(tiling), (warps,), lane_dims=(-2,), vector_dim=-1)
