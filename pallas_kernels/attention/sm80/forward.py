"""Flash attention's forward pass on the portable tier.

A thread block is one warpgroup, which holds some queries and visits their keys from last to first.
Keys and values have one buffer each, and either lands while the other is being multiplied. Several
thread blocks fit on an SM, so one's softmax overlaps another's matmuls.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.common.block_mask import BlockMask
from pallas_kernels.attention.common.cache import Locate
from pallas_kernels.attention.common.online_softmax import Softmax, finished, kept, scale_rows
from pallas_kernels.attention.dropout import Dropout
from pallas_kernels.attention.mask import Mask
from pallas_kernels.attention.sm80 import blocks
from pallas_kernels.attention.tiles import BLOCK_Q, PortableTiles, choose_portable_forward_tiles
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import TMA_ALIGNMENT, Index, Ref, div, grid_index, unravel
from pallas_kernels.gpu.sm80.fragments import DEPTH, TALL
from pallas_kernels.gpu.sm80.shared_memory import Copies, Shared
from pallas_kernels.rope import Rope, apply_rope
from pallas_kernels.shapes import cdiv, pad_to_multiple, round_up
from pallas_kernels.target import Target

type _State = tuple[jax.Array, Softmax]


@functools.partial(jax.jit, static_argnames=("scale", "target", "for_gradient", "tiles"))
def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    q_rope: Rope | None,
    dropout: Dropout | None,
    *,
    scale: float,
    target: Target,
    for_gradient: bool = False,
    tiles: PortableTiles | None = None,
) -> Any:
    """As Hopper's `forward.attend`."""
    (batches, q_len, heads, head_dim), (_, kv_len, kv_heads, _) = q.shape, k.shape
    tiles = tiles or choose_portable_forward_tiles(head_dim, q_len)
    rows, size, q_blocks = tiles.rows, tiles.block, cdiv(q_len, tiles.rows)
    copies = Copies(target)

    def body(
        q: Ref,
        k: Ref,
        v: Ref,
        mask: BlockMask,
        dropout: Dropout | None,
        out: Ref,
        log_totals: list[Ref],
        buffers: list[Ref],
    ) -> None:
        batch, rank, head = unravel(grid_index("block"), (batches, q_blocks, heads))
        q_block = q_blocks - 1 - rank  # The last queries see the most keys, so they start first.
        row, smem = q_block * rows, [Shared(ref, copies) for ref in buffers]
        smem[0].fetch(blocks.rows_of(q, batch, row, head))
        keys = Keys(k, v, lambda key: (batch, key), div(head, heads // kv_heads), mask)
        sums, softmax = visit_keys(keys, smem, (batch, head, q_block), head_dim, scale, dropout)
        [result] = finished([sums], softmax, dropout, mask.valid_rows(batch, row))
        blocks.rows_of(out, batch, row, head).store(result, TALL.sums, target)
        for ref in log_totals:
            ref[batch, head, pl.ds(row, rows)] = softmax.log_total()
        copies.drain()

    q = q if q_rope is None else apply_rope(q, q_rope)
    q, k, v = (pad_to_multiple(x, TMA_ALIGNMENT) for x in (q, k, v))
    totals_type = jax.ShapeDtypeStruct((batches, heads, round_up(q_len, BLOCK_Q)), jnp.float32)
    kernel = mosaic.launch(
        body,
        target,
        name="mma_flash_attention",
        out_type=(jax.ShapeDtypeStruct(q.shape, q.dtype), [totals_type] if for_gradient else []),
        grid={"block": batches * q_blocks * heads},
        scratch={"buffers": [blocks.buffer(1, count, q) for count in (rows, size, size)]},
    )
    dropout = jax.tree.map(lambda words: pad_to_multiple(words, BLOCK_Q), dropout)
    out, log_totals = kernel(q, k, v, BlockMask.of(mask, q_len, kv_len, rows, size), dropout)
    return (out[..., :head_dim], *log_totals) if for_gradient else out[..., :head_dim]


class Keys(NamedTuple):
    k: Ref
    v: Ref
    locate: Locate
    head: Index
    mask: BlockMask


def visit_keys(
    keys: Keys,
    smem: Sequence[Shared],
    place: tuple[Index, Index, Index],
    head_dim: int,
    scale: float,
    dropout: Dropout | None = None,
) -> _State:
    """The main loop, for the queries at `place`: their batch, head and block.

    `smem` has buffers for the queries, whose copy must have been started, the keys and the values.
    """
    (q_smem, k_smem, v_smem), (batch, head, q_block), mask = smem, place, keys.mask
    copies, size, row = q_smem.copies, mask.block_kv, q_block * mask.block_q
    (last, visits), valid = mask.blocks(batch, q_block), mask.valid_keys(batch)

    def fetch(source: Ref, buffer: Shared, i: jax.Array) -> None:
        position = jnp.maximum(last - i, 0) * size
        page, offset = keys.locate(position)
        count = jnp.where(i < visits, valid - position, 0)  # After the last visit, nothing is read.
        buffer.fetch(blocks.rows_of(source, page, offset, keys.head, offset + count))
        copies.commit()

    def visit(i: jax.Array, state: _State) -> _State:
        sums, softmax = state
        copies.wait()  # The keys have landed, and the last values have been read.
        fetch(keys.v, v_smem, i)
        scores = blocks.product(q_smem, k_smem, head_dim)
        copies.wait()  # The values have landed, and the keys have been read.
        fetch(keys.k, k_smem, i + 1)
        scores = mask.apply_if_crossed(scores, batch, row, last - i)
        softmax, weights, rescale = softmax.update(scores, scale)
        if dropout:
            keeps = kept(dropout, weights.shape, batch, head, row, (last - i) * size)
            weights = jnp.where(keeps, weights, 0)
        [sums] = scale_rows([sums], rescale)
        return blocks.add_product(sums, weights, v_smem), softmax

    fetch(keys.k, k_smem, jnp.int32(0))
    empty = TALL.zeros(mask.block_q, round_up(head_dim, DEPTH)), Softmax.empty(mask.block_q)
    return lax.fori_loop(0, visits, visit, empty)
