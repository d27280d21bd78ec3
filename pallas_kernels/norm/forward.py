"""The norms' forward kernel. With only plain loads and stores, it suits any GPU from Ampere on.

A block holds whole rows in registers, so each value is read once and written once.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.mosaic import Ref, grid_index, load_global
from pallas_kernels.norm.rows import Rows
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
        math, block = Rows(tiles, width), pl.ds(first, tiles.rows)
        y = load_global(x.at[block], math.layout)
        if residual is not None:
            y += load_global(residual.at[block], math.layout)
            total[0][block] = y
        y = y.astype(jnp.float32)
        gain = math.per_column(scale)
        if center:
            y = math.centered(y)
        y *= math.per_row(lax.rsqrt(math.mean(y * y) + eps)) * gain
        if bias is not None:
            y += math.per_column(bias)
        out[block] = y.astype(out.dtype)

    def body(*refs: Ref) -> None:
        block = grid_index("block")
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


def normalize_and_save(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    **options: Any,
) -> tuple[tuple[jax.Array, ...], tuple[Any, ...]]:
    """Also returns what `backward.gradients` needs."""
    results = normalize(x, scale, bias, residual, **options)
    return results, (x if residual is None else results[1], scale, bias)
