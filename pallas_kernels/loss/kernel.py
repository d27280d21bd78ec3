"""Each tier's GEMM with the loss's epilogue."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.gpu.mosaic import MMA_ROWS, Index
from pallas_kernels.loss.epilogue import Labels, reduce_logits
from pallas_kernels.loss.reference import Options
from pallas_kernels.matmul.problem import Output, Problem
from pallas_kernels.matmul.sm80 import gemm as sm80
from pallas_kernels.matmul.sm80 import tiles as sm80_tiles
from pallas_kernels.matmul.sm90 import gemm as sm90
from pallas_kernels.matmul.tiles import BLOCK_ROWS, choose_tiles
from pallas_kernels.shapes import cdiv, pad_to_multiple
from pallas_kernels.target import Target


class Tiled(NamedTuple):
    """The softmax's statistics of each tile, as float32 `[tiles, rows]`, and the exponentials."""

    width: int  # Columns in a tile.
    maxima: jax.Array
    totals: jax.Array  # The sum of exp(logit - maximum).
    picked: jax.Array  # The label's logit, or 0.
    logit_sums: jax.Array | None  # For a smoothed loss, without its gradient.
    exponentials: jax.Array | None


def softmax_by_tile(
    x: jax.Array,
    w: jax.Array,
    labels: jax.Array,
    vocabulary: int,
    options: Options,
    target: Target,
    floors: jax.Array | None = None,
    offsets: jax.Array | None = None,
) -> Tiled:
    """Computes the logits, and reduces each tile of them.

    `w` may be padded past the vocabulary, up to a multiple of 64.

    For a gradient, give each row's floor, and the exponentials are kept, less any offsets.
    """
    problem = Problem(x[None], (Output((w[None],)),), x.dtype, transpose_b=options.transpose_w)
    tiles: Any
    if target.portable:
        tiles = sm80_tiles.choose_tiles(problem, target, least_n=128)
        launch = functools.partial(sm80.launch, _PortableBlock)
        height = tiles.block[0]
    else:
        tiles = choose_tiles(problem, target.sms, may_split=False)
        launch = functools.partial(sm90.launch, _HopperBlock)
        height = BLOCK_ROWS * tiles.cluster
    count = cdiv(vocabulary, tiles.n)
    by_row = jax.tree.map(lambda x: pad_to_multiple(x, height), (labels, floors, offsets))
    sums_logits = bool(options.smoothing) and floors is None
    shape = 3 + sums_logits, count, len(by_row[0])
    out_type: tuple[Any, ...] = (jax.ShapeDtypeStruct(shape, jnp.float32),)
    if floors is not None:
        out_type += (jax.ShapeDtypeStruct((1, len(x), *problem.widths), x.dtype),)
    extra = Labels(by_row[0], by_row[1], by_row[2], vocabulary, options.softcap)
    statistics, *kept = launch("linear_softmax", problem, out_type, tiles, target, extra)
    maxima, totals, picked, *sums = statistics[:, :, : len(x)]
    return Tiled(
        tiles.n, maxima, totals, picked, sums[0] if sums else None, kept[0][0] if kept else None
    )


class _HopperBlock(sm90.Block[Labels]):
    def store(
        self,
        products: list[jax.Array],
        consumer: Index,
        batch: Index,
        row: Index,
        index: int,
        column: Index,
    ) -> None:
        send = self.sender(consumer, batch, row)

        def keep(values: jax.Array, column: Index) -> None:
            for result in self.results[1:]:
                send(values, result, column)

        reduce_logits(products[0], row, column, self.extra, self.results[0], keep)


class _PortableBlock(sm80.Block[Labels]):
    def store(self, products: list[jax.Array], index: int, row: Index, column: Index) -> None:
        for top in range(0, self.tiles.m, MMA_ROWS):

            def keep(values: jax.Array, column: Index, top: int = top) -> None:
                self.send((0, row + top, column), self.results[1:], [values])

            logits = products[0][top : top + MMA_ROWS]
            reduce_logits(logits, row + top, column, self.extra, self.results[0], keep)
