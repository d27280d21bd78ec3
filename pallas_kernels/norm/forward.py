"""The norms' forward kernel.

A thread block holds whole rows in registers, so each value is read once and written once.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Ref, div, grid_index, mod
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.gpu.rows import RowTile
from pallas_kernels.norm import rotation
from pallas_kernels.norm.reference import Options
from pallas_kernels.rope import Rope
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target

MAX_WIDTH = 16_384  # A row must fit in one warpgroup's registers.


@functools.partial(jax.jit, static_argnames=("options", "target", "tile"))
def normalize(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    rope: Rope | None,
    *,
    options: Options,
    target: Target,
    tile: Registers | None = None,
) -> tuple[jax.Array, ...]:
    """Computes `reference.normalize`."""
    samples, count, width = x.shape
    tile = tile or rotation.choose_tile(x, rope, options, target)
    blocks = cdiv(count, tile.shape[0])  # Thread blocks for each sample.

    def body(x: Ref, scale: Ref, bias: Ref, residual: Ref, rope: Any, out: Ref, *sums: Ref) -> None:
        block = grid_index("block")
        sample, block = (div(block, blocks), mod(block, blocks)) if samples > 1 else (0, block)
        rows = RowTile(tile, width, (sample,), block * tile.shape[0])
        y = rows.load(x)
        gain = rows.per_column(scale)
        added: Any = None if residual is None else rows.load(residual)
        for ref in sums:
            y += added
            rows.store(ref, y)
        y = normalized(y.astype(jnp.float32), gain, rows, options.eps, options.center)
        if bias is not None:
            y += rows.per_column(bias)
        if options.adds_after:
            y += added.astype(jnp.float32)
        rows.store(out, y if rope is None else rotation.rotated(y, rows, rope, options))

    kernel = mosaic.launch(
        body,
        target,
        name="layer_norm" if options.center else "rms_norm",
        out_type=(jax.ShapeDtypeStruct(x.shape, x.dtype),)
        * (1 if residual is None or options.adds_after else 2),
        grid={"block": samples * blocks},
    )
    results = tuple(kernel(x, scale, bias, residual, rotation.widened(rope, options)))
    return (*results, x) if options.keeps else results


def normalized(y: jax.Array, gain: jax.Array, rows: RowTile, eps: float, center: bool) -> jax.Array:
    """Normalizes and scales float32 rows in registers. It adds no bias."""
    y = rows.centered(y) if center else y
    return y * (rows.tile.per_row(lax.rsqrt(rows.mean(y * y) + eps)) * gain)


def normalize_and_save(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    rope: Rope | None,
    **options: Any,
) -> tuple[tuple[jax.Array, ...], tuple[Any, ...]]:
    """Normalizes, and also returns what `backward.gradients` needs."""
    results = normalize(x, scale, bias, residual, rope, **options)
    return results, (x if residual is None or len(results) == 1 else results[1], scale, bias, rope)
