"""Brings the tiles of a row's exponentials to one scale, in the few rows that need it."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import TMA_ALIGNMENT, Ref, grid_index
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.gpu.rows import RowTile
from pallas_kernels.shapes import cdiv, pad_to_multiple
from pallas_kernels.target import Target


def rescaled(
    values: jax.Array, factors: jax.Array, uneven: jax.Array, tile_width: int, target: Target
) -> jax.Array:
    """Multiplies the `uneven` rows of `values` by `factors[tiles, rows]`, in place."""
    tile = Registers(32, 4, TMA_ALIGNMENT, target, ordered=True)
    columns = values.shape[1]
    height, width = tile.shape

    def body(values: Ref, factors: Ref, has_work: Ref) -> None:
        block = grid_index("block")

        @pl.loop(0, has_work[block] * cdiv(columns, width))
        def _(turn: jax.Array) -> None:
            rows = RowTile(tile, columns, (), block * height, turn * width)
            own = tile.starts.load(factors, rows.column >> tile_width.bit_length() - 1, rows.row)
            rows.store(values, rows.load(values).astype(jnp.float32) * tile.per_vector(own))

    has_work = pad_to_multiple(uneven, height).reshape(-1, height).any(axis=1).astype(jnp.int32)
    kernel = mosaic.launch(
        body, target, name="loss_rescale", out_type=(), grid={"block": len(has_work)}, in_place=1
    )
    return kernel(values, jnp.where(uneven, factors, 1), has_work)[0]
