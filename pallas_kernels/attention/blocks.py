"""The steps that attention kernels take for each block of keys.

A head is held as panels of 64 columns, which lets TMA take any length and zero-fill a head
size that is no multiple of 64.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.dropout import Dropout
from pallas_kernels.mosaic import (
    FOLDED,
    MMA_ROWS,
    PANEL,
    PER_COLUMN,
    PER_ROW,
    WGMMA,
    Index,
    Ref,
    Tile,
    fold,
    indices,
    load_global,
    span,
    spread,
    store_panel,
)

NO_SCORE = -1e30  # Finite, so that a row whose keys are all masked never computes inf - inf.


class Softmax(NamedTuple):
    """Each row's state in an online softmax, in base 2."""

    peak: jax.Array
    totals: jax.Array  # Each thread's own part of the row's total, to be added up at the end.

    @classmethod
    def empty(cls) -> "Softmax":
        peak = jnp.full(MMA_ROWS, NO_SCORE, jnp.float32)
        totals = jnp.zeros((MMA_ROWS, FOLDED), jnp.float32)
        return cls(plgpu.layout_cast(peak, PER_ROW), plgpu.layout_cast(totals, WGMMA))

    def update(self, scores: jax.Array, scale: float) -> tuple["Softmax", jax.Array, jax.Array]:
        """Returns the new state, the block's weights, and the factor for earlier sums."""
        scale *= math.log2(math.e)
        peak = jnp.maximum(self.peak, fold(jnp.maximum, scores).max(axis=1) * scale)
        weights = jnp.exp2(scores * scale - spread(peak, scores.shape, 0))
        fade = jnp.exp2(self.peak - peak)
        totals = self.totals * spread(fade, self.totals.shape, 0) + fold(jnp.add, weights)
        return Softmax(peak, totals), weights, fade

    def normalizer(self) -> jax.Array:
        """1 / total. A row that saw any key has a total near 1 or above; others sum to 0."""
        return 1 / jnp.maximum(self.totals.sum(axis=1), 1e-30)

    def log_total(self) -> jax.Array:
        """A weight is 2 to the power of its scaled score less this."""
        return self.peak - jnp.log2(self.normalizer())


def zero_sums(panels: int) -> list[jax.Array]:
    return [plgpu.layout_cast(jnp.zeros((MMA_ROWS, PANEL), jnp.float32), WGMMA)] * panels


def scale_rows(sums: Sequence[jax.Array], factor: jax.Array) -> list[jax.Array]:
    return [panel * spread(factor, panel.shape, 0) for panel in sums]


def fetch_head(
    source: Ref, batch: Index, start: Index, head: Index, tile: Tile, landed: Ref
) -> None:
    """Starts copying rows of `source[batch, seq, head, :]`; each panel arrives on `landed`."""
    panels, rows, _ = tile.tma.shape
    for i in range(panels):
        window = source.at[batch, span(start, rows), head, span(i * PANEL, PANEL)]
        plgpu.copy_gmem_to_smem(window, tile[i].tma, landed)


def store_head(
    panels: Sequence[jax.Array],
    staging: Tile,
    result: Ref,
    batch: Index,
    row: Index,
    head: Index,
    first_panel: Index = 0,
) -> None:
    """Starts writing 64 rows of `result[batch, seq, head, :]`."""
    buffers = staging.mma.shape[0]
    for i, panel in enumerate(panels):
        if i % buffers == 0:  # Wait for the copies that last used the staging panels.
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        where = batch, span(row, MMA_ROWS), head, span((first_panel + i) * PANEL, PANEL)
        store_panel(panel, staging[i % buffers], result.at[where])


def products(*pairs: tuple[Tile, Tile]) -> list[jax.Array]:
    """Returns `left @ right.T` for each pair, such as q and k."""

    def multiply(*accumulators: Ref) -> list[jax.Array]:
        for accumulator, (left, right) in zip(accumulators, pairs, strict=True):
            for i in range(left.mma.shape[0]):
                plgpu.wgmma(accumulator, left[i].mma, right[i].mma.T)
        return [accumulator[...] for accumulator in accumulators]

    shapes = ((MMA_ROWS, right.mma.shape[1]) for _, right in pairs)
    return pl.run_scoped(multiply, *(plgpu.ACC(shape, jnp.float32) for shape in shapes))


def add_products(
    sums: Sequence[Sequence[jax.Array]],
    pairs: Sequence[tuple[jax.Array, Tile]],
    first_panel: Index = 0,
) -> list[list[jax.Array]]:
    """Returns `sums[i] + left @ right` for each pair, such as the weights and v."""

    def add(heads: Sequence[Sequence[Ref]]) -> None:
        for accumulators, (left, right) in zip(heads, pairs, strict=True):
            for i, accumulator in enumerate(accumulators):
                plgpu.wgmma(accumulator, left, right[first_panel + i].mma)

    return pl.run_state(add)([[plgpu.ACC.init(panel) for panel in head] for head in sums])


def kept(
    dropout: Dropout,
    columns: int,
    batch: Index,
    head: Index,
    row: Index,
    column: Index,
    keys_are_rows: bool = False,
) -> jax.Array:
    """Which weights of a block survive dropout."""
    words = dropout.query_words.at[batch, head], dropout.key_words.at[batch]
    of_rows, of_columns = reversed(words) if keys_are_rows else words
    shape = MMA_ROWS, columns
    return dropout.keeps(
        spread(load_global(of_rows.at[pl.ds(row, MMA_ROWS)], PER_ROW), shape, 0),
        spread(load_global(of_columns.at[pl.ds(column, columns)], PER_COLUMN), shape, 1),
    )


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
