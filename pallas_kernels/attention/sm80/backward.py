"""Flash attention's backward pass on the portable tier: one kernel, launched for each side.

As on Hopper, a thread block *holds* rows of one side and *streams* the other side past them, here
through two slots. Of a pair, the first is q or k, and the second the output's cotangent or v.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.common.block_mask import BlockMask, Place
from pallas_kernels.attention.common.block_scoring import BlockScoring
from pallas_kernels.attention.mask import Mask
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.attention.sm80.heads import rows_of
from pallas_kernels.attention.tiles import (
    PortableTiles,
    Wanted,
    choose_portable_backward_tiles,
)
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import (
    PER_COLUMN,
    PER_ROW,
    TMA_ALIGNMENT,
    Ref,
    div,
    grid_index,
    load_global,
    mod,
    unravel,
)
from pallas_kernels.gpu.sm80 import products
from pallas_kernels.gpu.sm80.fragments import DEPTH, TALL
from pallas_kernels.gpu.sm80.global_memory import GlobalMatrix
from pallas_kernels.gpu.sm80.shared_memory import Copies, Shared
from pallas_kernels.shapes import cdiv, pad_to_multiple, round_up
from pallas_kernels.target import Target


@functools.partial(jax.jit, static_argnames=("wanted", "target", "tiles", "columns"))
def gradients(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    d_out: jax.Array,
    statistics: tuple[jax.Array, jax.Array],
    mask: Mask,
    scoring: Scoring,
    *,
    wanted: Wanted,
    target: Target,
    tiles: PortableTiles | None = None,
    columns: range | None = None,
) -> list[jax.Array]:
    """Returns the `wanted` gradients, with the contract of Hopper's `backward.gradients`.

    With `columns`, it returns only those, and saves shared memory by streaming through one slot.
    """
    group = q.shape[2] // k.shape[2]
    copies = Copies(target)
    of_keys = wanted != "q"
    tiles = tiles or choose_portable_backward_tiles(
        max(k.shape[3], v.shape[3]), of_keys, scoring.is_crowded, target.capability
    )
    widths = [len(columns) if columns else (q, k, v)["qkv".index(x)].shape[3] for x in wanted]
    slots = 1 if columns else 2
    q, k, v, d_out = (pad_to_multiple(x, TMA_ALIGNMENT) for x in (q, k, v, d_out))
    held, streamed = ([k, v], [q, d_out]) if of_keys else ([q, d_out], [k, v])
    held = held[:1] if wanted == "v" else held  # dV needs only the weights.
    batches, length, heads, _ = held[0].shape
    rows = tiles.rows
    size = tiles.block
    row_blocks = cdiv(length, rows)
    streamed_heads = group if of_keys else 1

    def body(
        held: list[Ref],
        streamed: list[Ref],
        statistics: tuple[Ref, Ref],
        mask: BlockMask,
        scoring: BlockScoring,
        results: list[Ref],
        buffers: list[list[Ref]],
    ) -> None:
        held_smem, streamed_smem, statistics_smem = jax.tree.map(
            lambda ref: Shared(ref, copies), buffers
        )
        batch, rank, head = unravel(grid_index("block"), (batches, row_blocks, heads))
        row_block = rank if of_keys else row_blocks - 1 - rank  # The most work starts first.
        row = row_block * rows
        visits = mask.visits(batch, head, row_block)
        count = visits.total * streamed_heads

        def place_of(i: jax.Array) -> Place:
            query_head = head * streamed_heads + mod(i, streamed_heads)
            return mask.place(batch, query_head, row, visits, div(i, streamed_heads))

        def fetch(i: jax.Array) -> None:
            place = place_of(jnp.minimum(i, count - 1))
            its_head = place.head if of_keys else div(head, group)
            for source, smem in zip(streamed, streamed_smem, strict=True):
                smem[mod(i, slots)].fetch(rows_of(source, batch, place.column, its_head))
            for source, smem in zip(statistics, statistics_smem, strict=False):
                smem[mod(i, slots)].fetch(GlobalMatrix(source, (batch, its_head, place.column)))
            copies.commit()

        def visit(i: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            copies.wait()  # This visit's slot has landed, and the other has been read.
            if slots > 1:
                fetch(i + 1)
            place = place_of(i)
            first, second = (smem[mod(i, slots)] for smem in streamed_smem)
            terms = scoring.fetch((rows, size), place)
            scores = scoring.capped(products.product(held_smem[0], first, k.shape[3]))
            scores = mask.apply_if_crossed(scores, place)
            d_weights = (
                None if wanted == "v" else products.product(held_smem[1], second, v.shape[3])
            )
            of_queries = own or [
                plgpu.load(smem.ref.at[mod(i, slots), 0], layout=PER_COLUMN, optimized=False)
                for smem in statistics_smem
            ]
            d_scores, weights = scoring.pulled_back(scores, d_weights, of_queries, terms, place)
            # d_scores @ k is dQ; mirrored, d_scores @ q is dK, and weights @ d_out is dV.
            pairs = ((weights, second) if name == "v" else (d_scores, first) for name in wanted)
            add = functools.partial(products.add_product, column=columns.start if columns else 0)
            sums = [add(x, *pair) for x, pair in zip(sums, pairs, strict=True)]
            if slots == 1:
                copies.wait()  # The slot has been read.
                fetch(i + 1)
            return sums

        for source, smem in zip(held, held_smem, strict=True):
            smem.fetch(rows_of(source, batch, row, head))
        fetch(jnp.int32(0))
        # Otherwise the queries' statistics come with each streamed block.
        of_rows = () if of_keys else statistics
        own = [load_global(ref.at[batch, head, pl.ds(row, rows)], PER_ROW) for ref in of_rows]
        zeros = [TALL.zeros(rows, round_up(width, DEPTH)) for width in widths]
        sums = lax.fori_loop(0, count, visit, zeros)
        for name, result, total in zip(wanted, results, sums, strict=True):
            factor = scoring.gain if name == "v" else scoring.scoring.scale
            rows_of(result, batch, row, head).store(total * factor, TALL.sums, target)
        copies.drain()

    buffers = [
        [products.buffer(1, rows, x) for x in held],
        [products.buffer(slots, size, x) for x in streamed],
        [plgpu.SMEM((slots, 1, size), jnp.float32)] * 2 if of_keys else [],
    ]
    shapes = [(batches, length, heads, round_up(width, TMA_ALIGNMENT)) for width in widths]
    kernel = mosaic.launch(
        body,
        target,
        name=f"mma_flash_attention_d{wanted}",
        out_type=([jax.ShapeDtypeStruct(shape, q.dtype) for shape in shapes],),
        grid={"block": batches * row_blocks * heads},
        scratch={"buffers": buffers},
    )
    mask = mask.mirror() if of_keys else mask
    block_mask = BlockMask.of(mask, length, streamed[0].shape[1], rows, size, streamed_heads)
    block_scoring = BlockScoring.of(scoring, length, target, of_keys)
    [results] = kernel(held, streamed, statistics, block_mask, block_scoring)
    return [x[..., :width] for x, width in zip(results, widths, strict=True)]
