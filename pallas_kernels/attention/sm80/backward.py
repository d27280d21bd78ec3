"""Flash attention's backward pass on the portable tier: one kernel, launched twice.

As on Hopper, a thread block *holds* rows of one side and *streams* the other side past them, here
through two slots. Of a pair, the first is q or k, and the second the output's cotangent or v.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.common.block_mask import BlockMask
from pallas_kernels.attention.common.online_softmax import pulled_back
from pallas_kernels.attention.dropout import Dropout
from pallas_kernels.attention.mask import Mask
from pallas_kernels.attention.sm80 import blocks
from pallas_kernels.attention.tiles import BLOCK_Q, PortableTiles, choose_portable_backward_tiles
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
from pallas_kernels.gpu.sm80.fragments import DEPTH, TALL
from pallas_kernels.gpu.sm80.global_memory import Window
from pallas_kernels.gpu.sm80.shared_memory import Copies, Shared
from pallas_kernels.shapes import cdiv, pad_to_multiple, round_up
from pallas_kernels.target import Target


@functools.partial(jax.jit, static_argnames=("of_keys", "scale", "target", "tiles"))
def gradients(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    d_out: jax.Array,
    statistics: tuple[jax.Array, jax.Array],
    mask: Mask,
    dropout: Dropout | None,
    *,
    of_keys: bool,
    scale: float,
    target: Target,
    tiles: PortableTiles | None = None,
) -> list[jax.Array]:
    """As Hopper's `backward.gradients`."""
    head_dim, group, copies = q.shape[3], q.shape[2] // k.shape[2], Copies(target)
    tiles = tiles or choose_portable_backward_tiles(
        head_dim, of_keys, bool(dropout), target.capability
    )
    q, k, v, d_out = (pad_to_multiple(x, TMA_ALIGNMENT) for x in (q, k, v, d_out))
    held, streamed = ((k, v), (q, d_out)) if of_keys else ((q, d_out), (k, v))
    (batches, length, heads, _), rows, size = held[0].shape, tiles.rows, tiles.block
    parts, row_blocks = cdiv(head_dim, tiles.columns), cdiv(length, rows)
    width = round_up(cdiv(head_dim, parts), DEPTH)  # Of the gradients that a thread block sums.

    def body(
        held: tuple[Ref, Ref],
        streamed: tuple[Ref, Ref],
        statistics: tuple[Ref, Ref],
        mask: BlockMask,
        dropout: Dropout | None,
        results: list[Ref],
        buffers: list[list[Ref]],
    ) -> None:
        held_smem, streamed_smem, statistics_smem = jax.tree.map(
            lambda ref: Shared(ref, copies), buffers
        )
        batch, rank, head, part = unravel(grid_index("block"), (batches, row_blocks, heads, parts))
        row_block = rank if of_keys else row_blocks - 1 - rank  # The most work starts first.
        row, column = row_block * rows, part * width if parts > 1 else 0
        last, count = mask.blocks(batch, row_block)
        visits = count * group if of_keys else count

        def place(i: jax.Array) -> tuple[jax.Array, jax.Array]:
            """The streamed head and block of visit `i`."""
            if of_keys:
                return head * group + mod(i, group), last - div(i, group)
            return div(head, group), last - i

        def fetch(i: jax.Array) -> None:
            its_head, block = place(jnp.minimum(i, visits - 1))
            for source, smem in zip(streamed, streamed_smem, strict=True):
                smem[mod(i, 2)].fetch(blocks.rows_of(source, batch, block * size, its_head))
            for source, smem in zip(statistics, statistics_smem, strict=False):
                smem[mod(i, 2)].fetch(Window(source, (batch, its_head, block * size)))
            copies.commit()

        def visit(i: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            copies.wait()  # This visit's slot has landed, and the other has been read.
            fetch(i + 1)
            (its_head, block), pair = place(i), [smem[mod(i, 2)] for smem in streamed_smem]
            scores = mask.apply_if_crossed(
                blocks.product(held_smem[0], pair[0], head_dim), batch, row, block
            )
            d_weights = blocks.product(held_smem[1], pair[1], head_dim)
            of_queries = own or [
                plgpu.load(smem.ref.at[mod(i, 2), 0], layout=PER_COLUMN, optimized=False)
                for smem in statistics_smem
            ]
            where = batch, its_head if of_keys else head, row, block * size
            factors = pulled_back(
                scores, d_weights, of_queries, scale, dropout, *where, keys_are_rows=of_keys
            )
            # d_scores @ k is dQ; mirrored, d_scores @ q is dK, and weights @ d_out is dV.
            return [
                blocks.add_product(*each, column) for each in zip(sums, factors, pair, strict=False)
            ]

        for source, smem in zip(held, held_smem, strict=True):
            smem.fetch(blocks.rows_of(source, batch, row, head))
        fetch(jnp.int32(0))
        # Otherwise the queries' statistics come with each streamed block.
        of_rows = () if of_keys else statistics
        own = [load_global(ref.at[batch, head, pl.ds(row, rows)], PER_ROW) for ref in of_rows]
        sums = lax.fori_loop(0, visits, visit, [TALL.zeros(rows, width)] * len(results))
        factors = scale, dropout.gain if dropout else 1.0
        for result, total, factor in zip(results, sums, factors, strict=False):
            Window(result, (batch, row, head, column), 1).store(total * factor, TALL.sums, target)
        copies.drain()

    buffers = [
        [blocks.buffer(1, rows, q)] * 2,
        [blocks.buffer(2, size, q)] * 2,
        [plgpu.SMEM((2, 1, size), jnp.float32)] * 2 if of_keys else [],
    ]
    kernel = mosaic.launch(
        body,
        target,
        name="mma_flash_attention_dkv" if of_keys else "mma_flash_attention_dq",
        out_type=([jax.ShapeDtypeStruct(held[0].shape, q.dtype)] * (2 if of_keys else 1),),
        grid={"block": batches * row_blocks * heads * parts},
        scratch={"buffers": buffers},
    )
    mask = mask.mirror() if of_keys else mask
    block_mask = BlockMask.of(mask, length, streamed[0].shape[1], rows, size)
    dropout = jax.tree.map(lambda words: pad_to_multiple(words, BLOCK_Q), dropout)
    [results] = kernel(held, streamed, statistics, block_mask, dropout)
    return [x[..., :head_dim] for x in results]
