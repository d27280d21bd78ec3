"""The reduction half of a softmax, as the epilogue of either GEMM.

The logits stay in registers. For each row, a tile writes its largest logit, its sum of exponentials
relative to that, the label's logit if it has it, and for label smoothing its sum of logits. For a
gradient it also writes the exponentials, which lose far less to 16 bits than logits would. Each
tile's maximum can be clamped from below by a *floor*, so that all of a row's tiles share one
softmax shift.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu.mosaic import (
    MMA_ROWS,
    PANEL,
    PER_ROW,
    Index,
    Ref,
    div,
    fold,
    indices,
    load_global,
    spread,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Labels:
    values: Any  # [rows]
    floors: Any  # [rows], or None.
    offsets: Any  # [rows], or None. Label smoothing subtracts them from the kept exponentials.
    vocabulary: int = jax.tree.static()
    softcap: float | None = jax.tree.static()  # The kept exponentials then include its slope.


def reduce_logits(
    logits: jax.Array,
    row: Index,
    column: Index,
    labels: Labels,
    statistics: Ref,
    keep: Callable[[jax.Array, Index], None],
) -> None:
    """Reduces 64 rows of logits. `keep` is given each panel's exponentials and first column."""
    rows = pl.ds(row, MMA_ROWS)
    shape = MMA_ROWS, PANEL
    width = logits.shape[1]
    vocabulary = labels.vocabulary
    cap = labels.softcap
    label = spread(load_global(labels.values.at[rows], PER_ROW) - column, shape, 0)
    columns = indices(shape, 1)
    parts = {}
    padded = set()
    for start in range(0, width, PANEL):
        parts[start] = logits[:, start : start + PANEL]
        if cap:  # The GPU's own tanh is too coarse for a loss.
            powers = jnp.exp2(jnp.minimum(parts[start] * (2 * math.log2(math.e) / cap), 64))
            parts[start] = cap - 2 * cap * lax.square(lax.rsqrt(powers + 1))
        if 0 < vocabulary % width < start + PANEL:  # In the last tile, padding.
            parts[start] = jnp.where(columns < vocabulary - column - start, parts[start], -jnp.inf)
            padded.add(start)

    row_max = functools.reduce(jnp.maximum, (fold(jnp.maximum, x) for x in parts.values())).max(
        axis=1
    )
    if labels.floors is not None:
        row_max = jnp.maximum(row_max, load_global(labels.floors.at[rows], PER_ROW))
    shift = spread(row_max * math.log2(math.e), shape, 0)
    offsets = None if labels.offsets is None else load_global(labels.offsets.at[rows], PER_ROW)
    totals = []
    picked = []
    logit_sums = []
    for start, part in parts.items():
        values = jnp.exp2(part * math.log2(math.e) - shift)
        totals.append(fold(jnp.add, values))
        picked.append(fold(jnp.add, jnp.where(columns == label - start, part, 0)))
        if statistics.shape[0] > 3:
            real = jnp.where(part == -jnp.inf, 0, part) if start in padded else part
            logit_sums.append(fold(jnp.add, real))
        if offsets is not None:
            values -= spread(offsets, shape, 0)
        keep(values * jnp.maximum(1 - part * part * cap**-2, 0) if cap else values, column + start)
    terms = filter(None, (totals, picked, logit_sums))
    sums = (functools.reduce(jnp.add, each).sum(axis=1) for each in terms)
    for i, values in enumerate((row_max, *sums)):
        statistics[i, div(column, width), rows] = values
