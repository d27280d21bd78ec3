"""The kernel that rounds rows of activations to 8 bits, and that can normalise them first.

Each row has one scale, so a thread block holds whole rows in registers. One that is too long for
that is read twice, in chunks.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Index, Ref, grid_index
from pallas_kernels.gpu.rows import RowTile, choose_registers
from pallas_kernels.norm.forward import MAX_WIDTH, normalized
from pallas_kernels.quant.quantized import PLANE, Bits, Quantized, code_dtype
from pallas_kernels.quant.rounding import LEAST_SCALE, RANGE
from pallas_kernels.shapes import cdiv, pad_to_multiple
from pallas_kernels.target import Target

_VECTOR = 2 * PLANE
_PACKED_ORDER = [i // 2 + i % 2 * PLANE for i in range(_VECTOR)]  # See `pack`.


@functools.partial(jax.jit, static_argnames=("bits", "eps", "target"))
def quantize(
    x: jax.Array, *affine: jax.Array, bits: Bits, eps: float = 0.0, target: Target
) -> Quantized:
    """Quantizes `x[1, rows, K]`, its RMSNorm given a scale, or with a bias its LayerNorm."""
    _, count, k = x.shape
    chunks = cdiv(k, MAX_WIDTH)
    tile = choose_registers(count, cdiv(k, chunks), _VECTOR, target)
    height, width = tile.shape

    def body(x: Ref, affine: Any, codes: Ref, scales: Ref) -> None:
        def window(chunk: Index) -> RowTile:
            return RowTile(tile, k, (0,), grid_index("block") * height, chunk * width)

        def load(rows: RowTile) -> jax.Array:
            y = rows.load(x).astype(jnp.float32)
            gains = list(map(rows.per_column, affine))
            if gains:
                y = normalized(y, gains[0], rows, eps, center=len(gains) == 2)
            return sum(gains[1:], y)

        def higher(chunk: Index, largest: jax.Array) -> jax.Array:
            return jnp.maximum(largest, jnp.abs(load(window(chunk))).max(axis=1))

        def store(rows: RowTile, y: jax.Array) -> None:
            y *= tile.per_row(1 / scale)
            rows.store(codes, tile.permuted(y if bits == "fp8" else jnp.round(y), _PACKED_ORDER))

        first = load(rows := window(0))
        largest = jnp.abs(first).max(axis=1)
        if chunks > 1:
            largest = lax.fori_loop(1, chunks, higher, largest)
        scale = jnp.maximum(largest * (1 / RANGE[bits][1]), LEAST_SCALE)
        store(rows, first)
        if chunks > 1:
            pl.loop(1, chunks)(lambda chunk: store(window(chunk), load(window(chunk))))
        starts = tile.starts  # Only the first column is in bounds.
        starts.store(scales, 0, rows.row, starts.iota(1), value=starts.per_row(scale))

    x, affine = jax.tree.map(lambda each: pad_to_multiple(each, _VECTOR), (x, affine))
    codes, scales = mosaic.launch(
        body,
        target,
        name="norm_quantize" if affine else "quantize",
        out_type=(
            jax.ShapeDtypeStruct(x.shape, code_dtype(bits)),
            jax.ShapeDtypeStruct((1, count, 1), jnp.float32),
        ),
        grid={"block": cdiv(count, height)},
    )(x, tuple(each[None] for each in affine))
    return Quantized(codes, scales, None, bits, None, -1, k)
