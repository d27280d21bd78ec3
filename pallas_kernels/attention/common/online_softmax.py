"""The online softmax, in registers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.attention.scoring import NO_SCORE
from pallas_kernels.gpu.mosaic import FOLDED, PER_ROW, WGMMA, Index, filled, fold, indices, spread

LOG2_E = math.log2(math.e)


class Softmax(NamedTuple):
    """Each row's state in an online softmax, in base 2."""

    row_max: jax.Array
    totals: jax.Array  # Each thread's own part of the row's sum, to be added up at the end.

    @classmethod
    def empty(cls, rows: int, sink: Any = None) -> "Softmax":
        """Returns the state before any key.

        A `sink`, for all rows or each, is their first score.
        """
        first = NO_SCORE if sink is None else jnp.maximum(sink * LOG2_E, NO_SCORE)
        share = 0 if sink is None else 1 / FOLDED
        return cls(filled((rows,), first, PER_ROW), filled((rows, FOLDED), share, WGMMA))

    def update(
        self, scores: jax.Array, scale: float, repeated: Any = None
    ) -> tuple["Softmax", jax.Array, jax.Array]:
        """Returns the new state, the block's weights, and the factor for earlier sums.

        `scale` brings the scores to base 2. `repeated[rows, 8]` is added to each 8 columns.
        """
        peaks = fold(jnp.maximum, scores)
        peaks = peaks if repeated is None else peaks + repeated
        row_max = jnp.maximum(self.row_max, peaks.max(axis=1) * scale)
        if repeated is None:
            shift = spread(row_max, scores.shape, 0)
        else:
            shift = spread(row_max, repeated.shape, 0) - repeated * scale
            shift = jnp.concatenate([shift] * (scores.shape[1] // FOLDED), axis=1)
        weights = jnp.exp2(scores * scale - shift)
        rescale = jnp.exp2(self.row_max - row_max)
        totals = self.totals * spread(rescale, self.totals.shape, 0) + fold(jnp.add, weights)
        return Softmax(row_max, totals), weights, rescale

    def normalizer(self) -> jax.Array:
        """Returns 1 / total. A row that saw any key has a total near 1 or above, and others 0."""
        return 1 / jnp.maximum(self.totals.sum(axis=1), 1e-30)

    def log_total(self) -> jax.Array:
        """Returns the log-sum-exp in base 2. A weight is 2 ** (its scaled score less this)."""
        return self.row_max - jnp.log2(self.normalizer())


def scale_rows(sums: Sequence[jax.Array], factor: jax.Array) -> list[jax.Array]:
    return [panel * spread(factor, panel.shape, 0) for panel in sums]


def finished(
    sums: Sequence[jax.Array], softmax: Softmax, gain: float = 1, valid: Index | None = None
) -> list[jax.Array]:
    """Returns the result's panels, with zeros past the first `valid` rows."""
    panels = scale_rows(sums, softmax.normalizer() * gain)
    if valid is None:
        return panels
    return [jnp.where(indices(panel.shape, 0) < valid, panel, 0) for panel in panels]
