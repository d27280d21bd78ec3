"""Attention of one query per head over a cache, on Hopper.

Only the cache's bandwidth matters here. A block takes one K/V head, with all the query heads
of its group as the rows of a tile, and an equal share of that row's valid keys. See `splits`.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.common import split_kv
from pallas_kernels.attention.common.cache_write import append
from pallas_kernels.attention.common.online_softmax import Softmax, scale_rows
from pallas_kernels.attention.sm90 import blocks
from pallas_kernels.attention.tiles import DecodeTiles, choose_decode_tiles
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import (
    MMA_ROWS,
    PANEL,
    TMA_ALIGNMENT,
    Ref,
    Tile,
    TileType,
    grid_index,
    mod,
    span,
)
from pallas_kernels.shapes import cdiv, pad_to_multiple
from pallas_kernels.target import Target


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
    (batch, heads, head_dim), (_, capacity, kv_heads, _) = q.shape, k.shape
    reach = min(capacity, window or capacity)
    tiles = tiles or choose_decode_tiles(batch * kv_heads, reach, head_dim, target.sms)
    panels, block_kv = cdiv(head_dim, PANEL), tiles.block_kv
    grouped = q.reshape(batch * kv_heads, heads // kv_heads, 1, head_dim)
    grouped, k, v = (pad_to_multiple(x, TMA_ALIGNMENT) for x in (grouped, k, v))

    def body(
        k: Ref,
        v: Ref,
        q: Ref,
        lengths: Ref,
        new: tuple[Ref, ...],
        *outs: Ref,
        staging: Tile,
        **scratch: Ref,
    ) -> None:
        row, split, head = map(grid_index, ("batch", "split", "head"))
        q_smem, k_smem, v_smem = scratch["q_smem"], scratch["k_smem"], scratch["v_smem"]
        blocks.fetch_head(q, row * kv_heads + head, 0, 0, q_smem, scratch["q_landed"])

        length = lengths[row]
        append((k, v), new, row, head, length, split == tiles.splits - 1, target)
        start, end, count = split_kv.share(length, capacity, reach, split, tiles)

        def fetch(source: Ref, smem: Tile, landed: Ref, i: jax.Array) -> None:
            slot = mod(i, tiles.stages)
            where = row, start + i * block_kv, head
            pl.when(i < count)(
                lambda: blocks.fetch_head(source, *where, smem[slot], landed.at[slot])
            )

        fetch_k = functools.partial(fetch, k, k_smem, scratch["k_landed"])
        fetch_v = functools.partial(fetch, v, v_smem, scratch["v_landed"])

        @pl.loop(0, tiles.stages)
        def _(i: jax.Array) -> None:
            fetch_k(i)
            fetch_v(i)

        def visit(i: jax.Array, carry: tuple) -> tuple:
            sums, softmax = carry
            slot, valid = mod(i, tiles.stages), end - start - i * block_kv
            plgpu.barrier_wait(scratch["k_landed"].at[slot])
            [scores] = blocks.products((q_smem, k_smem[slot]))
            fetch_k(i + tiles.stages)
            scores = jnp.where(mosaic.indices(scores.shape, 1) < valid, scores, -jnp.inf)
            softmax, weights, rescale = softmax.update(scores, scale)
            plgpu.barrier_wait(scratch["v_landed"].at[slot])
            pl.when(valid < block_kv)(lambda: blocks.clear_rows_from(valid, v_smem[slot]))
            sums = scale_rows(sums, rescale)
            [sums] = blocks.add_products([sums], [(weights.astype(q.dtype), v_smem[slot])])
            fetch_v(i + tiles.stages)
            return sums, softmax

        plgpu.barrier_wait(scratch["q_landed"])
        sums, softmax = lax.fori_loop(0, count, visit, (blocks.zero_sums(panels), Softmax.empty()))

        log_total = mosaic.spread(softmax.log_total(), sums[0].shape, 0)
        results = scale_rows(sums, softmax.normalizer()), [log_total] * panels
        buffers, _, width = staging.mma.shape
        sent = 0
        for out, result in zip(outs, results, strict=False):
            for column in range(0, head_dim, width):
                if sent >= buffers:
                    plgpu.wait_smem_to_gmem(buffers - 1, wait_read_only=True)
                part = result[column // PANEL][:, column % PANEL : column % PANEL + width]
                where = split, row * kv_heads + head, span(0, MMA_ROWS), span(column, width)
                mosaic.store_panel(part, staging[sent % buffers], out.at[where])
                sent += 1
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    out_type = split_kv.result_types(grouped, tiles.splits)
    out_dtype = out_type[0].dtype
    kv_type = TileType((tiles.stages, panels, block_kv, PANEL), q.dtype)
    landed = plgpu.Barrier(num_arrivals=panels, num_barriers=tiles.stages)
    kernel = mosaic.launch(
        body,
        target,
        name="decode_attention",
        out_type=out_type,
        grid={"batch": batch, "split": tiles.splits, "head": kv_heads},
        scratch={
            "q_smem": TileType((panels, MMA_ROWS, PANEL), q.dtype),
            "k_smem": kv_type,
            "v_smem": kv_type,
            "staging": TileType((2, MMA_ROWS, mosaic.panel_width(out_dtype)), out_dtype),
            "q_landed": plgpu.Barrier(num_arrivals=panels),
            "k_landed": landed,
            "v_landed": landed,
        },
        detect_races=not new,
        in_place=len(new),
    )
    results = kernel(k, v, grouped, lengths, new)
    return split_kv.merged(results[: len(out_type)], q, target), *results[len(out_type) :]
