"""Attention of one query per head over a cache, on the portable tier.

As on Hopper, a block takes one K/V head, with its group's queries as rows, and a share of the keys.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention.common import split_kv
from pallas_kernels.attention.common.cache_write import append
from pallas_kernels.attention.common.online_softmax import Softmax, scale_rows
from pallas_kernels.attention.sm80 import blocks
from pallas_kernels.attention.tiles import DecodeTiles, choose_portable_decode_tiles
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import MMA_ROWS, TMA_ALIGNMENT, Ref, grid_index, mod, unravel
from pallas_kernels.gpu.sm80.fragments import DEPTH, TALL
from pallas_kernels.gpu.sm80.global_memory import Window
from pallas_kernels.gpu.sm80.shared_memory import Copies, Shared
from pallas_kernels.shapes import pad_to_multiple, round_up
from pallas_kernels.target import Target

type _State = tuple[jax.Array, Softmax]


@functools.partial(jax.jit, static_argnames=("scale", "window", "target", "tiles"))
def decode(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    lengths: jax.Array,
    new: tuple[jax.Array, ...] = (),
    *,
    scale: float,
    window: int | None,
    target: Target,
    tiles: DecodeTiles | None = None,
) -> tuple[jax.Array, ...]:
    """As `reference.decode`. With `new`, the head size must be a multiple of 8."""
    (batches, heads, head_dim), (_, capacity, kv_heads, _) = q.shape, k.shape
    reach, copies = min(capacity, window or capacity), Copies(target)
    tiles = tiles or choose_portable_decode_tiles(batches * kv_heads, reach, head_dim, target.sms)
    size, stages = tiles.block_kv, tiles.stages
    grouped = q.reshape(batches * kv_heads, heads // kv_heads, 1, head_dim)
    grouped, k, v = (pad_to_multiple(x, TMA_ALIGNMENT) for x in (grouped, k, v))

    def body(
        k: Ref, v: Ref, q: Ref, lengths: Ref, new: tuple[Ref, ...], *outs: Ref, buffers: list[Ref]
    ) -> None:
        q_smem, k_smem, v_smem = (Shared(ref, copies) for ref in buffers)
        batch, split, head = unravel(grid_index("block"), (batches, tiles.splits, kv_heads))
        length = lengths[batch]
        append((k, v), new, batch, head, length, split == tiles.splits - 1, target)
        start, end, count = split_kv.share(length, capacity, reach, split, tiles)
        end = jnp.minimum(end, start + count * size)

        def fetch(i: jax.Array) -> None:
            for source, smem in (k, k_smem), (v, v_smem):
                smem[mod(i, stages)].fetch(
                    blocks.rows_of(source, batch, start + i * size, head, end)
                )
            copies.commit()

        def visit(i: jax.Array, state: _State) -> _State:
            (sums, softmax), slot = state, mod(i, stages)
            copies.wait(in_flight=stages - 2)  # This slot has landed, and the last has been read.
            fetch(i + stages - 1)
            scores = blocks.product(q_smem, k_smem[slot], head_dim)
            visible = mosaic.indices(scores.shape, 1) < end - start - i * size
            softmax, weights, rescale = softmax.update(jnp.where(visible, scores, -jnp.inf), scale)
            [sums] = scale_rows([sums], rescale)
            return blocks.add_product(sums, weights, v_smem[slot]), softmax

        q_smem.fetch(blocks.rows_of(q, batch * kv_heads + head, 0, 0))
        lax.fori_loop(0, stages - 1, lambda i, _: fetch(i), None)
        first = TALL.zeros(MMA_ROWS, round_up(head_dim, DEPTH)), Softmax.empty()
        sums, softmax = lax.fori_loop(0, count, visit, first)
        log_total = mosaic.spread(softmax.log_total(), sums.shape, 0)
        results = *scale_rows([sums], softmax.normalizer()), log_total
        for out, result in zip(outs, results, strict=False):
            Window(out, (split, batch * kv_heads + head, 0, 0)).store(result, TALL.sums, target)
        copies.drain()

    out_type = split_kv.result_types(grouped, tiles.splits)
    kernel = mosaic.launch(
        body,
        target,
        name="mma_decode_attention",
        out_type=out_type,
        grid={"block": batches * tiles.splits * kv_heads},
        scratch={"buffers": [blocks.buffer(1, MMA_ROWS, k), *[blocks.buffer(stages, size, k)] * 2]},
        in_place=len(new),
    )
    results = kernel(k, v, grouped, lengths, new)
    return split_kv.merged(results[: len(out_type)], q, target), *results[len(out_type) :]
