"""Attention of prompts over a paged cache, on Hopper.

This is the forward kernel with another list of work: chunks of up to 128 queries, whose number
and lengths are data, and whose keys are found through the page table.

Pairs of thread blocks that share two heads' keys by multicast are 7% slower. Grouping the work by
K/V head, for L2, gains nothing.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.common.block_mask import BlockMask
from pallas_kernels.attention.common.block_scoring import BlockScoring
from pallas_kernels.attention.common.cache import through_pages
from pallas_kernels.attention.common.online_softmax import Softmax, finished
from pallas_kernels.attention.paging import Chunks, PagedRows
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.attention.sm90 import blocks, forward, fp8_blocks, schedule
from pallas_kernels.attention.tiles import (
    BLOCK_Q,
    PAGE_MULTIPLE,
    choose_forward_tiles,
    choose_fp8_forward_tiles,
)
from pallas_kernels.gpu.mosaic import MMA_ROWS, PANEL, Index, Ref, Tile, div, mod
from pallas_kernels.gpu.sm80.global_memory import GlobalMatrix
from pallas_kernels.shapes import round_up
from pallas_kernels.target import Target


@functools.partial(jax.jit, static_argnames=("window", "target"))
def attend(
    out: jax.Array,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    rows: PagedRows,
    scoring: Scoring,
    *,
    window: int | None,
    target: Target,
) -> jax.Array:
    """Completes `out`, which has the results of the rows with one query."""
    in_fp8 = k.dtype != q.dtype
    chunks = rows.chunks(len(q), BLOCK_Q, k.shape[1])
    tiles = (choose_fp8_forward_tiles if in_fp8 else choose_forward_tiles)(q.shape[2])
    workers = min(target.sms, len(chunks.row) * q.shape[1])
    plan = Plan(workers, q.shape[1], tiles.block_kv, window)
    pieces = tiles.block_kv // PAGE_MULTIPLE
    kind = _Fp8Block if in_fp8 else _Block
    landing = {}
    if in_fp8:
        codes = plgpu.SMEM((2, tiles.block_kv, round_up(q.shape[2], PANEL)), k.dtype)
        landed = plgpu.Barrier(num_arrivals=pieces, num_barriers=2)
        landing = {"codes": codes, "codes_landed": landed}
        q = lax.bitcast_convert_type(q, jnp.float16)  # The chip converts fp8 to float16.

    def block(out: Ref, q: Ref, k: Ref, v: Ref, work: Any, scoring: Any, **scratch: Any) -> Any:
        turns = functools.partial(plan.each_turn, work, k)
        return kind(tiles, turns, q, k, v, scoring, None, out, [], **scratch)

    kernel = forward.launch(
        block,
        "paged_prefill",
        (q, k, v),
        (),
        workers,
        tiles,
        target,
        pieces,
        1,
        out.dtype,
        **landing,
    )
    work_list = chunks, rows.page_table
    block_scoring = BlockScoring.of(scoring, len(q), target)
    return kernel(out[None], q[None], k, v, work_list, block_scoring)[0][0]


@dataclasses.dataclass(frozen=True)
class Plan:
    """How the chunks' heads are dealt to the workers."""

    workers: int
    heads: int
    block_kv: int
    window: int | None

    def each_turn(
        self, work_list: tuple[Chunks, Ref], pages: Ref, body: forward.TurnBody
    ) -> tuple[Index, Index]:
        chunks, page_table = work_list

        def look_up(turn: Index) -> tuple[jax.Array, ...]:
            item = schedule.dealt(jnp.int32(turn), self.workers)
            index = jnp.minimum(div(item, self.heads), chunks.row.shape[0] - 1)
            return mod(item, self.heads), *(ref[index] for ref in chunks[1:])

        def run(turn: jax.Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
            step, (head, row, first_token, q_len, kv_len) = state
            following = look_up(turn + 1)  # A turn ahead, which hides the latency of its loads.
            mask = BlockMask.of_chunk(q_len, kv_len, self.window, BLOCK_Q, self.block_kv)
            locate = through_pages(page_table, row, mask.kv_len, pages)
            work = forward.Work(0, head, 0, mask.visits(0, head, 0), mask, locate, first_token)
            body(turn, work, step)
            return step + work.visits.total, following

        turns = schedule.turns(chunks.count[0] * self.heads, self.workers)
        return turns, lax.fori_loop(0, turns, run, (jnp.int32(0), look_up(0)))[0]


class _Block(forward.Block):
    """A forward block that stores no more than its chunk's rows."""

    def store(
        self, sums: list[jax.Array], softmax: Softmax, work: forward.Work, consumer: jax.Array
    ) -> None:
        panels = finished(sums, softmax)
        token = work.origin + work.row
        valid = work.mask.q_len - work.row

        @pl.when(valid >= MMA_ROWS)
        def _() -> None:
            blocks.store_head(panels, self.staging[consumer], self.out, 0, token, work.head)

        @pl.when((valid > 0) & (valid < MMA_ROWS))  # TMA would overwrite the next row's tokens.
        def _() -> None:
            for i, panel in enumerate(panels):
                window = GlobalMatrix(self.out, (0, token, work.head, i * PANEL), 1, token + valid)
                blocks.store_rows(panel, window, self.scoring.target)


@dataclasses.dataclass(frozen=True)
class _Fp8Block(_Block):
    """A block whose keys and values land in `codes`, from where the producer widens them."""

    codes: Ref
    codes_landed: Ref

    @property
    def producer_registers(self) -> int:
        return 56

    def prepare_queries(self, q: Tile, work: forward.Work) -> None:
        if self.out.dtype != self.q.dtype:
            fp8_blocks.convert_queries(q, self.out.dtype)

    def fetch_blocks(self, work: forward.Work, head: jax.Array, step: jax.Array) -> None:
        sides = (self.k, self.k_ring, self.k_smem), (self.v, self.v_ring, self.v_smem)

        def fetch(side: int, i: Index) -> None:
            @pl.when(i < work.visits.total)
            def _() -> None:
                start = work.visits.block(i)[0] * self.tiles.block_kv
                places = blocks.places_of(work.locate, start, self.tiles.block_kv, self.pieces)
                codes = self.codes.at[side]
                landed = self.codes_landed.at[side]
                fp8_blocks.fetch(sides[side][0], places, head, codes, landed)

        fetch(0, 0)
        fetch(1, 0)

        @pl.loop(0, work.visits.total)
        def _(i: jax.Array) -> None:
            keys = work.mask.valid_keys(0) - work.visits.block(i)[0] * self.tiles.block_kv
            for side, (_, ring, smem) in enumerate(sides):
                slot = ring.claim(step + i)
                plgpu.barrier_wait(self.codes_landed.at[side])
                valid = keys if side else None  # The mask hides other keys, but not NaN values.
                fp8_blocks.widen(self.codes.at[side], smem[slot], valid, self.scoring.target, 4)
                plgpu.barrier_arrive(ring.full.at[slot])
                fetch(side, i + 1)
