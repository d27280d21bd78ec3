"""Attention of one query per head over a cache, on Hopper.

Only the cache's bandwidth matters here. A thread block takes one K/V head, with all the query
heads of its group as the rows of a tile, and one split of that row's valid keys. See `split_kv`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.common import cascade, split_kv
from pallas_kernels.attention.common.cache import DecodingRows
from pallas_kernels.attention.common.online_softmax import scale_rows
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.attention.sm90 import blocks, fp8_blocks
from pallas_kernels.attention.tiles import PAGE_MULTIPLE, DecodeTiles, choose_decode_tiles
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import FOLDED, MMA_ROWS, PANEL, Index, Ref, Tile, TileType, mod
from pallas_kernels.gpu.sm80.global_memory import GlobalMatrix
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target


@functools.partial(jax.jit, static_argnames=("window", "target", "tiles", "cascades"))
def decode(
    q: jax.Array,
    caches: tuple[jax.Array, ...],
    rows: DecodingRows,
    scoring: Scoring,
    new: tuple[jax.Array, ...] = (),
    *,
    window: int | None,
    target: Target,
    tiles: DecodeTiles | None = None,
    cascades: bool = False,
) -> tuple[jax.Array, ...]:
    """Attends as `split_kv.launch` says. With `new`, the head size must be a multiple of 8."""
    k = caches[0]
    head_dim = q.shape[2]
    reach = split_kv.reach(rows, k, window)
    in_fp8 = k.dtype != q.dtype
    q_dtype = q.dtype
    dtype = jnp.float16 if in_fp8 else q_dtype  # The chip converts fp8 to float16.
    groups = split_kv.groups(q, k)
    tiles = tiles or choose_decode_tiles(rows.count * groups, reach, head_dim, target.sms, in_fp8)
    panels = cdiv(head_dim, PANEL)
    group = q.shape[1] // k.shape[2]
    tile_tokens = cascade.tile_tokens(group)
    prefixes = None
    if (
        cascades
        and tile_tokens > 0
        and tiles.splits == 1
        and window is None
        and scoring.slopes is None
    ):
        prefixes = cascade.plan(rows, k, groups, tile_tokens, target.sms)
    block_kv = tiles.block_kv
    pieces = 1 if rows.page_table is None else block_kv // PAGE_MULTIPLE

    def attend(
        split: split_kv.Split,
        q: Ref,
        k: Ref,
        v: Ref,
        outs: Sequence[Ref],
        **scratch: Ref,
    ) -> None:
        q_smem = scratch["q_smem"]
        k_smem = scratch["k_smem"]
        v_smem = scratch["v_smem"]

        def fetch_tile() -> None:
            assert split.part
            for i in range(group):
                run = q_smem[:, pl.ds(i * tile_tokens, tile_tokens)]
                place = 0, split.part.token, split.head * group + i
                blocks.fetch_head(split.part.q, *place, run, scratch["tile_landed"])

        split.either(
            lambda: blocks.fetch_head(q, split.query, 0, 0, q_smem, scratch["q_landed"]), fetch_tile
        )
        split.write_new()

        def places_of(i: jax.Array) -> Any:
            return blocks.places_of(split.locate, split.start + i * block_kv, block_kv, pieces)

        def fetch(source: Ref, smem: Any, landed: Ref, i: jax.Array, places: Any) -> None:
            slot = mod(i, tiles.stages)
            copy = fp8_blocks.fetch if in_fp8 else blocks.fetch_pieces
            block = smem.at[slot] if in_fp8 else smem[slot]
            pl.when(i < split.visits)(
                lambda: copy(source, places, split.head, block, landed.at[slot])
            )

        fetch_k = functools.partial(fetch, k, k_smem, scratch["k_landed"])
        fetch_v = functools.partial(fetch, v, v_smem, scratch["v_landed"])

        @contextlib.contextmanager
        def taken(
            smem: Any, landed: Ref, slot: Index, refill: Callable[[], None], valid: Any = None
        ) -> Iterator[Tile]:
            """Lends a slot once it has landed, and then refills it. fp8 is widened first."""
            plgpu.barrier_wait(landed.at[slot])
            if in_fp8:
                fp8_blocks.widen(smem.at[slot], scratch["wide"], valid, target)
                refill()
                yield scratch["wide"]
                mosaic.warpgroup_barrier(target)  # Every warp's wgmma has read it.
            else:
                if valid is not None:
                    pl.when(valid < block_kv)(lambda: blocks.clear_rows_from(valid, smem[slot]))
                yield smem[slot]
                refill()

        @pl.loop(0, tiles.stages)
        def _(i: jax.Array) -> None:
            fetch_k(i, places := places_of(i))
            fetch_v(i, places)

        def visit(i: jax.Array, carry: tuple) -> tuple:
            sums, softmax = carry
            slot = mod(i, tiles.stages)
            position = split.start + i * block_kv
            ahead = i + tiles.stages, places_of(i + tiles.stages)  # Read while the keys land.
            with taken(k_smem, scratch["k_landed"], slot, lambda: fetch_k(*ahead)) as keys:
                [scores] = blocks.products((q_smem, keys))
            softmax, weights, rescale = split.update(softmax, scores, position)
            valid = split.end - position
            with taken(v_smem, scratch["v_landed"], slot, lambda: fetch_v(*ahead), valid) as values:
                sums = scale_rows(sums, rescale)
                [sums] = blocks.add_products([sums], [(weights.astype(dtype), values)])
            return sums, softmax

        split.either(
            lambda: plgpu.barrier_wait(scratch["q_landed"]),
            lambda: plgpu.barrier_wait(scratch["tile_landed"]),
        )
        if dtype != q_dtype:
            fp8_blocks.convert_queries(q_smem, q_dtype)
        empty = blocks.zero_sums(panels), split.empty_softmax()
        sums, softmax = lax.fori_loop(0, split.visits, visit, empty)

        # Only the group's few rows are written, so they go from registers. TMA takes 1 µs longer.
        values = jnp.concatenate(scale_rows(sums, softmax.normalizer()), axis=1)
        logs_shape = MMA_ROWS, FOLDED if prefixes else values.shape[1]
        results = values, mosaic.spread(softmax.log_total(), logs_shape, 0)

        def store(outs: Sequence[Ref]) -> None:
            for out, result in zip(outs, results, strict=False):
                blocks.store_rows(result, GlobalMatrix(out, (*split.result, 0, 0)), target)

        split.either(lambda: store(outs), lambda: store(outs[2:]))

    kv_type: Any = TileType((tiles.stages, panels, block_kv, PANEL), dtype)
    if in_fp8:
        kv_type = plgpu.SMEM((tiles.stages, block_kv, panels * PANEL), k.dtype)
    landed = plgpu.Barrier(num_arrivals=pieces * (in_fp8 or panels), num_barriers=tiles.stages)
    scratch = {
        "q_smem": TileType((panels, MMA_ROWS, PANEL), dtype),
        "k_smem": kv_type,
        "v_smem": kv_type,
        **({"wide": TileType((panels, block_kv, PANEL), dtype)} if in_fp8 else {}),
        "q_landed": plgpu.Barrier(num_arrivals=panels),
        **({"tile_landed": plgpu.Barrier(num_arrivals=group * panels)} if prefixes else {}),
        "k_landed": landed,
        "v_landed": landed,
    }
    operands = lax.bitcast_convert_type(q, dtype), caches, rows, scoring, new
    return split_kv.launch(
        attend, "decode_attention", operands, window, tiles, target, scratch, q_dtype, prefixes
    )
