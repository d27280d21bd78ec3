"""The gradient of attention's bias or slopes, on every GPU.

A thread block owns one tile of the result. It recomputes the scores' cotangents at each place that
the tile is broadcast to, and sums them in registers. So nothing is expanded, and nothing is atomic.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.common.block_mask import BlockMask, Place
from pallas_kernels.attention.common.block_scoring import BlockScoring, distances
from pallas_kernels.attention.mask import Mask
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.attention.sm80 import blocks
from pallas_kernels.attention.tiles import PortableTiles, choose_score_gradient_tiles
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import PER_ROW, TMA_ALIGNMENT, Ref, div, grid_index, unravel
from pallas_kernels.gpu.sm80.fragments import TALL
from pallas_kernels.gpu.sm80.global_memory import Window
from pallas_kernels.gpu.sm80.shared_memory import Copies, Shared
from pallas_kernels.shapes import cdiv, pad_to_multiple, round_up
from pallas_kernels.target import Target


@functools.partial(jax.jit, static_argnames=("of_slopes", "target", "tiles"))
def gradient(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    d_out: jax.Array,
    statistics: tuple[jax.Array, jax.Array],
    mask: Mask,
    scoring: Scoring,
    *,
    of_slopes: bool,
    target: Target,
    tiles: PortableTiles | None = None,
) -> jax.Array:
    """Takes the operands of `backward.gradients`."""
    (batches, q_len, heads, _), (_, kv_len, kv_heads, _) = q.shape, k.shape
    tiles = tiles or choose_score_gradient_tiles(max(k.shape[3], v.shape[3]))
    operand, copies = scoring.slopes if of_slopes else scoring.bias, Copies(target)
    shape = (1, heads, 1, 1) if of_slopes else operand.shape
    owned = [size > 1 for size in shape]
    if not (is_matrix := owned[2] and owned[3]):  # XLA finishes the sum, from a tile for each head.
        owned = [True, True, not owned[3], owned[3]]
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
        smem, own = [Shared(ref, copies) for ref in buffers], unravel(grid_index("block"), outer)

        def add(place: Place, total: jax.Array) -> jax.Array:
            queries, keys = (
                (place.row, place.head),
                (place.column, div(place.head, heads // kv_heads)),
            )
            copies.wait()  # The last place's rows have been read.
            for i, where in enumerate((queries, keys) * 2):
                smem[i].fetch(blocks.rows_of(sources[i], place.batch, *where))
                copies.commit()
            terms = scoring.fetch((tiles.rows, tiles.block), place)
            rows = place.batch, place.head, pl.ds(place.row, tiles.rows)
            of_queries = [mosaic.load_global(ref.at[rows], PER_ROW) for ref in statistics]
            copies.wait(in_flight=2)
            scores = scoring.capped(blocks.product(smem[0], smem[1], k.shape[3]))
            scores = mask.apply_if_crossed(scores, place)
            copies.wait()
            d_weights = blocks.product(smem[2], smem[3], v.shape[3])
            d_scores, _ = scoring.pulled_back(scores, d_weights, of_queries, terms, place, False)
            return (
                total - d_scores * distances(total.shape, place) if of_slopes else total + d_scores
            )

        def visit(i: jax.Array, total: jax.Array) -> jax.Array:
            batch, head, q_block, kv_block = map(jnp.add, own, unravel(i, inner))
            corner = q_block * tiles.rows, kv_block * tiles.block
            place = Place(batch, head, *corner, mask.offset, mask.packed and jnp.bool(True))
            shows = mask.may_show(batch, head, q_block, kv_block)
            return lax.cond(shows, functools.partial(add, place), lambda total: total, total)

        total = lax.fori_loop(0, math.prod(inner), visit, TALL.zeros(tiles.rows, tiles.block))
        corner = *own[:2], own[2] * tiles.rows, own[3] * tiles.block
        Window(out, corner).store(total, TALL.sums, target)

    sources = [pad_to_multiple(x, TMA_ALIGNMENT) for x in (q, k, d_out, v)]
    sizes = zip((tiles.rows, tiles.block) * 2, sources, strict=True)
    height = q_len if owned[2] else min(q_len, tiles.rows)
    width = kv_len if owned[3] else min(kv_len, tiles.block)
    total = mosaic.launch(
        body,
        target,
        name="flash_attention_dslopes" if of_slopes else "flash_attention_dbias",
        out_type=jax.ShapeDtypeStruct(
            (*outer[:2], height, round_up(width, TMA_ALIGNMENT)),
            operand.dtype if is_matrix else jnp.float32,
        ),
        grid={"block": math.prod(outer)},
        scratch={"buffers": [blocks.buffer(1, *each) for each in sizes]},
        detect_races=False,  # To the simulator, each `Window.store` rewrites its whole array.
    )(
        sources,
        statistics,
        BlockMask.of(mask, q_len, kv_len, tiles.rows, tiles.block),
        BlockScoring.of(scoring, q_len, target),
    )[..., :width]
    summed = tuple(axis for axis in range(4) if shape[axis] != total.shape[axis])
    return (total.sum(summed) if summed else total).reshape(operand.shape).astype(operand.dtype)
