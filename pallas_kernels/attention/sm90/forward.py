"""Flash attention's forward pass on Hopper.

There is one persistent thread block per SM, which loops over blocks of queries. A producer
warpgroup streams keys and values through shared memory. Each consumer warpgroup owns 64 queries,
and visits their keys from last to first, so that the block on the causal diagonal is outside the
loop. The two consumers alternate, as in FlashAttention-3's ping-pong. Without a mask, pairs of
thread blocks visit the same keys, and share them by multicast.

Each consumer waits for its own matmuls. Overlapping them with its softmax as well is slower than
the ping-pong alone, and so are three consumers.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.common.block_mask import BlockMask, Visits
from pallas_kernels.attention.common.block_scoring import BlockScoring
from pallas_kernels.attention.common.cache import Locate
from pallas_kernels.attention.common.online_softmax import Softmax, finished, scale_rows
from pallas_kernels.attention.mask import Mask
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.attention.sm90 import blocks
from pallas_kernels.attention.sm90.schedule import Schedule
from pallas_kernels.attention.tiles import BLOCK_Q, ForwardTiles, choose_forward_tiles, pairs_up
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import (
    MMA_ROWS,
    PANEL,
    TMA_ALIGNMENT,
    WGMMA,
    Index,
    Ref,
    Tile,
    TileType,
    div,
)
from pallas_kernels.gpu.ring import Ring
from pallas_kernels.rope import Rope, rotate
from pallas_kernels.shapes import cdiv, pad_to_multiple, round_up
from pallas_kernels.target import Target

_CONSUMERS = BLOCK_Q // MMA_ROWS

type _State = tuple[list[jax.Array], Softmax]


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
    tiles: ForwardTiles | None = None,
) -> tuple[jax.Array, ...]:
    """Computes `reference.attend` and, if asked, `Softmax.log_total` as `[batch, heads, rows]`."""
    batch, q_len, heads, head_dim = q.shape
    _, kv_len, kv_heads, v_dim = v.shape
    is_plain = not jax.tree.leaves((mask, scoring))
    tiles = tiles or choose_forward_tiles(max(head_dim, v_dim), has_spare_registers=is_plain)
    if mask.hides_nothing and pairs_up(batch * heads, q_len, target.sms):
        tiles = dataclasses.replace(tiles, cluster=2)
    bytes_per_head = 2 * kv_len * (head_dim + v_dim) * kv_heads / heads
    clusters = target.sms // tiles.cluster
    rows = cdiv(q_len, tiles.cluster)
    schedule = Schedule.of(batch, heads, rows, bytes_per_head, clusters, scoring.bias)
    q, k, v = (pad_to_multiple(x, TMA_ALIGNMENT) for x in (q, k, v))
    totals_type = jax.ShapeDtypeStruct((batch, heads, round_up(q_len, BLOCK_Q)), jnp.float32)
    result_type = jax.ShapeDtypeStruct((batch, q_len, heads, v.shape[3]), q.dtype)
    out_type = result_type, [totals_type] * with_totals

    def block(q: Ref, k: Ref, v: Ref, mask: BlockMask, *others: Any, **scratch: Any) -> Block:
        turns = functools.partial(each_turn, schedule, mask, tiles.cluster)
        return Block(tiles, turns, q, k, v, *others, **scratch)

    kernel = launch(block, "flash_attention", (q, k, v), out_type, schedule.workers, tiles, target)
    block_mask = BlockMask.of(mask, q_len, kv_len, BLOCK_Q, tiles.block_kv)
    q_rope = jax.tree.map(lambda table: pad_to_multiple(table, BLOCK_Q, 1), q_rope)
    out, log_totals = kernel(q, k, v, block_mask, BlockScoring.of(scoring, q_len, target), q_rope)
    return out[..., :v_dim], *log_totals


def launch(
    make_block: Callable[..., "Block"],
    name: str,
    qkv: tuple[jax.Array, jax.Array, jax.Array],
    out_type: Any,
    workers: int,
    tiles: ForwardTiles,
    target: Target,
    pieces: int = 1,
    in_place: int = 0,
    out_dtype: Any = None,
    **more_scratch: Any,
) -> Callable[..., Any]:
    """Makes the kernel. Each panel of a block of keys arrives in this many `pieces`."""
    panels, v_panels = (cdiv(x.shape[-1], PANEL) for x in qkv[1:])
    dtype = qkv[0].dtype
    # A block in fp8 is not copied into its slot. The producer writes it there.
    k_copies, v_copies = (n * pieces if qkv[1].dtype == dtype else 1 for n in (panels, v_panels))

    def body(*refs: Ref, **scratch: Ref) -> None:
        for ring in "q_ring", "k_ring", "v_ring":
            scratch[ring] = Ring(*scratch[ring])
        block = make_block(*refs, pieces=pieces, **scratch)
        warpgroup = lax.axis_index("warpgroup")
        pl.when(warpgroup == _CONSUMERS)(block.produce)
        pl.when(warpgroup < _CONSUMERS)(lambda: block.consume(warpgroup))

    return mosaic.launch(
        body,
        target,
        name=name,
        out_type=out_type,
        grid={"worker": workers},
        cluster=tiles.cluster,
        warpgroups=_CONSUMERS + 1,
        in_place=in_place,
        scratch={
            "q_smem": TileType((tiles.q_stages, _CONSUMERS, panels, MMA_ROWS, PANEL), dtype),
            "k_smem": TileType((tiles.stages, panels, tiles.block_kv, PANEL), dtype),
            "v_smem": TileType((tiles.stages, v_panels, tiles.block_kv, PANEL), dtype),
            "staging": TileType(
                (_CONSUMERS, min(v_panels, 2), MMA_ROWS, PANEL), out_dtype or dtype
            ),
            "q_ring": Ring.barriers(tiles.q_stages, _CONSUMERS * panels, _CONSUMERS),
            "k_ring": Ring.barriers(tiles.stages, k_copies, _CONSUMERS, tiles.cluster),
            "v_ring": Ring.barriers(tiles.stages, v_copies, _CONSUMERS, tiles.cluster),
            "ragged_v_landed": plgpu.Barrier(num_arrivals=v_panels * pieces),
            "ping_pong": plgpu.Barrier(num_barriers=_CONSUMERS),
            **more_scratch,
        },
    )


class Work(NamedTuple):
    """One turn: a block of queries, and the blocks of keys that it visits."""

    batch: Index
    head: jax.Array
    row: Index
    visits: Visits
    mask: BlockMask
    locate: Locate
    origin: Index = 0  # Where the rows start, along the second axis of q and of the result.


type TurnBody = Callable[[jax.Array, Work, jax.Array], None]  # It also takes the turn's first step.
type EachTurn = Callable[[TurnBody], tuple[Index, Index]]  # It counts the turns and the steps.


def each_turn(
    schedule: Schedule, mask: BlockMask, together: int, body: TurnBody
) -> tuple[Index, Index]:
    """Goes through this worker's turns, in each of which a cluster has `together` blocks."""

    def run(turn: jax.Array, step: jax.Array) -> jax.Array:
        batch, head, q_block = schedule.block(turn)
        if together > 1:
            q_block = q_block * together + lax.axis_index("cluster")
        visits = mask.visits(batch, head, q_block)
        work = Work(batch, head, q_block * BLOCK_Q, visits, mask, lambda key: (batch, key))
        body(turn, work, step)
        return step + visits.total

    return (turns := schedule.turns()), lax.fori_loop(0, turns, run, jnp.int32(0))


@dataclasses.dataclass(frozen=True)
class Block:
    """One thread block's view of the kernel: global refs, shared memory and barriers."""

    tiles: ForwardTiles
    each_turn: EachTurn
    q: Ref
    k: Ref
    v: Ref
    scoring: BlockScoring
    q_rope: tuple[Ref, Ref] | None
    out: Ref
    log_totals: list[Ref]
    pieces: int
    q_smem: Tile
    k_smem: Tile
    v_smem: Tile
    staging: Tile
    q_ring: Ring
    k_ring: Ring
    v_ring: Ring
    ragged_v_landed: Ref
    ping_pong: Ref

    @property
    def producer_registers(self) -> int:
        """The registers of each of the producer's threads. The consumers get the rest."""
        return 24 if self.tiles.q_in_registers else 40

    @property
    def v_panels(self) -> int:
        return self.v_smem.mma.shape[1]

    def produce(self) -> None:
        plgpu.set_max_registers(self.producer_registers, action="decrease")

        def fetch_turn(turn: jax.Array, work: Work, step: jax.Array) -> None:
            slot = self.q_ring.claim(turn)
            for i in range(_CONSUMERS):
                row = work.origin + work.row + i * MMA_ROWS
                landed = self.q_ring.full.at[slot]
                blocks.fetch_head(self.q, work.batch, row, work.head, self.q_smem[slot, i], landed)
            self.fetch_blocks(work, div(work.head, self.q.shape[2] // self.k.shape[2]), step)

        turns, steps = self.each_turn(fetch_turn)
        self.q_ring.drain(turns)
        self.k_ring.drain(steps)
        self.v_ring.drain(steps)

    def fetch_blocks(self, work: Work, head: jax.Array, step: jax.Array) -> None:
        """Copies one K/V head's keys and values into the rings, for a whole turn."""

        @pl.loop(0, work.visits.total)
        def _(i: jax.Array) -> None:
            start = work.visits.block(i)[0] * self.tiles.block_kv
            places = blocks.places_of(work.locate, start, self.tiles.block_kv, self.pieces)
            copy = functools.partial(blocks.fetch_pieces, multicast=self.tiles.cluster > 1)
            slot = self.k_ring.claim(step + i)
            copy(self.k, places, head, self.k_smem[slot], self.k_ring.full.at[slot])
            slot = self.v_ring.claim(step + i)
            fetch = functools.partial(copy, self.v, places, head, self.v_smem[slot])
            self.fetch_values(fetch, work, start, slot)

    def fetch_values(
        self, fetch: Callable[[Ref], None], work: Work, start: jax.Array, slot: jax.Array
    ) -> None:
        landed = self.v_ring.full.at[slot]
        if not work.mask.has_padded_keys:
            return fetch(landed)
        valid = work.mask.valid_keys(work.batch) - start

        def fetch_and_clear() -> None:
            fetch(self.ragged_v_landed)
            plgpu.barrier_wait(self.ragged_v_landed)
            blocks.clear_rows_from(valid, self.v_smem[slot])
            for _ in range(self.v_panels * self.pieces):  # In place of the copies' own arrivals.
                plgpu.barrier_arrive(landed)

        lax.cond(valid < self.tiles.block_kv, fetch_and_clear, lambda: fetch(landed))

    def consume(self, consumer: jax.Array) -> None:
        plgpu.set_max_registers((504 - self.producer_registers) // _CONSUMERS, action="increase")
        pl.when(consumer == 1)(lambda: plgpu.barrier_arrive(self.ping_pong.at[0]))

        def attend_turn(turn: jax.Array, work: Work, step: jax.Array) -> None:
            work = work._replace(row=work.row + consumer * MMA_ROWS)
            q = self.q_smem[self.q_ring.wait(turn), consumer]
            self.prepare_queries(q, work)
            kept = [plgpu.load(q[i].mma, layout=WGMMA) for i in range(self.tiles.q_in_registers)]

            def visit(apply_mask: Callable[..., jax.Array], i: Index, state: _State) -> _State:
                return self.visit(consumer, work, q, kept, i, step + i, apply_mask, state)

            empty = self.scoring.empty_softmax(MMA_ROWS, work.head)
            state = visit(work.mask.apply, 0, (blocks.zero_sums(self.v_panels), empty))
            if_crossed = functools.partial(work.mask.apply_if_crossed, may_be_last=False)
            sums, softmax = lax.fori_loop(
                1, work.visits.total, functools.partial(visit, if_crossed), state
            )
            self.q_ring.release(turn)
            self.store(sums, softmax, work, consumer)

        self.each_turn(attend_turn)
        pl.when(consumer == 0)(lambda: plgpu.barrier_wait(self.ping_pong.at[0]))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def visit(
        self,
        consumer: Index,
        work: Work,
        q: Tile,
        kept: list[jax.Array],
        i: Index,
        step: Index,
        apply_mask: Callable[..., jax.Array],
        state: _State,
    ) -> _State:
        """Folds one block of keys and values into the running sums."""
        sums, softmax = state
        place = work.mask.place(work.batch, work.head, work.row, work.visits, i)
        terms = self.scoring.fetch((MMA_ROWS, self.tiles.block_kv), place)
        [scores] = blocks.products((q, self.k_smem[self.k_ring.wait(step)]), kept=kept)
        self.k_ring.release(step)
        scores = self.scoring.capped(scores)

        # Ping-pong: only one consumer at a time computes a softmax, so the other one's matmuls
        # keep the tensor cores busy meanwhile.
        plgpu.barrier_wait(self.ping_pong.at[consumer])
        softmax, weights, rescale = self.scoring.update(
            softmax, apply_mask(scores, place), terms, place, work.mask.mask.causal
        )
        sums = scale_rows(sums, rescale)
        weights = weights.astype(self.q.dtype)
        v = self.v_smem[self.v_ring.wait(step)]
        plgpu.barrier_arrive(self.ping_pong.at[1 - consumer])

        [sums] = blocks.add_products([sums], [(weights, v)])
        self.v_ring.release(step)
        return sums, softmax

    def prepare_queries(self, q: Tile, work: Work) -> None:
        """Applies any RoPE."""
        if self.q_rope is None:
            return
        rows = pl.ds(work.row, MMA_ROWS)
        panels = q.mma.shape[0]
        cos, sin = (
            mosaic.load_global(
                table.at[rows] if table.ndim == 2 else table.at[work.batch, rows], WGMMA
            )
            for table in self.q_rope
        )
        whole = jnp.concatenate([plgpu.load(q[i].mma, layout=WGMMA) for i in range(panels)], 1)
        head = rotate(whole.astype(jnp.float32), cos, sin).astype(whole.dtype)
        for i in range(panels):
            q[i].mma[...] = head[:, i * PANEL : (i + 1) * PANEL]
        plgpu.commit_smem()

    def store(
        self, sums: list[jax.Array], softmax: Softmax, work: Work, consumer: jax.Array
    ) -> None:
        valid = work.mask.valid_rows(work.batch, work.row)
        panels = finished(sums, softmax, self.scoring.gain, valid)
        blocks.store_head(panels, self.staging[consumer], self.out, work.batch, work.row, work.head)
        for ref in self.log_totals:
            ref[work.batch, work.head, pl.ds(work.row, MMA_ROWS)] = softmax.log_total()
