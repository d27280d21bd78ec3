"""Flash attention's forward pass on Hopper.

One block sits on each core and walks over blocks of queries. A producer warpgroup streams
keys and values through shared memory. Each consumer warpgroup owns 64 queries, and visits
their keys from last to first, so that the block on the causal diagonal is outside the loop.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.attention import blocks
from pallas_kernels.attention.block_mask import BlockMask
from pallas_kernels.attention.blocks import Softmax
from pallas_kernels.attention.mask import Mask
from pallas_kernels.attention.schedule import Schedule
from pallas_kernels.attention.tiles import ForwardTiles, choose_forward_tiles
from pallas_kernels.mosaic import (
    MMA_ROWS,
    PANEL,
    TMA_ALIGNMENT,
    WGMMA,
    Ref,
    Tile,
    TileType,
    div,
    mod,
    span,
)
from pallas_kernels.ring import Ring
from pallas_kernels.rope import Rope, rotate
from pallas_kernels.shapes import cdiv, pad_to_multiple
from pallas_kernels.target import Target


@functools.partial(jax.jit, static_argnames=("scale", "target", "tiles"))
def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    q_rope: Rope | None,
    *,
    scale: float,
    target: Target,
    tiles: ForwardTiles | None = None,
) -> jax.Array:
    """As `reference.attend`."""
    (batch, q_len, heads, head_dim), (_, kv_len, kv_heads, _) = q.shape, k.shape
    tiles = tiles or choose_forward_tiles(head_dim)
    consumers, panels = tiles.consumers, cdiv(head_dim, PANEL)
    q_blocks = cdiv(q_len, tiles.block_q)
    kv_heads_in_l2 = max(1, tiles.l2 * 2**20 // (4 * kv_len * head_dim))
    section = min(kv_heads_in_l2 * (heads // kv_heads), batch * heads)
    workers = min(target.cores, batch * heads * q_blocks)
    schedule = Schedule(batch * heads, q_blocks, section, workers)

    def ring(copies: int, slots: int) -> tuple[plgpu.Barrier, plgpu.Barrier]:
        return tuple(plgpu.Barrier(num_arrivals=n, num_barriers=slots) for n in (copies, consumers))

    def body(*refs: Ref, q_ring: Ref, k_ring: Ref, v_ring: Ref, **scratch: Ref) -> None:
        rings = {
            "q_ring": Ring(*q_ring, tiles.q_stages),
            "k_ring": Ring(*k_ring, tiles.stages),
            "v_ring": Ring(*v_ring, tiles.stages),
        }
        block = _Block(scale, target, tiles, schedule, *refs, **rings, **scratch)
        warpgroup = lax.axis_index("warpgroup")
        pl.when(warpgroup == consumers)(block.produce)
        pl.when(warpgroup < consumers)(lambda: block.consume(warpgroup))

    q, k, v = (pad_to_multiple(x, TMA_ALIGNMENT) for x in (q, k, v))
    kv_type = TileType((tiles.stages, panels, tiles.block_kv, PANEL), q.dtype)
    kernel = mosaic.launch(
        body,
        target,
        name="flash_attention",
        out_type=jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid={"worker": workers},
        warpgroups=consumers + 1,
        scratch={
            "q_smem": TileType((tiles.q_stages, consumers, panels, MMA_ROWS, PANEL), q.dtype),
            "k_smem": kv_type,
            "v_smem": kv_type,
            "staging": TileType((consumers, min(panels, 2), MMA_ROWS, PANEL), q.dtype),
            "q_ring": ring(consumers * panels, tiles.q_stages),
            "k_ring": ring(panels, tiles.stages),
            "v_ring": ring(panels, tiles.stages),
            "ragged_v_landed": plgpu.Barrier(num_arrivals=panels),
            "baton": plgpu.Barrier(num_barriers=consumers),
        },
    )
    block_mask = BlockMask.of(mask, q_len, kv_len, tiles.block_q, tiles.block_kv)
    q_rope = jax.tree.map(lambda table: pad_to_multiple(table, tiles.block_q, 1), q_rope)
    return kernel(q, k, v, block_mask, q_rope)[..., :head_dim]


class _Work(NamedTuple):
    """One turn: a block of queries, and the blocks of keys from `last` down."""

    batch: jax.Array
    head: jax.Array
    row: jax.Array
    last: jax.Array
    count: jax.Array


@dataclasses.dataclass(frozen=True)
class _Block:
    """One block's view of the kernel: global refs, shared memory and barriers."""

    scale: float
    target: Target
    tiles: ForwardTiles
    schedule: Schedule
    q: Ref
    k: Ref
    v: Ref
    mask: BlockMask
    q_rope: tuple[Ref, Ref] | None
    out: Ref
    q_smem: Tile
    k_smem: Tile
    v_smem: Tile
    staging: Tile
    q_ring: Ring
    k_ring: Ring
    v_ring: Ring
    ragged_v_landed: Ref
    baton: Ref

    @property
    def panels(self) -> int:
        return self.k_smem.mma.shape[1]

    def locate(self, turn: jax.Array) -> _Work:
        head, q_block = self.schedule.block(turn)
        batch, head = div(head, self.q.shape[2]), mod(head, self.q.shape[2])
        return _Work(batch, head, q_block * self.tiles.block_q, *self.mask.blocks(batch, q_block))

    def produce(self) -> None:
        plgpu.set_max_registers(
            40 if self.tiles.consumers == 2 else 32, action="decrease"
        )  # Leave the registers to the consumers.
        group, turns = self.q.shape[2] // self.k.shape[2], self.schedule.turns()

        def fetch_turn(turn: jax.Array, step: jax.Array) -> jax.Array:
            work = self.locate(turn)
            slot = self.q_ring.claim(turn)
            for i in range(self.tiles.consumers):
                row, landed = work.row + i * MMA_ROWS, self.q_ring.landed(slot)
                blocks.fetch_head(self.q, work.batch, row, work.head, self.q_smem[slot, i], landed)

            @pl.loop(0, work.count)
            def _(i: jax.Array) -> None:
                where = work.batch, (work.last - i) * self.tiles.block_kv, div(work.head, group)
                slot = self.k_ring.claim(step + i)
                blocks.fetch_head(self.k, *where, self.k_smem[slot], self.k_ring.landed(slot))
                self.fetch_values(*where, self.v_ring.claim(step + i))

            return step + work.count

        steps = lax.fori_loop(0, turns, fetch_turn, jnp.int32(0))
        self.q_ring.drain(turns)
        self.k_ring.drain(steps)
        self.v_ring.drain(steps)

    def fetch_values(
        self, batch: jax.Array, start: jax.Array, head: jax.Array, slot: jax.Array
    ) -> None:
        fetch = functools.partial(blocks.fetch_head, self.v, batch, start, head, self.v_smem[slot])
        landed = self.v_ring.landed(slot)
        if self.mask.mask.kv_lengths is None:
            return fetch(landed)
        valid = self.mask.valid_keys(batch) - start

        def fetch_and_clear() -> None:
            fetch(self.ragged_v_landed)
            plgpu.barrier_wait(self.ragged_v_landed)
            blocks.clear_rows_from(valid, self.v_smem[slot])
            for _ in range(self.panels):  # In place of the copies' own arrivals.
                plgpu.barrier_arrive(landed)

        lax.cond(valid < self.tiles.block_kv, fetch_and_clear, lambda: fetch(landed))

    def consume(self, consumer: jax.Array) -> None:
        plgpu.set_max_registers(232 if self.tiles.consumers == 2 else 160, action="increase")
        pl.when(consumer == self.tiles.consumers - 1)(lambda: self.pass_baton(consumer))

        def attend_turn(turn: jax.Array, step: jax.Array) -> jax.Array:
            work = self.locate(turn)
            work = work._replace(row=work.row + consumer * MMA_ROWS)
            q = self.q_smem[self.q_ring.wait(turn), consumer]
            if self.q_rope is not None:
                self.rotate_queries(q, work)
            attend = self.attend_overlapped if self.tiles.overlap else self.attend_simple
            sums, softmax = attend(q, work, step, consumer, turn)
            self.store(blocks.scale_rows(sums, softmax.normalizer()), work, consumer)
            return step + work.count

        lax.fori_loop(0, self.schedule.turns(), attend_turn, jnp.int32(0))
        pl.when(consumer == 0)(lambda: self.take_baton(consumer))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def take_baton(self, consumer: jax.Array) -> None:
        if self.tiles.pingpong:
            plgpu.barrier_wait(self.baton.at[consumer])

    def pass_baton(self, consumer: jax.Array) -> None:
        if self.tiles.pingpong:
            plgpu.barrier_arrive(self.baton.at[mod(consumer + 1, self.tiles.consumers)])

    def attend_simple(self, q, work, step, consumer, turn):
        def visit(apply, i, carry):
            sums, softmax = carry
            scores = blocks.scores(q, self.k_smem[self.k_ring.wait(step + i)])
            self.k_ring.release(step + i)
            self.take_baton(consumer)
            scores = apply(scores, work.batch, work.row, work.last - i)
            softmax, weights, fade = softmax.update(scores, self.scale)
            sums = blocks.scale_rows(sums, fade)
            weights = weights.astype(self.q.dtype)
            v = self.v_smem[self.v_ring.wait(step + i)]

            def go(refs):
                self.pass_baton(consumer)
                blocks.start_values(refs, weights, v)

            sums = mosaic.accumulate(sums, go, self.target)[0]
            self.v_ring.release(step + i)
            return sums, softmax

        carry = visit(self.mask.apply, 0, (blocks.zero_sums(self.panels), Softmax.empty()))
        carry = lax.fori_loop(
            1, work.count, functools.partial(visit, self.mask.apply_before_last), carry
        )
        self.q_ring.release(turn)
        return carry

    def attend_overlapped(
        self, q: Tile, work: _Work, step: jax.Array, consumer: jax.Array, turn: jax.Array
    ) -> tuple[list[jax.Array], Softmax]:
        # The last block of keys: only its scores, for now.
        scores = blocks.scores(q, self.k_smem[self.k_ring.wait(step)])
        self.k_ring.release(step)
        scores = self.mask.apply(scores, work.batch, work.row, work.last)
        softmax, weights, _ = Softmax.empty().update(scores, self.scale)

        def visit(i: jax.Array, carry: tuple) -> tuple:
            sums, softmax, weights = carry

            def overlap(sums_accs: list[Ref], scores_acc: Ref) -> tuple:
                k = self.k_smem[self.k_ring.wait(step + i)]
                v = self.v_smem[self.v_ring.wait(step + i - 1)]
                self.take_baton(consumer)
                blocks.start_scores(scores_acc, q, k)
                blocks.start_values(sums_accs, weights, v)
                self.pass_baton(consumer)
                scores = plgpu.wgmma_accumulator_load(scores_acc, wait_n=self.panels)
                self.k_ring.release(step + i)
                scores = self.mask.apply_before_last(scores, work.batch, work.row, work.last - i)
                return softmax.update(scores, self.scale)

            scores_type = plgpu.ACC(weights.shape, jnp.float32)
            sums, (softmax, weights, fade) = mosaic.accumulate(
                sums,
                lambda refs: pl.run_scoped(functools.partial(overlap, refs), scores_type),
                self.target,
            )
            self.v_ring.release(step + i - 1)
            return blocks.scale_rows(sums, fade), softmax, weights.astype(self.q.dtype)

        carry = blocks.zero_sums(self.panels), softmax, weights.astype(self.q.dtype)
        sums, softmax, weights = lax.fori_loop(1, work.count, visit, carry)
        self.q_ring.release(turn)

        # The first block's values.
        final = step + work.count - 1
        sums = blocks.add_values(sums, weights, self.v_smem[self.v_ring.wait(final)], self.target)
        self.v_ring.release(final)
        return sums, softmax

    def rotate_queries(self, q: Tile, work: _Work) -> None:
        head_dim = self.q.shape[3]
        rows = pl.ds(work.row, MMA_ROWS)
        cos, sin = (
            mosaic.load_global(
                table.at[rows] if table.ndim == 2 else table.at[work.batch, rows], WGMMA
            )
            for table in self.q_rope or ()
        )
        padded = jnp.concatenate(
            [plgpu.load(q[i].mma, layout=WGMMA) for i in range(self.panels)], 1
        )
        head = rotate(padded[:, :head_dim].astype(jnp.float32), cos, sin).astype(padded.dtype)
        if head_dim % PANEL:
            head = jnp.concatenate([head, padded[:, head_dim:]], axis=1)
        for i in range(self.panels):
            q[i].mma[...] = head[:, i * PANEL : (i + 1) * PANEL]
        plgpu.commit_smem()

    def store(self, panels: list[jax.Array], work: _Work, consumer: jax.Array) -> None:
        buffers, q_lengths = self.staging.mma.shape[1], self.mask.mask.q_lengths
        for i, panel in enumerate(panels):
            if q_lengths is not None:
                valid = blocks.indices(panel.shape, 0) < q_lengths[work.batch] - work.row
                panel = jnp.where(valid, panel, 0)
            if i % buffers == 0:  # Wait for the copies that last used the staging panels.
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            where = work.batch, span(work.row, MMA_ROWS), work.head, span(i * PANEL, PANEL)
            mosaic.store_panel(panel, self.staging[consumer, i % buffers], self.out.at[where])
