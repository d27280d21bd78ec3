"""The gradient of attention's bias or slopes, on every GPU.

A thread block owns one tile of the result. It recomputes the scores' cotangents at each place that
the tile is broadcast to, and sums them in registers. So nothing is expanded, and nothing is atomic.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.common.block_mask import BlockMask, Place
from pallas_kernels.attention.common.block_scoring import BlockScoring, distances
from pallas_kernels.attention.sm80.heads import rows_of
from pallas_kernels.attention.tiles import choose_score_gradient_tiles
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import FOLDED, PER_ROW, TMA_ALIGNMENT, Ref, div, grid_index, unravel
from pallas_kernels.gpu.sm80 import products
from pallas_kernels.gpu.sm80.fragments import TALL
from pallas_kernels.gpu.sm80.global_memory import GlobalMatrix
from pallas_kernels.gpu.sm80.shared_memory import Copies, Shared
from pallas_kernels.shapes import cdiv, pad_to_multiple, round_up
from pallas_kernels.target import Target


@functools.partial(jax.jit, static_argnames="target")
def of_bias(operands: tuple[Any, ...], target: Target) -> jax.Array:
    """Returns the bias's gradient, given the operands of `backward.gradients`."""
    bias = operands[-1].bias
    owned = [size > 1 for size in bias.shape]
    if owned[2] and owned[3]:
        total = _sums("dbias", operands, owned, lambda d_scores, *_: d_scores, bias.dtype, target)
        return total[..., : bias.shape[3]]
    owned = [True, True, not owned[3], owned[3]]  # XLA finishes the sum, from a tile for each head.
    total = _sums("dbias", operands, owned, lambda d_scores, *_: d_scores, jnp.float32, target)
    total = total.sum([axis for axis in range(4) if bias.shape[axis] == 1], keepdims=True)
    return total[..., : bias.shape[3]].astype(bias.dtype)


@functools.partial(jax.jit, static_argnames="target")
def of_slopes(operands: tuple[Any, ...], row_sums: jax.Array, target: Target) -> jax.Array:
    """Returns the gradient of the ALiBi slopes.

    `row_sums[batch, heads, q_len]` is what each query's cotangents of the scores add up to.

    They miss it by the rounding of the saved result, an error that long distances would magnify.
    So the kernel also sums what it takes to remove that error.
    """

    def terms(d_scores: jax.Array, weights: jax.Array, place: Place) -> jax.Array:
        apart = distances(d_scores.shape, place)
        parts = d_scores * apart, d_scores, weights * apart
        return jnp.concatenate([mosaic.fold(jnp.add, part) for part in parts], axis=1)

    owned = [True, True, True, False]
    total = _sums("dslopes", operands, owned, terms, jnp.float32, target, 3 * FOLDED)
    moments, sums, mean_distances = jnp.unstack(
        total.reshape(*row_sums.shape, 3, -1).sum(4), axis=3
    )
    return -(moments + (row_sums - sums) * mean_distances).sum(axis=(0, 2))


def _sums(
    name: str,
    operands: tuple[Any, ...],
    owned: list[bool],
    terms: Callable[[jax.Array, jax.Array, Place], jax.Array],
    dtype: Any,
    target: Target,
    width: int | None = None,
) -> jax.Array:
    """Sums `terms(d_scores, weights, place)` over the blocks along the axes that are not `owned`.

    The terms of a block are `width` wide, or else as wide as it is.
    """
    q, k, v, d_out, statistics, mask, scoring = operands
    batches, q_len, heads, _ = q.shape
    _, kv_len, kv_heads, _ = k.shape
    tiles = choose_score_gradient_tiles(max(k.shape[3], v.shape[3]))
    copies = Copies(target)
    width = width or tiles.block
    counts = batches, heads, cdiv(q_len, tiles.rows), cdiv(kv_len, tiles.block)
    outer = tuple(count if own else 1 for count, own in zip(counts, owned, strict=True))
    inner = tuple(count // each for count, each in zip(counts, outer, strict=True))

    def body(
        sources: list[Ref],
        statistics: tuple[Ref, Ref],
        mask: BlockMask,
        scoring: BlockScoring,
        out: Ref,
        buffers: list[Ref],
    ) -> None:
        smem = [Shared(ref, copies) for ref in buffers]
        own = unravel(grid_index("block"), outer)

        def add(place: Place, total: jax.Array) -> jax.Array:
            queries = place.row, place.head
            keys = place.column, div(place.head, heads // kv_heads)
            copies.wait()  # The last place's rows have been read.
            for i, where in enumerate((queries, keys) * 2):
                smem[i].fetch(rows_of(sources[i], place.batch, *where))
                copies.commit()
            added = scoring.fetch((tiles.rows, tiles.block), place)
            rows = place.batch, place.head, pl.ds(place.row, tiles.rows)
            of_queries = [mosaic.load_global(ref.at[rows], PER_ROW) for ref in statistics]
            copies.wait(in_flight=2)
            scores = scoring.capped(products.product(smem[0], smem[1], k.shape[3]))
            scores = mask.apply_if_crossed(scores, place)
            copies.wait()
            d_weights = products.product(smem[2], smem[3], v.shape[3])
            pulled = scoring.pulled_back(scores, d_weights, of_queries, added, place, False)
            return total + terms(*pulled, place)

        def visit(i: jax.Array, total: jax.Array) -> jax.Array:
            batch, head, q_block, kv_block = map(jnp.add, own, unravel(i, inner))
            corner = q_block * tiles.rows, kv_block * tiles.block
            place = Place(batch, head, *corner, mask.offset, mask.packed and jnp.bool(True))
            shows = mask.may_show(batch, head, q_block, kv_block)
            return lax.cond(shows, functools.partial(add, place), lambda total: total, total)

        total = lax.fori_loop(0, math.prod(inner), visit, TALL.zeros(tiles.rows, width))
        corner = *own[:2], own[2] * tiles.rows, own[3] * tiles.block
        GlobalMatrix(out, corner).store(total, TALL.sums, target)

    sources = [pad_to_multiple(x, TMA_ALIGNMENT) for x in (q, k, d_out, v)]
    sizes = zip((tiles.rows, tiles.block) * 2, sources, strict=True)
    height = q_len if owned[2] else min(q_len, tiles.rows)
    shape = *outer[:2], height, round_up(kv_len, TMA_ALIGNMENT) if owned[3] else width
    kernel = mosaic.launch(
        body,
        target,
        name=f"flash_attention_{name}",
        out_type=jax.ShapeDtypeStruct(shape, dtype),
        grid={"block": math.prod(outer)},
        scratch={"buffers": [products.buffer(1, *each) for each in sizes]},
        detect_races=False,  # To the simulator, each `GlobalMatrix.store` rewrites its whole array.
    )
    block_mask = BlockMask.of(mask, q_len, kv_len, tiles.rows, tiles.block)
    return kernel(sources, statistics, block_mask, BlockScoring.of(scoring, q_len, target))
