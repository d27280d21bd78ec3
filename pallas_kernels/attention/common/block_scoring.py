"""A `Scoring` inside a kernel: what happens to a block of scores, forward and backward.

A block goes through `capped`, then the mask, and then `update` or `pulled_back`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.attention.common.block_mask import Place
from pallas_kernels.attention.common.online_softmax import LOG2_E, Softmax
from pallas_kernels.attention.common.packed_mask import broadcast_index
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.attention.tiles import BLOCK_Q
from pallas_kernels.gpu.mosaic import (
    FOLDED,
    PER_COLUMN,
    PER_ROW,
    TMA_ALIGNMENT,
    Index,
    Ref,
    indices,
    load_global,
    spread,
)
from pallas_kernels.gpu.sm80.global_memory import GlobalMatrix
from pallas_kernels.shapes import pad_to_multiple
from pallas_kernels.target import Target


class Terms(NamedTuple):
    """The bias and the ALiBi slope that are added to one block's scores."""

    bias: Callable[[], jax.Array] | None  # Its loads may still be on their way.
    slope: jax.Array | None  # In multiples of `unit(scoring)`.


def capped(scoring: Scoring, products: jax.Array) -> jax.Array:
    """Returns the scores after the soft cap, in multiples of `unit(scoring)`."""
    cap = scoring.softcap
    return products if cap is None else jnp.tanh(products * (scoring.scale / cap))


def unit(scoring: Scoring) -> float:
    return scoring.softcap or scoring.scale


def distances(shape: tuple[int, ...], place: Place) -> jax.Array:
    """Returns the distance between each row's position and each column's.

    Only 8 columns are converted from integers to floats.
    """
    first = _ahead(shape[0], place)
    return jnp.abs(jnp.concatenate([first + i for i in range(0, shape[1], FOLDED)], axis=1))


def _ahead(rows: int, place: Place) -> jax.Array:
    """Returns how far the first 8 columns lie after each row's position."""
    shape = rows, FOLDED
    corner = place.column - place.row - place.offset
    return (indices(shape, 1) - indices(shape, 0) + corner).astype(jnp.float32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BlockScoring:
    # The scoring is padded to whole blocks. Its bias is a matrix or a vector for each head.
    scoring: Scoring
    bias_axis: int | None = jax.tree.static()  # The block's axis that a vector bias runs along.
    keys_are_rows: bool = jax.tree.static()
    target: Target = jax.tree.static()

    @classmethod
    def of(
        cls, scoring: Scoring, rows: int, target: Target, keys_are_rows: bool = False
    ) -> "BlockScoring":
        """Pads a `Scoring`'s arrays to whole blocks. It runs in XLA, before the kernel."""
        bias = scoring.bias
        axis = None
        if bias is not None:
            bias = bias.swapaxes(2, 3) if keys_are_rows else bias
            if bias.shape[3] == 1:
                bias = jnp.broadcast_to(bias[..., 0], (*bias.shape[:2], rows))
                axis = 0
            elif bias.shape[2] == 1:
                bias = bias[:, :, 0]
                axis = 1
            if axis is None:
                bias = pad_to_multiple(bias, TMA_ALIGNMENT)
            else:
                bias = pad_to_multiple(bias.astype(jnp.float32), BLOCK_Q)
        dropout = jax.tree.map(lambda words: pad_to_multiple(words, BLOCK_Q), scoring.dropout)
        padded = dataclasses.replace(scoring, bias=bias, dropout=dropout)
        return cls(padded, axis, keys_are_rows, target)

    @property
    def gain(self) -> float:
        """The factor that makes up for the weights that dropout has removed."""
        return self.scoring.dropout.gain if self.scoring.dropout else 1.0

    def empty_softmax(self, rows: int, head: Index) -> Softmax:
        sinks = self.scoring.sinks
        return Softmax.empty(rows, None if sinks is None else sinks[head])

    def fetch(self, shape: tuple[int, int], place: Place) -> Terms:
        """Starts loading a block's terms.

        Call it before the scores' matmul, which hides the loads.

        Reading even ALiBi's one slope later, inside the ping-pong, costs a third of the speed.
        """
        bias = self.scoring.bias
        slopes = self.scoring.slopes
        axis = self.bias_axis
        slope = None if slopes is None else slopes[place.head] * (1 / unit(self.scoring))
        if bias is None:
            return Terms(None, slope)
        where = broadcast_index(bias, place.batch, place.head)
        if axis is not None:
            return Terms(lambda: _spread_from(bias.at[where], shape, axis, place), slope)
        window = GlobalMatrix(bias, (*where, place.row, place.column))
        return Terms(window.prefetch(shape, self.target), slope)

    def capped(self, products: jax.Array) -> jax.Array:
        return capped(self.scoring, products)

    def update(
        self, softmax: Softmax, scores: jax.Array, terms: Terms, place: Place, causal: bool
    ) -> tuple[Softmax, jax.Array, jax.Array]:
        """Calls `Softmax.update` with the terms added, and zeroes the weights that are dropped."""
        if causal and terms.slope is not None and not terms.bias:
            # ALiBi is then linear, and the part that repeats every 8 columns joins the maximum.
            starts = range(0, scores.shape[1], FOLDED)
            scores = jnp.concatenate(
                [scores[:, i : i + FOLDED] + terms.slope * i for i in starts], 1
            )
            repeated = _ahead(len(scores), place) * terms.slope
            softmax, weights, rescale = softmax.update(
                scores, unit(self.scoring) * LOG2_E, repeated
            )
        else:
            softmax, weights, rescale = softmax.update(*self._shifted(scores, terms, place))
        if self.scoring.dropout:
            weights = jnp.where(self._kept(weights.shape, place), weights, 0)
        return softmax, weights, rescale

    def pulled_back(
        self,
        scores: jax.Array,
        d_weights: Any,
        statistics: Sequence[jax.Array],
        terms: Terms,
        place: Place,
        through_cap: bool = True,
    ) -> tuple[Any, jax.Array]:
        """Recomputes a block's softmax weights. Returns the scores' cotangents, and those weights.

        `statistics` are each query's, as `vjp.backward` makes them. Without `d_weights`, there are
        no cotangents. `through_cap` makes them those of the scores before the soft cap.
        """
        log_total, mean = (spread(x, scores.shape, int(self.keys_are_rows)) for x in statistics)
        shifted, factor = self._shifted(scores, terms, place)
        exponents = shifted * factor - log_total
        if terms.bias:  # A bias such as -1e20 leaves rounding errors that would overflow.
            exponents = jnp.minimum(exponents, 0)
        weights = used = jnp.exp2(exponents)
        if self.scoring.dropout:
            used = jnp.where(keeps := self._kept(scores.shape, place), weights, 0)
        if d_weights is None:
            return None, used
        if self.scoring.dropout:
            d_weights = jnp.where(keeps, d_weights * self.gain, 0)
        if self.scoring.softcap and through_cap:  # The maximum is for masked scores, at -inf.
            weights *= jnp.maximum(1 - scores * scores, 0)
        return weights * (d_weights - mean), used

    def _shifted(self, scores: jax.Array, terms: Terms, place: Place) -> tuple[jax.Array, float]:
        """Returns the whole scores, and the factor that brings them to base 2."""
        factor = unit(self.scoring) * LOG2_E
        if terms.slope is not None:
            scores -= distances(scores.shape, place) * terms.slope
        if terms.bias is None:
            return scores, factor
        # With a factor left over, the row's maximum would not cancel exactly under a large bias.
        return scores * factor + terms.bias().astype(jnp.float32) * LOG2_E, 1.0

    def _kept(self, shape: tuple[int, ...], place: Place) -> jax.Array:
        dropout: Any = self.scoring.dropout
        words = dropout.query_words.at[place.batch, place.head], dropout.key_words.at[place.batch]
        of_rows, of_columns = reversed(words) if self.keys_are_rows else words
        return dropout.keeps(
            _spread_from(of_rows, shape, 0, place), _spread_from(of_columns, shape, 1, place)
        )


def _spread_from(vector: Ref, shape: tuple[int, ...], axis: int, place: Place) -> jax.Array:
    part = vector.at[pl.ds((place.row, place.column)[axis], shape[axis])]
    return spread(load_global(part, (PER_ROW, PER_COLUMN)[axis]), shape, axis)
