"""Attention of prompts over a paged cache, on the portable tier.

Each thread block runs the forward kernel's main loop for one head of one chunk of queries.
"""

import functools

import jax
from jax.experimental import pallas as pl

from pallas_kernels.attention.common.block_mask import BlockMask
from pallas_kernels.attention.common.block_scoring import BlockScoring
from pallas_kernels.attention.common.cache import through_pages
from pallas_kernels.attention.common.online_softmax import finished
from pallas_kernels.attention.paging import Chunks, PagedRows
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.attention.sm80.forward import Keys, visit_keys
from pallas_kernels.attention.sm80.heads import rows_of
from pallas_kernels.attention.tiles import choose_portable_forward_tiles
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Ref, div, grid_index, mod
from pallas_kernels.gpu.sm80 import products
from pallas_kernels.gpu.sm80.fragments import TALL
from pallas_kernels.gpu.sm80.shared_memory import Copies, Shared
from pallas_kernels.target import Target


@functools.partial(jax.jit, static_argnames=("window", "columns", "target"))
def attend(
    out: jax.Array,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    rows: PagedRows,
    scoring: Scoring,
    *,
    window: int | None,
    columns: range,
    target: Target,
) -> jax.Array:
    """Completes `out`, which has the results of the rows with one query, for these `columns`."""
    tokens, heads, head_dim = q.shape
    copies = Copies(target)
    tiles = choose_portable_forward_tiles(head_dim, tokens)

    def body(
        out: Ref,
        q: Ref,
        k: Ref,
        v: Ref,
        chunks: Chunks,
        page_table: Ref,
        scoring: BlockScoring,
        buffers: list[Ref],
    ) -> None:
        index = div(grid_index("block"), heads)
        head = mod(grid_index("block"), heads)

        @pl.when(index < chunks.count[0])
        def _() -> None:
            lengths = chunks.q_len[index], chunks.kv_len[index]
            mask = BlockMask.of_chunk(*lengths, window, tiles.rows, tiles.block)
            token = chunks.first_token[index]
            smem = [Shared(ref, copies) for ref in buffers]
            smem[0].fetch(rows_of(q, 0, token, head))
            locate = through_pages(page_table, chunks.row[index], mask.kv_len, k)
            keys = Keys(k, v, locate, div(head, heads // k.shape[2]), mask, columns)
            sums, softmax = visit_keys(keys, smem, (0, head, 0), scoring)
            [result] = finished([sums], softmax)
            rows_of(out, 0, token, head, token + mask.q_len).store(result, TALL.sums, target)
            copies.drain()

    chunks = rows.chunks(tokens, tiles.rows, k.shape[1])
    sizes = (tiles.rows, head_dim), (tiles.block, head_dim), (tiles.block, len(columns))
    return mosaic.launch(
        body,
        target,
        name="mma_paged_prefill",
        out_type=(),
        in_place=1,
        grid={"block": len(chunks.row) * heads},
        scratch={"buffers": [products.buffer(1, count, q, width) for count, width in sizes]},
    )(out[None], q[None], k, v, chunks, rows.page_table, BlockScoring.of(scoring, tokens, target))[
        0
    ][0]
