"""Flash attention's forward pass on the portable tier.

A thread block is one warpgroup, which holds some queries and visits their keys from last to first.
Keys and values have one buffer each, and either lands while the other is being multiplied. Several
thread blocks fit on an SM, so one's softmax overlaps another's matmuls.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.common.block_mask import BlockMask
from pallas_kernels.attention.common.block_scoring import BlockScoring
from pallas_kernels.attention.common.cache import Locate
from pallas_kernels.attention.common.online_softmax import Softmax, finished, scale_rows
from pallas_kernels.attention.mask import Mask
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.attention.sm80.heads import rows_of
from pallas_kernels.attention.tiles import BLOCK_Q, PortableTiles, choose_portable_forward_tiles
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import TMA_ALIGNMENT, Index, Ref, div, grid_index, unravel
from pallas_kernels.gpu.sm80 import products
from pallas_kernels.gpu.sm80.fragments import DEPTH, TALL
from pallas_kernels.gpu.sm80.shared_memory import Copies, Shared
from pallas_kernels.rope import Rope, apply_rope
from pallas_kernels.shapes import cdiv, pad_to_multiple, round_up
from pallas_kernels.target import Target

type _State = tuple[jax.Array, Softmax]


@functools.partial(jax.jit, static_argnames=("target", "with_totals", "tiles"))
def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    scoring: Scoring,
    q_rope: Rope | None,
    *,
    target: Target,
    with_totals: bool = False,
    tiles: PortableTiles | None = None,
) -> tuple[jax.Array, ...]:
    """Computes attention, with the contract of Hopper's `forward.attend`."""
    batches, q_len, heads, head_dim = q.shape
    _, kv_len, kv_heads, v_dim = v.shape
    tiles = tiles or choose_portable_forward_tiles(max(head_dim, v_dim), q_len, scoring.is_crowded)
    rows = tiles.rows
    size = tiles.block
    q_blocks = cdiv(q_len, rows)
    copies = Copies(target)

    def body(
        q: Ref,
        k: Ref,
        v: Ref,
        mask: BlockMask,
        scoring: BlockScoring,
        out: Ref,
        log_totals: list[Ref],
        buffers: list[Ref],
    ) -> None:
        batch, rank, head = unravel(grid_index("block"), (batches, q_blocks, heads))
        q_block = q_blocks - 1 - rank  # The last queries see the most keys, so they start first.
        row = q_block * rows
        smem = [Shared(ref, copies) for ref in buffers]
        smem[0].fetch(rows_of(q, batch, row, head))
        keys = Keys(
            k, v, lambda key: (batch, key), div(head, heads // kv_heads), mask, range(v_dim)
        )
        sums, softmax = visit_keys(keys, smem, (batch, head, q_block), scoring)
        [result] = finished([sums], softmax, scoring.gain, mask.valid_rows(batch, row))
        rows_of(out, batch, row, head).store(result, TALL.sums, target)
        for ref in log_totals:
            ref[batch, head, pl.ds(row, rows)] = softmax.log_total()
        copies.drain()

    q = q if q_rope is None else apply_rope(q, q_rope)
    q, k, v = (pad_to_multiple(x, TMA_ALIGNMENT) for x in (q, k, v))
    totals_type = jax.ShapeDtypeStruct((batches, heads, round_up(q_len, BLOCK_Q)), jnp.float32)
    result_type = jax.ShapeDtypeStruct((batches, q_len, heads, v.shape[3]), q.dtype)
    kernel = mosaic.launch(
        body,
        target,
        name="mma_flash_attention",
        out_type=(result_type, [totals_type] * with_totals),
        grid={"block": batches * q_blocks * heads},
        scratch={
            "buffers": [products.buffer(1, *each) for each in ((rows, q), (size, k), (size, v))]
        },
    )
    block_mask = BlockMask.of(mask, q_len, kv_len, rows, size)
    out, log_totals = kernel(q, k, v, block_mask, BlockScoring.of(scoring, q_len, target))
    return out[..., :v_dim], *log_totals


class Keys(NamedTuple):
    k: Ref
    v: Ref
    locate: Locate
    head: Index
    mask: BlockMask
    columns: range  # Those of `v` that are the values.


def visit_keys(
    keys: Keys,
    smem: Sequence[Shared],
    place: tuple[Index, Index, Index],
    scoring: BlockScoring,
) -> _State:
    """Runs the main loop for the queries at `place`, which is their batch, head and block.

    `smem` has buffers for the queries, whose copy must have been started, the keys and the values.
    """
    q_smem, k_smem, v_smem = smem
    batch, head, q_block = place
    mask = keys.mask
    copies = q_smem.copies
    size = mask.block_kv
    row = q_block * mask.block_q
    visits = mask.visits(batch, head, q_block)
    valid = mask.valid_keys(batch)

    def fetch(source: Ref, buffer: Shared, i: jax.Array, column: int = 0) -> None:
        position = visits.block(jnp.minimum(i, visits.total - 1))[0] * size
        page, offset = keys.locate(position)
        count = jnp.where(i < visits.total, valid - position, 0)  # After the last, nothing is read.
        buffer.fetch(rows_of(source, page, offset, keys.head, offset + count, column))
        copies.commit()

    def visit(i: jax.Array, state: _State) -> _State:
        sums, softmax = state
        place = mask.place(batch, head, row, visits, i)
        copies.wait()  # The keys have landed, and the last values have been read.
        fetch(keys.v, v_smem, i, keys.columns.start)
        terms = scoring.fetch((mask.block_q, size), place)
        scores = products.product(q_smem, k_smem, keys.k.shape[3])
        copies.wait()  # The values have landed, and the keys have been read.
        fetch(keys.k, k_smem, i + 1)
        scores = mask.apply_if_crossed(scoring.capped(scores), place)
        softmax, weights, rescale = scoring.update(softmax, scores, terms, place, mask.mask.causal)
        [sums] = scale_rows([sums], rescale)
        return products.add_product(sums, weights, v_smem), softmax

    fetch(keys.k, k_smem, jnp.int32(0))
    zeros = TALL.zeros(mask.block_q, round_up(len(keys.columns), DEPTH))
    return lax.fori_loop(0, visits.total, visit, (zeros, scoring.empty_softmax(mask.block_q, head)))
