"""The steps that attention kernels take for each block of keys.

A head is held as panels of 64 columns, which lets TMA take any length and zero-fill a head
size that is no multiple of 64.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import (
    MMA_ROWS,
    PANEL,
    PER_ROW,
    WGMMA,
    Index,
    Ref,
    Tile,
    span,
    spread,
)

NO_SCORE = -1e30  # Finite, so that a row whose keys are all masked never computes inf - inf.
_FOLDED = 8  # Every thread of a row holds two of each 8 columns.


class Softmax(NamedTuple):
    """Each row's state in an online softmax, in base 2."""

    peak: jax.Array
    totals: jax.Array  # Each thread's own part of the row's total, to be added up at the end.

    @classmethod
    def empty(cls) -> "Softmax":
        peak = jnp.full(MMA_ROWS, NO_SCORE, jnp.float32)
        totals = jnp.zeros((MMA_ROWS, _FOLDED), jnp.float32)
        return cls(plgpu.layout_cast(peak, PER_ROW), plgpu.layout_cast(totals, WGMMA))

    def update(self, scores: jax.Array, scale: float) -> tuple["Softmax", jax.Array, jax.Array]:
        """Returns the new state, the block's weights, and the factor for earlier sums."""
        scale *= math.log2(math.e)
        peak = jnp.maximum(self.peak, _fold(jnp.maximum, scores).max(axis=1) * scale)
        weights = jnp.exp2(scores * scale - spread(peak, scores.shape, 0))
        fade = jnp.exp2(self.peak - peak)
        totals = self.totals * spread(fade, self.totals.shape, 0) + _fold(jnp.add, weights)
        return Softmax(peak, totals), weights, fade

    def normalizer(self) -> jax.Array:
        """1 / total. A row that saw any key has a total near 1 or above; others sum to 0."""
        return 1 / jnp.maximum(self.totals.sum(axis=1), 1e-30)


def _fold(combine: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Reduces as far as a thread can alone, in chains that hide each other's latency."""
    return functools.reduce(combine, (x[:, i : i + _FOLDED] for i in range(0, x.shape[1], _FOLDED)))


def zero_sums(panels: int) -> list[jax.Array]:
    return [plgpu.layout_cast(jnp.zeros((MMA_ROWS, PANEL), jnp.float32), WGMMA)] * panels


def scale_rows(sums: Sequence[jax.Array], factor: jax.Array) -> list[jax.Array]:
    return [panel * spread(factor, panel.shape, 0) for panel in sums]


def indices(shape: tuple[int, ...], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=WGMMA)


def fetch_head(
    source: Ref, batch: Index, start: Index, head: Index, tile: Tile, landed: Ref
) -> None:
    """Starts copying rows of `source[batch, seq, head, :]`; each panel arrives on `landed`."""
    panels, rows, _ = tile.tma.shape
    for i in range(panels):
        window = source.at[batch, span(start, rows), head, span(i * PANEL, PANEL)]
        plgpu.copy_gmem_to_smem(window, tile[i].tma, landed)


def scores(q: Tile, k: Tile) -> jax.Array:
    """Returns `q @ k.T`."""

    def product(accumulator: Ref) -> jax.Array:
        for i in range(q.mma.shape[0]):
            plgpu.wgmma(accumulator, q[i].mma, k[i].mma.T)
        return accumulator[...]

    return pl.run_scoped(product, plgpu.ACC((MMA_ROWS, k.mma.shape[1]), jnp.float32))


def add_values(sums: Sequence[jax.Array], weights: jax.Array, v: Tile) -> list[jax.Array]:
    """Returns `sums + weights @ v`."""

    def add(accumulators: Sequence[Ref]) -> None:
        for i, accumulator in enumerate(accumulators):
            plgpu.wgmma(accumulator, weights, v[i].mma)

    return pl.run_state(add)([plgpu.ACC.init(panel) for panel in sums])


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
