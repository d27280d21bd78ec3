"""Two passes over arrays `[samples, pixels, channels]`: one that sums, and one that writes.

Each calls `compute(*arrays, *vectors)` on float32 tiles, with the vectors `[samples, channels]`
repeated for every pixel. A thread keeps the same channels, so it reads their vectors once.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Index, Ref, grid_index, unravel
from pallas_kernels.gpu.registers import Registers, widest_vector
from pallas_kernels.gpu.rows import RowTile
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target

type _Arrays = Sequence[jax.Array]

_LOADS = 8  # Loads that a thread has in flight.
_BLOCKS_PER_SM = 4  # Thread blocks for each SM in the pass that sums.


def sums(
    name: str, compute: Callable[..., _Arrays], arrays: _Arrays, vectors: _Arrays, target: Target
) -> list[jax.Array]:
    """Sums each of `compute`'s two results over the pixels. XLA adds up the threads' sums."""
    samples, pixels, channels = arrays[0].shape
    tile = _tile(arrays[0], target)
    height, width = tile.shape
    depth = _LOADS // len(arrays)
    columns = cdiv(channels, width)
    groups = cdiv(pixels, height * depth)
    turns = cdiv(groups, cdiv(_BLOCKS_PER_SM * target.sms, samples * columns))
    sizes = samples, cdiv(groups, turns), columns

    def body(arrays: Sequence[Ref], vectors: Sequence[Ref], *outs: Ref) -> None:
        sample, worker, column = unravel(grid_index("block"), sizes)
        own = RowTile(tile, channels, (sample,), worker * height, column * width)
        constants = list(map(own.per_column, vectors))

        def add(turn: Index, totals: _Arrays) -> _Arrays:
            for rows, values in _loaded(arrays, own, (worker * turns + turn) * depth, depth):
                inside = rows.first_row + tile.iota(0) < pixels
                terms = compute(*values, *constants)
                totals = [t + jnp.where(inside, x, 0) for t, x in zip(totals, terms, strict=True)]
            return totals

        for out, total in zip(outs, lax.fori_loop(0, turns, add, [tile.full(0)] * 2), strict=True):
            own.store(out, total)

    out_type = [jax.ShapeDtypeStruct((samples, sizes[1] * height, channels), jnp.float32)] * 2
    grid = {"block": samples * sizes[1] * columns}
    kernel = mosaic.launch(body, target, name=name, out_type=out_type, grid=grid)
    return [partial.sum(axis=1) for partial in kernel(list(arrays), list(vectors))]


def written(
    name: str, compute: Callable[..., jax.Array], arrays: _Arrays, vectors: _Arrays, target: Target
) -> jax.Array:
    """Returns the result of `compute`, with the first array's shape and dtype."""
    samples, pixels, channels = arrays[0].shape
    tile = _tile(arrays[0], target)
    height, width = tile.shape
    depth = _LOADS // len(arrays)
    sizes = samples, cdiv(pixels, height * depth), cdiv(channels, width)

    def body(arrays: Sequence[Ref], vectors: Sequence[Ref], out: Ref) -> None:
        sample, group, column = unravel(grid_index("block"), sizes)
        own = RowTile(tile, channels, (sample,), 0, column * width)
        constants = list(map(own.per_column, vectors))
        for rows, values in _loaded(arrays, own, group * depth, depth):
            rows.store(out, compute(*values, *constants))

    out_type = jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype)
    grid = {"block": samples * sizes[1] * sizes[2]}
    kernel = mosaic.launch(body, target, name=name, out_type=out_type, grid=grid)
    return kernel(list(arrays), list(vectors))


def _tile(x: jax.Array, target: Target) -> Registers:
    vector = widest_vector(x.shape[2], x.dtype.itemsize)
    return Registers(
        next((n for n in (4, 8, 16) if n * vector >= x.shape[2]), 32), 1, vector, target
    )


def _loaded(
    arrays: Sequence[Ref], like: RowTile, first: Index, count: int
) -> list[tuple[RowTile, Any]]:
    """Loads `count` tiles of each array, from the `first` on.

    All loads start before any is used.
    """
    tops = ((first + i) * like.tile.shape[0] for i in range(count))
    windows = [RowTile(like.tile, like.width, like.leading, top, like.first_column) for top in tops]
    return [(rows, [rows.load(ref).astype(jnp.float32) for ref in arrays]) for rows in windows]
