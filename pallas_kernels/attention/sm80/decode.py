"""Attention of one query per head over a cache, on the portable tier.

As on Hopper, a thread block takes one K/V head, with its group's queries as rows, and one split
of the keys.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention.common import split_kv
from pallas_kernels.attention.common.cache import DecodingRows
from pallas_kernels.attention.common.online_softmax import Softmax, scale_rows
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.attention.sm80.heads import rows_of
from pallas_kernels.attention.tiles import DecodeTiles, choose_portable_decode_tiles
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import MMA_ROWS, Ref, mod
from pallas_kernels.gpu.sm80 import products
from pallas_kernels.gpu.sm80.fragments import DEPTH, TALL
from pallas_kernels.gpu.sm80.global_memory import GlobalMatrix
from pallas_kernels.gpu.sm80.shared_memory import Copies, Shared
from pallas_kernels.shapes import round_up
from pallas_kernels.target import Target

type _State = tuple[jax.Array, Softmax]


@functools.partial(jax.jit, static_argnames=("window", "target", "tiles", "columns"))
def decode(
    q: jax.Array,
    caches: tuple[jax.Array, ...],
    rows: DecodingRows,
    scoring: Scoring,
    new: tuple[jax.Array, ...] = (),
    *,
    window: int | None,
    columns: range,
    target: Target,
    tiles: DecodeTiles | None = None,
) -> tuple[jax.Array, ...]:
    """Attends as `split_kv.launch` says, to these `columns` of the values.

    With `new`, the head size must be a multiple of 8.
    """
    k = caches[0]
    head_dim = q.shape[2]
    reach = split_kv.reach(rows, k, window)
    copies = Copies(target)
    heads = rows.count * split_kv.groups(q, k)
    tiles = tiles or choose_portable_decode_tiles(heads, reach, head_dim, target.sms)
    size = tiles.block_kv
    stages = tiles.stages

    def attend(
        split: split_kv.Split, q: Ref, k: Ref, v: Ref, outs: Sequence[Ref], buffers: list[Ref]
    ) -> None:
        q_smem, k_smem, v_smem = (Shared(ref, copies) for ref in buffers)
        keys = k, k_smem, 0
        values = v, v_smem, columns.start
        split.write_new()
        end = jnp.minimum(split.end, split.start + split.visits * size)

        def fetch(i: jax.Array, *sides: tuple[Ref, Shared, int]) -> None:
            position = split.start + i * size
            page, offset = split.locate(position)
            for source, smem, column in sides:
                block = rows_of(source, page, offset, split.head, offset + end - position, column)
                smem[mod(i, stages)].fetch(block)
            copies.commit()

        def visit(i: jax.Array, state: _State) -> _State:
            sums, softmax = state
            slot = mod(i, stages)
            copies.wait()  # This slot's keys have landed, and the last slot has been read.
            fetch(i + 1, keys, values) if stages > 1 else fetch(i, values)
            scores = products.product(q_smem, k_smem[slot], head_dim)
            if stages == 1:  # Keys and values each land while the others are being multiplied.
                copies.wait()
                fetch(i + 1, keys)
            softmax, weights, rescale = split.update(softmax, scores, split.start + i * size)
            [sums] = scale_rows([sums], rescale)
            return products.add_product(sums, weights, v_smem[slot]), softmax

        q_smem.fetch(rows_of(q, split.query, 0, 0))
        fetch(jnp.int32(0), *(keys, values)[:stages])
        first = TALL.zeros(MMA_ROWS, round_up(len(columns), DEPTH)), split.empty_softmax()
        sums, softmax = lax.fori_loop(0, split.visits, visit, first)
        log_total = mosaic.spread(softmax.log_total(), sums.shape, 0)
        results = *scale_rows([sums], softmax.normalizer()), log_total
        for out, result in zip(outs, results, strict=False):
            GlobalMatrix(out, (*split.result, 0, 0)).store(result, TALL.sums, target)
        copies.drain()

    blocks = (products.buffer(stages, size, k, width) for width in (head_dim, len(columns)))
    scratch = {"buffers": [products.buffer(1, MMA_ROWS, q), *blocks]}
    operands = q, caches, rows, scoring, new
    return split_kv.launch(
        attend, "mma_decode_attention", operands, window, tiles, target, scratch, width=len(columns)
    )
