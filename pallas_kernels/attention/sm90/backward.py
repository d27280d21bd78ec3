"""Flash attention's backward pass on Hopper: one kernel, launched twice.

A thread block *holds* 128 rows of one side and *streams* the other side past them, recomputing the
softmax weights from each query's saved log-sum-exp. Holding q and the output's cotangent, and
streaming k and v, gives q's gradient. The mirror image gives k's and v's, summed over the group's
heads. Each gradient is summed in one place, so the result is deterministic.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.common.block_mask import BlockMask
from pallas_kernels.attention.common.online_softmax import pulled_back
from pallas_kernels.attention.dropout import Dropout
from pallas_kernels.attention.mask import Mask
from pallas_kernels.attention.sm90 import blocks
from pallas_kernels.attention.sm90.schedule import Schedule
from pallas_kernels.attention.tiles import BLOCK_Q, BackwardTiles, choose_backward_tiles
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import (
    MMA_ROWS,
    PANEL,
    PER_COLUMN,
    PER_ROW,
    TMA_ALIGNMENT,
    Index,
    Ref,
    Tile,
    TileType,
    div,
    load_global,
    mod,
)
from pallas_kernels.gpu.ring import Ring
from pallas_kernels.shapes import cdiv, pad_to_multiple
from pallas_kernels.target import Target

CONSUMERS = BLOCK_Q // MMA_ROWS

type _Sums = list[list[jax.Array]]  # The panels of each gradient.


@functools.partial(jax.jit, static_argnames=("of_keys", "scale", "target", "tiles"))
def gradients(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    d_out: jax.Array,
    statistics: tuple[jax.Array, jax.Array],
    mask: Mask,
    dropout: Dropout | None,
    *,
    of_keys: bool,
    scale: float,
    target: Target,
    tiles: BackwardTiles | None = None,
) -> list[jax.Array]:
    """Returns `[d_k, d_v]` or `[d_q]`. `statistics` are as `vjp.backward` makes them."""
    tiles = tiles or choose_backward_tiles(q.shape[3], of_keys, dropout is not None)
    name = "flash_attention_dkv" if of_keys else "flash_attention_dq"
    block = functools.partial(Block, of_keys, scale, target)
    return launch(block, name, (q, k, v, d_out, statistics, mask, dropout), of_keys, target, tiles)


def launch(
    make_block: Callable[..., "Block"],
    name: str,
    operands: tuple[Any, ...],
    of_keys: bool,
    target: Target,
    tiles: BackwardTiles,
    helpers: int = 0,
    in_place: tuple[jax.Array, ...] = (),
    **more_scratch: Any,
) -> list[jax.Array]:
    """Returns the gradients, and then the arrays `in_place`, which a subclass of `Block` changes.

    That may have `helpers`, further warpgroups that read the held rows.
    """
    q, k, v, d_out, statistics, mask, dropout = operands
    head_dim, panels, readers = q.shape[3], cdiv(q.shape[3], PANEL), CONSUMERS + helpers
    q, k, v, d_out = (pad_to_multiple(x, TMA_ALIGNMENT) for x in (q, k, v, d_out))
    held, streamed = ((k, v), (q, d_out)) if of_keys else ((q, d_out), (k, v))
    (batch, rows, heads, _), (_, columns, streamed_heads, _) = held[0].shape, streamed[0].shape
    parts = panels // tiles.panels
    bytes_per_head = 4 * columns * head_dim * streamed_heads / (heads * parts)
    schedule = Schedule.of(batch * heads * parts, rows, bytes_per_head, target.sms)

    def body(*refs: Ref, **scratch: Ref) -> None:
        rings = {key: Ring(*each) for key, each in scratch.items() if key.endswith("_ring")}
        changed, others = refs[: len(in_place)], refs[len(in_place) :]
        make_block(tiles, schedule, *others, *changed, **scratch | rings).run()

    held_shape = tiles.held_stages, CONSUMERS, 2, panels, MMA_ROWS, PANEL
    statistic_type = plgpu.SMEM((tiles.stages * tiles.block,), jnp.float32)
    streamed_type = TileType((tiles.stages, panels, tiles.block, PANEL), q.dtype)
    kernel = mosaic.launch(
        body,
        target,
        name=name,
        out_type=([jax.ShapeDtypeStruct(held[0].shape, q.dtype)] * (2 if of_keys else 1),),
        grid={"worker": schedule.workers},
        warpgroups=readers + 1,
        scratch={
            "held_smem": TileType(held_shape, q.dtype),
            "first_smem": streamed_type,
            "second_smem": streamed_type,
            "statistics_smem": [statistic_type] * 2 if of_keys else [],
            "staging": TileType((CONSUMERS, 1 if helpers else 2, MMA_ROWS, PANEL), q.dtype),
            "held_ring": Ring.barriers(tiles.held_stages, 2 * CONSUMERS * panels, readers),
            "first_ring": Ring.barriers(tiles.stages, panels + 2 * of_keys, CONSUMERS),
            "second_ring": Ring.barriers(tiles.stages, panels, CONSUMERS),
            **more_scratch,
        },
        detect_races=not in_place or rows <= BLOCK_Q,  # Atomic sums look like races.
        in_place=len(in_place),
    )
    mask = mask.mirror() if of_keys else mask
    block_mask = BlockMask.of(mask, rows, columns, BLOCK_Q, tiles.block)
    dropout = jax.tree.map(lambda words: pad_to_multiple(words, BLOCK_Q), dropout)
    results, *changed = kernel(*in_place, held, streamed, statistics, block_mask, dropout)
    return [x[..., :head_dim] for x in (*results, *changed)]


class Work(NamedTuple):
    """One turn: held rows, and for each streamed head `visits` blocks from `last` down."""

    batch: jax.Array
    head: jax.Array
    first_panel: Index  # Of the gradients, whose head may be too wide to be summed at once.
    row: jax.Array
    last: jax.Array
    visits: jax.Array


@dataclasses.dataclass(frozen=True)
class Block:
    """One thread block's view. Of a pair, the first is q or k, and the second d_out or v."""

    CONSUMER_REGISTERS: ClassVar[int] = 240

    of_keys: bool
    scale: float
    target: Target
    tiles: BackwardTiles
    schedule: Schedule
    held: tuple[Ref, Ref]
    streamed: tuple[Ref, Ref]
    statistics: tuple[Ref, Ref]
    mask: BlockMask
    dropout: Dropout | None
    results: list[Ref]
    _: dataclasses.KW_ONLY
    held_smem: Tile
    first_smem: Tile
    second_smem: Tile
    statistics_smem: list[Ref]
    staging: Tile
    held_ring: Ring
    first_ring: Ring
    second_ring: Ring

    @property
    def streamed_heads(self) -> int:
        """For each held one."""
        return max(self.streamed[0].shape[2] // self.held[0].shape[2], 1)

    def run(self) -> None:
        warpgroup = lax.axis_index("warpgroup")
        pl.when(warpgroup == CONSUMERS)(self.produce)
        pl.when(warpgroup < CONSUMERS)(lambda: self.consume(warpgroup))

    def locate(self, turn: jax.Array) -> Work:
        index, block = self.schedule.block(turn)
        if self.of_keys:  # Here the first rows have the most work.
            block = self.schedule.q_blocks - 1 - block
        heads, parts = self.held[0].shape[2], self.first_smem.mma.shape[1] // self.tiles.panels
        first_panel = mod(index, parts) * self.tiles.panels if parts > 1 else 0
        batch, head = div(index, parts * heads), mod(div(index, parts), heads)
        return Work(batch, head, first_panel, block * BLOCK_Q, *self.mask.blocks(batch, block))

    def streamed_place(self, work: Work, i: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The head and the block of a turn's visit `i`."""
        if not self.of_keys:
            return div(work.head, self.held[0].shape[2] // self.streamed[0].shape[2]), work.last - i
        group = self.streamed_heads
        return work.head * group + mod(i, group), work.last - div(i, group)

    def produce(self) -> None:
        plgpu.set_max_registers(24, action="decrease")  # Leave the registers to the consumers.
        turns = self.schedule.turns()

        def fetch_turn(turn: jax.Array, step: jax.Array) -> jax.Array:
            work = self.locate(turn)
            slot = self.held_ring.claim(turn)
            for consumer in range(CONSUMERS):
                where = work.batch, work.row + consumer * MMA_ROWS, work.head
                for i, source in enumerate(self.held):
                    tile, landed = self.held_smem[slot, consumer, i], self.held_ring.full.at[slot]
                    blocks.fetch_head(source, *where, tile, landed)

            visits = work.visits * self.streamed_heads
            pl.loop(0, visits)(lambda i: self.fetch_streamed(work, i, step + i))
            return step + visits

        steps = lax.fori_loop(0, turns, fetch_turn, jnp.int32(0))
        self.held_ring.drain(turns)
        self.first_ring.drain(steps)
        self.second_ring.drain(steps)

    def fetch_streamed(self, work: Work, i: jax.Array, step: jax.Array) -> None:
        head, block = self.streamed_place(work, i)
        size = self.tiles.block
        where = work.batch, block * size, head

        slot = self.first_ring.claim(step)
        landed = self.first_ring.full.at[slot]
        blocks.fetch_head(self.streamed[0], *where, self.first_smem[slot], landed)
        for source, buffer in zip(self.statistics, self.statistics_smem, strict=False):
            window = source.at[work.batch, head, pl.ds(block * size, size)]
            plgpu.copy_gmem_to_smem(window, buffer.at[pl.ds(slot * size, size)], landed)

        landed = self.second_ring.full.at[self.second_ring.claim(step)]
        blocks.fetch_head(self.streamed[1], *where, self.second_smem[slot], landed)

    def consume(self, consumer: jax.Array) -> None:
        plgpu.set_max_registers(self.CONSUMER_REGISTERS, action="increase")

        def sum_turn(turn: jax.Array, step: jax.Array) -> jax.Array:
            work = self.locate(turn)
            work = work._replace(row=work.row + consumer * MMA_ROWS)
            rows, visits = pl.ds(work.row, MMA_ROWS), work.visits * self.streamed_heads
            # Otherwise the queries' statistics come with each streamed block.
            of_rows = () if self.of_keys else self.statistics
            own = [load_global(ref.at[work.batch, work.head, rows], PER_ROW) for ref in of_rows]
            held = self.held_smem[self.held_ring.wait(turn), consumer]

            def visit(i: jax.Array, sums: _Sums) -> _Sums:
                return self.visit(consumer, work, held, own, i, step + i, sums)

            zeros = [blocks.zero_sums(self.tiles.panels) for _ in self.results]
            sums = lax.fori_loop(0, visits, visit, zeros)
            self.held_ring.release(turn)
            factors = self.scale, self.dropout.gain if self.dropout else 1.0
            for result, panels, factor in zip(self.results, sums, factors, strict=False):
                scaled = [panel * factor for panel in panels]
                where = work.batch, work.row, work.head, work.first_panel
                blocks.store_head(scaled, self.staging[consumer], result, *where)
            return step + visits

        lax.fori_loop(0, self.schedule.turns(), sum_turn, jnp.int32(0))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def visit(
        self,
        consumer: jax.Array,
        work: Work,
        held: Tile,
        own_statistics: list[jax.Array],
        i: jax.Array,
        step: jax.Array,
        sums: _Sums,
    ) -> _Sums:
        """Adds one streamed block's share to the gradients."""
        head, block = self.streamed_place(work, i)
        size = self.tiles.block
        slot = self.first_ring.wait(step)
        self.second_ring.wait(step)
        streamed = self.first_smem[slot], self.second_smem[slot]
        scores, d_weights = blocks.products((held[0], streamed[0]), (held[1], streamed[1]))
        if not self.of_keys:
            self.second_ring.release(step)  # Only dV reads the second again.

        # Recompute the softmax weights, and turn their cotangents into those of the scores.
        scores = self.masked(scores, consumer, work, block)
        statistics = own_statistics or [
            plgpu.load(ref.at[pl.ds(slot * size, size)], layout=PER_COLUMN, optimized=False)
            for ref in self.statistics_smem
        ]
        if self.of_keys:
            mosaic.finish_reading(self.target)
        where = work.batch, head if self.of_keys else work.head, work.row, block * size
        d_scores, weights = pulled_back(
            scores,
            d_weights,
            statistics,
            self.scale,
            self.dropout,
            *where,
            keys_are_rows=self.of_keys,
        )
        factors = [x.astype(self.held[0].dtype) for x in (d_scores, weights)[: len(sums)]]

        # d_scores @ k is dQ; mirrored, d_scores @ q is dK, and weights @ d_out is dV.
        pairs = list(zip(factors, streamed, strict=False))
        pass_on = functools.partial(self.pass_on, factors[0], consumer, step)
        sums = blocks.add_products(sums, pairs, work.first_panel, meanwhile=pass_on)
        self.first_ring.release(step)
        if self.of_keys:
            self.second_ring.release(step)
        return sums

    def masked(
        self, scores: jax.Array, consumer: jax.Array, work: Work, block: jax.Array
    ) -> jax.Array:
        return self.mask.apply_if_crossed(scores, work.batch, work.row, block)

    def pass_on(self, d_scores: jax.Array, consumer: jax.Array, step: jax.Array) -> None:
        """For a subclass, while the tensor cores add to the gradients."""
