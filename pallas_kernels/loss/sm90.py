"""The Hopper GEMM with a softmax's first half as its epilogue.

The logits stay in registers. For each row, a tile writes its largest logit, its total relative
to that, and the label's logit if it has it. For a gradient it also writes the exponentials,
which lose far less to 16 bits than logits would.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.matmul import sm90
from pallas_kernels.matmul.problem import Output, Problem
from pallas_kernels.matmul.tiles import BLOCK_ROWS, choose_tiles
from pallas_kernels.mosaic import (
    MMA_ROWS,
    PANEL,
    PER_ROW,
    Index,
    div,
    fold,
    indices,
    load_global,
    spread,
)
from pallas_kernels.shapes import cdiv, pad_to_multiple
from pallas_kernels.target import Target


class Tiled(NamedTuple):
    """Float32 `[tiles, rows]` each, and the exponentials `[rows, padded vocabulary]`."""

    width: int  # Of a tile.
    peaks: jax.Array
    totals: jax.Array  # Of exp(logit - peak).
    picked: jax.Array  # The label's logit, or 0.
    exponentials: jax.Array | None


def softmax_by_tile(
    x: jax.Array,
    w: jax.Array,
    labels: jax.Array,
    vocabulary: int,
    transpose_w: bool,
    target: Target,
    for_gradient: bool,
) -> Tiled:
    """`w` may be padded past the vocabulary, up to a multiple of 64."""
    problem = Problem(x[None], (Output((w[None],)),), x.dtype, transpose_b=transpose_w)
    tiles = choose_tiles(problem, target.cores, may_split=False)
    count, labels = cdiv(vocabulary, tiles.n), pad_to_multiple(labels, BLOCK_ROWS)
    out_type: tuple[Any, ...] = (jax.ShapeDtypeStruct((3, count, len(labels)), jnp.float32),)
    if for_gradient:
        out_type += (jax.ShapeDtypeStruct((1, len(x), *problem.widths), x.dtype),)
    block = functools.partial(_Block, vocabulary=vocabulary)
    statistics, *kept = sm90.launch(
        block, "linear_softmax", problem, out_type, tiles, target, labels
    )
    peaks, totals, picked = statistics[:, :, : len(x)]
    return Tiled(tiles.n, peaks, totals, picked, kept[0][0] if kept else None)


@dataclasses.dataclass(frozen=True)
class _Block(sm90.Block):
    vocabulary: int

    def store(
        self,
        products: list[jax.Array],
        consumer: Index,
        batch: Index,
        row: Index,
        index: int,
        column: Index,
    ) -> None:
        [logits], (statistics, *exponentials) = products, self.results
        rows, shape = pl.ds(row, MMA_ROWS), (MMA_ROWS, PANEL)
        label = spread(load_global(self.extra.at[rows], PER_ROW) - column, shape, 0)
        send, columns, parts = self.sender(consumer, batch, row), indices(shape, 1), {}
        for start in range(0, self.tiles.n, PANEL):
            parts[start] = logits[:, start : start + PANEL]
            if 0 < self.vocabulary % self.tiles.n < start + PANEL:  # In the last tile, padding.
                inside = columns < self.vocabulary - column - start
                parts[start] = jnp.where(inside, parts[start], -jnp.inf)

        peak = functools.reduce(jnp.maximum, (fold(jnp.maximum, x) for x in parts.values())).max(
            axis=1
        )
        shift = spread(peak * math.log2(math.e), shape, 0)
        totals, picked = [], []
        for start, part in parts.items():
            values = jnp.exp2(part * math.log2(math.e) - shift)
            totals.append(fold(jnp.add, values))
            picked.append(fold(jnp.add, jnp.where(columns == label - start, part, 0)))
            for result in exponentials:
                send(values, result, column + start)
        sums = (functools.reduce(jnp.add, each).sum(axis=1) for each in (totals, picked))
        for i, values in enumerate((peak, *sums)):
            statistics[i, div(column, self.tiles.n), rows] = values
