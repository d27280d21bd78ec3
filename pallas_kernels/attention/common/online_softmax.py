"""What every attention kernel does with a block of scores, in registers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.dropout import Dropout
from pallas_kernels.gpu.mosaic import (
    FOLDED,
    MMA_ROWS,
    PER_COLUMN,
    PER_ROW,
    WGMMA,
    Index,
    fold,
    indices,
    load_global,
    spread,
)

NO_SCORE = -1e30  # Finite, so that a row whose keys are all masked never computes inf - inf.


class Softmax(NamedTuple):
    """Each row's state in an online softmax, in base 2."""

    row_max: jax.Array
    totals: jax.Array  # Each thread's own part of the row's sum, to be added up at the end.

    @classmethod
    def empty(cls, rows: int = MMA_ROWS) -> "Softmax":
        row_max = jnp.full(rows, NO_SCORE, jnp.float32)
        totals = jnp.zeros((rows, FOLDED), jnp.float32)
        return cls(plgpu.layout_cast(row_max, PER_ROW), plgpu.layout_cast(totals, WGMMA))

    def update(self, scores: jax.Array, scale: float) -> tuple["Softmax", jax.Array, jax.Array]:
        """Returns the new state, the block's weights, and the factor for earlier sums."""
        scale *= math.log2(math.e)
        row_max = jnp.maximum(self.row_max, fold(jnp.maximum, scores).max(axis=1) * scale)
        weights = jnp.exp2(scores * scale - spread(row_max, scores.shape, 0))
        rescale = jnp.exp2(self.row_max - row_max)
        totals = self.totals * spread(rescale, self.totals.shape, 0) + fold(jnp.add, weights)
        return Softmax(row_max, totals), weights, rescale

    def normalizer(self) -> jax.Array:
        """1 / total. A row that saw any key has a total near 1 or above; others sum to 0."""
        return 1 / jnp.maximum(self.totals.sum(axis=1), 1e-30)

    def log_total(self) -> jax.Array:
        """A weight is 2 to the power of its scaled score less this."""
        return self.row_max - jnp.log2(self.normalizer())


def scale_rows(sums: Sequence[jax.Array], factor: jax.Array) -> list[jax.Array]:
    return [panel * spread(factor, panel.shape, 0) for panel in sums]


def finished(
    sums: Sequence[jax.Array], softmax: Softmax, dropout: Dropout | None, valid: Index | None
) -> list[jax.Array]:
    """The result's panels, with zeros past the first `valid` rows."""
    panels = scale_rows(sums, softmax.normalizer() * (dropout.gain if dropout else 1))
    if valid is None:
        return panels
    return [jnp.where(indices(panel.shape, 0) < valid, panel, 0) for panel in panels]


def kept(
    dropout: Dropout,
    shape: tuple[int, ...],
    batch: Index,
    head: Index,
    row: Index,
    column: Index,
    keys_are_rows: bool = False,
) -> jax.Array:
    """Which weights of a block survive dropout."""
    words = dropout.query_words.at[batch, head], dropout.key_words.at[batch]
    of_rows, of_columns = reversed(words) if keys_are_rows else words
    return dropout.keeps(
        spread(load_global(of_rows.at[pl.ds(row, shape[0])], PER_ROW), shape, 0),
        spread(load_global(of_columns.at[pl.ds(column, shape[1])], PER_COLUMN), shape, 1),
    )


def pulled_back(
    scores: jax.Array,
    d_weights: jax.Array,
    statistics: Sequence[jax.Array],
    scale: float,
    dropout: Dropout | None,
    *where: Index,
    keys_are_rows: bool,
) -> tuple[jax.Array, jax.Array]:
    """Recomputes a block's softmax weights. Returns the scores' cotangents, and those weights.

    `statistics` are each query's, as `vjp.backward` makes them; `where` is as for `kept`.
    """
    log_total, mean = (spread(x, scores.shape, int(keys_are_rows)) for x in statistics)
    weights = used = jnp.exp2(scores * (scale * math.log2(math.e)) - log_total)
    if dropout:
        batch, head, row, column = where
        keeps = kept(dropout, scores.shape, batch, head, row, column, keys_are_rows)
        used = jnp.where(keeps, weights, 0)
        d_weights = jnp.where(keeps, d_weights * dropout.gain, 0)
    return weights * (d_weights - mean), used
