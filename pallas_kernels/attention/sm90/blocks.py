"""The steps that the Hopper attention kernels take for each block of keys.

A head is held as panels of 64 columns, which lets TMA take any length and zero-fill a head
size that is no multiple of 64.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.common.cache import Locate
from pallas_kernels.gpu.mosaic import (
    MMA_ROWS,
    PANEL,
    WGMMA,
    Index,
    Ref,
    Tile,
    indices,
    span,
    store_panel,
)
from pallas_kernels.gpu.sm80.fragments import TALL
from pallas_kernels.gpu.sm80.global_memory import GlobalMatrix
from pallas_kernels.target import Target


def zero_sums(panels: int) -> list[jax.Array]:
    return [plgpu.layout_cast(jnp.zeros((MMA_ROWS, PANEL), jnp.float32), WGMMA)] * panels


def fetch_head(
    source: Ref,
    batch: Index,
    start: Index,
    head: Index,
    tile: Tile,
    landed: Ref,
    multicast: bool = False,
    column: int = 0,
) -> None:
    """Starts copying rows of `source[batch, seq, head, column:]`; each panel arrives on `landed`.

    With `multicast`, each thread block of the cluster reads a share for all.
    """
    panels, rows, _ = tile.tma.shape
    axes = "cluster" if multicast else None
    for i in range(panels):
        window = source.at[batch, span(start, rows), head, span(column + i * PANEL, PANEL)]
        plgpu.copy_gmem_to_smem(window, tile[i].tma, landed, collective_axes=axes)


def places_of(locate: Locate, start: Index, rows: int, pieces: int) -> list[tuple[Index, Index]]:
    """Returns where each of a block's equal pieces of keys lies. Each is within one page."""
    return [locate(start + top) for top in range(0, rows, rows // pieces)]


def fetch_pieces(
    cache: Ref,
    places: Sequence[tuple[Index, Index]],
    head: Index,
    tile: Tile,
    landed: Ref,
    multicast: bool = False,
) -> None:
    """Starts copying a block of keys in pieces. Each panel of each piece arrives on `landed`."""
    rows = tile.tma.shape[1] // len(places)
    for i, place in enumerate(places):
        piece = tile if len(places) == 1 else tile[:, pl.ds(i * rows, rows)]
        fetch_head(cache, *place, head, piece, landed, multicast)


def store_head(
    panels: Sequence[jax.Array],
    staging: Tile,
    result: Ref,
    batch: Index,
    row: Index,
    head: Index,
) -> None:
    """Starts writing 64 rows of `result[batch, seq, head, :]`."""
    buffers = staging.mma.shape[0]
    for i, panel in enumerate(panels):
        if i % buffers == 0:  # Wait for the copies that last used the staging panels.
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        where = batch, span(row, MMA_ROWS), head, span(i * PANEL, PANEL)
        store_panel(panel, staging[i % buffers], result.at[where])


def store_rows(value: jax.Array, window: GlobalMatrix, target: Target) -> None:
    """Writes registers straight to global memory, and skips what is outside the window.

    The simulator's `GlobalMatrix.store` would race with other warpgroups, so there only the rows
    themselves are written. That needs a static first column.
    """
    if not target.interpret:
        return window.store(value, TALL.sums, target)
    ref = window.ref
    *start, column = window.start
    axis = window.axis % ref.ndim
    width = min(value.shape[1], ref.shape[-1] - int(column))
    count = jnp.minimum(window.scalars[-1] - start[axis], len(value))

    def write(top: Index, size: int) -> None:
        rows = lax.dynamic_slice_in_dim(value, top, size)[:, :width]
        place = *start[:axis], pl.ds(start[axis] + top, size), *start[axis + 1 :]
        ref[*place, pl.ds(column, width)] = rows.astype(ref.dtype)

    for size in (2**i for i in range(min(len(value), ref.shape[axis]).bit_length()) if width > 0):
        pl.when((count > 0) & (count & size > 0))(functools.partial(write, count & -2 * size, size))


def start_products(
    accumulators: Sequence[Ref], pairs: Sequence[tuple[Tile, Tile]], kept: Sequence[jax.Array] = ()
) -> None:
    """Issues the wgmmas of `products`, one for each panel, and does not wait for them."""
    for accumulator, (left, right) in zip(accumulators, pairs, strict=True):
        for i in range(left.mma.shape[0]):
            plgpu.wgmma(accumulator, kept[i] if i < len(kept) else left[i].mma, right[i].mma.T)


def products(*pairs: tuple[Tile, Tile], kept: Sequence[jax.Array] = ()) -> list[jax.Array]:
    """Returns `left @ right.T` for each pair, such as q and k.

    For a single pair, `kept` may hold the first panels of `left` in registers.
    """

    def multiply(*accumulators: Ref) -> list[jax.Array]:
        start_products(accumulators, pairs, kept)
        return [accumulator[...] for accumulator in accumulators]

    shapes = ((MMA_ROWS, right.mma.shape[1]) for _, right in pairs)
    return pl.run_scoped(multiply, *(plgpu.ACC(shape, jnp.float32) for shape in shapes))


def add_products(
    sums: Sequence[Sequence[jax.Array]],
    pairs: Sequence[tuple[jax.Array, Tile]],
    meanwhile: Callable[[], None] = lambda: None,
) -> list[list[jax.Array]]:
    """Returns `sums[i] + left @ right` for each pair, such as the weights and v."""

    def add(heads: Sequence[Sequence[Ref]]) -> None:
        for accumulators, (left, right) in zip(heads, pairs, strict=True):
            for i, accumulator in enumerate(accumulators):
                plgpu.wgmma(accumulator, left, right[i].mma)
        meanwhile()

    return pl.run_state(add)([[plgpu.ACC.init(panel) for panel in head] for head in sums])


def clear_rows_from(first: Index, v: Tile) -> None:
    """Zeroes values past the valid length, since a weight of zero does not cancel a NaN."""
    panels, rows = v.mma.shape[:2]

    @pl.loop(0, panels)
    def _(panel: jax.Array) -> None:
        for top in range(0, rows, MMA_ROWS):
            part = v.mma.at[panel, pl.ds(top, MMA_ROWS)]
            keep = indices(part.shape, 0) < first - top
            part[...] = jnp.where(keep, plgpu.load(part, layout=WGMMA), 0)

    plgpu.commit_smem()
