"""Flash attention's backward pass on Hopper: one kernel, launched for each side.

A thread block *holds* 128 rows of one side and *streams* the other side past them, recomputing the
softmax weights from each query's saved log-sum-exp. Holding q and the output's cotangent, and
streaming k and v, gives q's gradient. The mirror image gives k's and v's, summed over the group's
heads; for heads above 128, in a launch each. Each gradient is summed in one place, so the result is
deterministic.

There is no ping-pong. It would gain only with narrow heads and many keys, where `backward_fused`
gains more, and would lose 6% with heads of 128. XLA computes the weights' mean cotangent, since
moving that into dQ's launch would gain only 1%.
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

from pallas_kernels.attention.common.block_mask import BlockMask, Place, Visits
from pallas_kernels.attention.common.block_scoring import BlockScoring
from pallas_kernels.attention.mask import Mask
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.attention.sm90 import blocks
from pallas_kernels.attention.sm90.schedule import Schedule
from pallas_kernels.attention.tiles import BLOCK_Q, BackwardTiles, Wanted, choose_backward_tiles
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
    spread,
)
from pallas_kernels.gpu.ring import Ring
from pallas_kernels.shapes import cdiv, pad_to_multiple
from pallas_kernels.target import Target

CONSUMERS = BLOCK_Q // MMA_ROWS

type _Sums = list[list[jax.Array]]  # The panels of each gradient.


@functools.partial(jax.jit, static_argnames=("wanted", "target", "tiles"))
def gradients(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    d_out: jax.Array,
    statistics: tuple[jax.Array, jax.Array],
    mask: Mask,
    scoring: Scoring,
    *,
    wanted: Wanted,
    target: Target,
    tiles: BackwardTiles | None = None,
) -> list[jax.Array]:
    """Returns the `wanted` gradients. `statistics` are as `vjp.backward` makes them."""
    tiles = tiles or choose_backward_tiles(k.shape[3], v.shape[3], wanted, scoring)
    operands = q, k, v, d_out, statistics, mask, scoring
    return launch(Block, f"flash_attention_d{wanted}", operands, wanted, target, tiles)


def launch(
    block_class: Callable[..., "Block"],
    name: str,
    operands: tuple[Any, ...],
    wanted: Wanted,
    target: Target,
    tiles: BackwardTiles,
    helpers: int = 0,
    in_place: tuple[jax.Array, ...] = (),
    **more_scratch: Any,
) -> list[jax.Array]:
    """Returns the gradients, and then the arrays `in_place`, which a subclass of `Block` changes.

    That may have `helpers`, further warpgroups that read the held rows.
    """
    *arrays, statistics, mask, scoring = operands
    widths = [arrays["qkv".index(each)].shape[3] for each in wanted]
    of_keys = wanted != "q"
    q, k, v, d_out = arrays = [pad_to_multiple(x, TMA_ALIGNMENT) for x in arrays]
    held, streamed = ([k, v], [q, d_out]) if of_keys else ([q, d_out], [k, v])
    held = held[:1] if wanted == "v" else held  # dV needs only the weights.
    batch, rows, heads, _ = held[0].shape
    _, columns, streamed_heads, _ = streamed[0].shape
    bytes_per_head = 2 * columns * (k.shape[3] + v.shape[3]) * streamed_heads / heads
    schedule = Schedule.of(batch, heads, rows, bytes_per_head, target.sms, scoring.bias)

    def body(*refs: Ref, **scratch: Ref) -> None:
        rings = {key: Ring(*each) for key, each in scratch.items() if key.endswith("_ring")}
        changed = refs[: len(in_place)]
        others = refs[len(in_place) :]
        block_class(wanted, target, tiles, schedule, *others, *changed, **scratch | rings).run()

    first = cdiv(k.shape[3], PANEL)
    second = cdiv(v.shape[3], PANEL)
    held_panels = first + second * (wanted != "v")
    readers = CONSUMERS + helpers
    second_stages = 1 if tiles.is_tight else tiles.stages
    staging = TileType((CONSUMERS, 1 if helpers else 2, MMA_ROWS, PANEL), q.dtype)
    statistic_type = plgpu.SMEM((tiles.stages * tiles.block,), jnp.float32)
    kernel = mosaic.launch(
        body,
        target,
        name=name,
        out_type=([jax.ShapeDtypeStruct(arrays["qkv".index(x)].shape, q.dtype) for x in wanted],),
        grid={"worker": schedule.workers},
        warpgroups=readers + 1,
        scratch={
            "held_smem": TileType(
                (tiles.held_stages, CONSUMERS, held_panels, MMA_ROWS, PANEL), q.dtype
            ),
            "first_smem": TileType((tiles.stages, first, tiles.block, PANEL), q.dtype),
            "second_smem": TileType((second_stages, second, tiles.block, PANEL), q.dtype),
            "statistics_smem": [statistic_type] * 2 if of_keys else [],
            "staging": None if tiles.is_tight else staging,
            "held_ring": Ring.barriers(tiles.held_stages, CONSUMERS * held_panels, readers),
            "first_ring": Ring.barriers(tiles.stages, first + 2 * of_keys, CONSUMERS),
            "second_ring": Ring.barriers(second_stages, second, CONSUMERS),
            **more_scratch,
        },
        detect_races=not in_place or rows <= BLOCK_Q,  # Atomic sums look like races.
        in_place=len(in_place),
    )
    mask, group = (mask.mirror(), streamed_heads // heads) if of_keys else (mask, 1)
    block_mask = BlockMask.of(mask, rows, columns, BLOCK_Q, tiles.block, group)
    block_scoring = BlockScoring.of(scoring, rows, target, of_keys)
    results, *changed = kernel(*in_place, held, streamed, statistics, block_mask, block_scoring)
    return [*(x[..., :width] for x, width in zip(results, widths, strict=True)), *changed]


class Work(NamedTuple):
    """One turn of a thread block: the rows that it holds, and the blocks that they visit."""

    batch: jax.Array
    head: jax.Array
    row: jax.Array
    visits: Visits

    @classmethod
    def of(cls, schedule: Schedule, mask: BlockMask, turn: jax.Array) -> "Work":
        batch, head, block = schedule.block(turn)
        if mask.mask.mirrored:  # Here the first rows have the most work.
            block = schedule.q_blocks - 1 - block
        return cls(batch, head, block * BLOCK_Q, mask.visits(batch, head, block))

    def place(self, mask: BlockMask, group: int, i: jax.Array) -> Place:
        """Returns the place of visit `i`, if `group` heads are streamed past each held one."""
        head = self.head * group + mod(i, group)
        return mask.place(self.batch, head, self.row, self.visits, div(i, group))


@dataclasses.dataclass(frozen=True)
class Block:
    """One thread block's refs and steps. Of a pair, the first is q or k, the second d_out or v."""

    CONSUMER_REGISTERS: ClassVar[int] = 240

    wanted: Wanted
    target: Target
    tiles: BackwardTiles
    schedule: Schedule
    held: list[Ref]
    streamed: list[Ref]
    statistics: tuple[Ref, Ref]
    mask: BlockMask
    scoring: BlockScoring
    results: list[Ref]
    _: dataclasses.KW_ONLY
    held_smem: Tile
    first_smem: Tile
    second_smem: Tile
    statistics_smem: list[Ref]
    staging: Tile | None
    held_ring: Ring
    first_ring: Ring
    second_ring: Ring

    @property
    def of_keys(self) -> bool:
        return self.wanted != "q"

    @property
    def streamed_heads(self) -> int:
        """How many streamed heads there are for each held head."""
        return max(self.streamed[0].shape[2] // self.held[0].shape[2], 1)

    def held_tiles(self, slot: Index, consumer: Index) -> list[Tile]:
        first = self.first_smem.mma.shape[1]
        parts = pl.ds(0, first), pl.ds(first, self.second_smem.mma.shape[1])
        return [self.held_smem[slot, consumer, part] for part in parts[: len(self.held)]]

    def unhoisted(self, slot: jax.Array, i: jax.Array) -> jax.Array:
        """Returns `slot` in a form that the compiler must take to change with each visit `i`.

        It would otherwise keep a descriptor for each wgmma in registers, and spill where few are
        left: with wide heads, or while the weights are computed beside a matmul.
        """
        return slot + (i >> 30) if self.tiles.is_tight or self.tiles.overlaps else slot

    def run(self) -> None:
        warpgroup = lax.axis_index("warpgroup")
        pl.when(warpgroup == CONSUMERS)(self.produce)
        pl.when(warpgroup < CONSUMERS)(lambda: self.consume(warpgroup))

    def locate(self, turn: jax.Array) -> Work:
        return Work.of(self.schedule, self.mask, turn)

    def place(self, work: Work, i: jax.Array) -> Place:
        return work.place(self.mask, self.streamed_heads, i)

    def produce(self) -> None:
        plgpu.set_max_registers(24, action="decrease")  # Leave the registers to the consumers.
        turns = self.schedule.turns()

        def fetch_turn(turn: jax.Array, step: jax.Array) -> jax.Array:
            work = self.locate(turn)
            slot = self.held_ring.claim(turn)
            for consumer in range(CONSUMERS):
                where = work.batch, work.row + consumer * MMA_ROWS, work.head
                for source, tile in zip(self.held, self.held_tiles(slot, consumer), strict=True):
                    blocks.fetch_head(source, *where, tile, self.held_ring.full.at[slot])

            visits = work.visits.total * self.streamed_heads
            pl.loop(0, visits)(lambda i: self.fetch_streamed(work, i, step + i))
            return step + visits

        steps = lax.fori_loop(0, turns, fetch_turn, jnp.int32(0))
        self.held_ring.drain(turns)
        self.first_ring.drain(steps)
        self.second_ring.drain(steps)

    def fetch_streamed(self, work: Work, i: jax.Array, step: jax.Array) -> None:
        place = self.place(work, i)
        size = self.tiles.block
        head = div(place.head, max(self.held[0].shape[2] // self.streamed[0].shape[2], 1))
        where = work.batch, place.column, head

        slot = self.first_ring.claim(step)
        landed = self.first_ring.full.at[slot]
        blocks.fetch_head(self.streamed[0], *where, self.first_smem[slot], landed)
        for source, buffer in zip(self.statistics, self.statistics_smem, strict=False):
            window = source.at[work.batch, head, pl.ds(place.column, size)]
            plgpu.copy_gmem_to_smem(window, buffer.at[pl.ds(slot * size, size)], landed)

        landed = self.second_ring.full.at[slot := self.second_ring.claim(step)]
        blocks.fetch_head(self.streamed[1], *where, self.second_smem[slot], landed)

    def consume(self, consumer: jax.Array) -> None:
        plgpu.set_max_registers(self.CONSUMER_REGISTERS, action="increase")

        def sum_turn(turn: jax.Array, step: jax.Array) -> jax.Array:
            work = self.locate(turn)
            work = work._replace(row=work.row + consumer * MMA_ROWS)
            rows = pl.ds(work.row, MMA_ROWS)
            visits = work.visits.total * self.streamed_heads
            # Otherwise the queries' statistics come with each streamed block.
            of_rows = () if self.of_keys else self.statistics
            own = [load_global(ref.at[work.batch, work.head, rows], PER_ROW) for ref in of_rows]
            slot = self.held_ring.wait(turn)

            def visit(i: jax.Array, sums: _Sums) -> _Sums:
                held = self.held_tiles(self.unhoisted(slot, i), consumer)
                return self.visit(consumer, work, held, own, i, step + i, sums)

            zeros = [blocks.zero_sums(cdiv(result.shape[3], PANEL)) for result in self.results]
            sums = lax.fori_loop(0, visits, visit, zeros)
            if self.staging:
                self.held_ring.release(turn)
                self.store(sums, work, self.staging[consumer])
            else:
                self.store(sums, work, self.held_tiles(slot, consumer)[0])
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                self.held_ring.release(turn)
            return step + visits

        lax.fori_loop(0, self.schedule.turns(), sum_turn, jnp.int32(0))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def store(self, sums: _Sums, work: Work, staging: Tile) -> None:
        for name, result, panels in zip(self.wanted, self.results, sums, strict=True):
            factor = self.scoring.gain if name == "v" else self.scoring.scoring.scale
            scaled = [panel * factor for panel in panels]
            blocks.store_head(scaled, staging, result, work.batch, work.row, work.head)

    def visit(
        self,
        consumer: jax.Array,
        work: Work,
        held: list[Tile],
        own_statistics: list[jax.Array],
        i: jax.Array,
        step: jax.Array,
        sums: _Sums,
    ) -> _Sums:
        """Adds one streamed block's share to the gradients."""
        place = self.place(work, i)
        size = self.tiles.block
        terms = self.scoring.fetch((MMA_ROWS, size), place)
        slot = self.first_ring.wait(step)
        first = self.first_smem[slot]
        second = self.second_smem[self.unhoisted(self.second_ring.wait(step), i)]

        def statistics() -> list[jax.Array]:
            return own_statistics or [
                plgpu.load(ref.at[pl.ds(slot * size, size)], layout=PER_COLUMN, optimized=False)
                for ref in self.statistics_smem
            ]

        def pulled_back(scores: jax.Array, d_weights: Any, of_queries: Any = None) -> Any:
            scores = self.masked(self.scoring.capped(scores), consumer, place)
            of_queries = of_queries or statistics()
            return self.scoring.pulled_back(scores, d_weights, of_queries, terms, place)

        # Recompute the softmax weights, and turn their cotangents into those of the scores.
        factors = list(zip(held, (first, second), strict=False))
        if self.tiles.overlaps:
            d_scores, weights = self.overlapped(factors, step, statistics, pulled_back)
        else:
            d_scores, weights = pulled_back(*self.products(factors, step))
        if self.of_keys:
            mosaic.finish_reading(self.target)

        # d_scores @ k is dQ; mirrored, d_scores @ q is dK, and weights @ d_out is dV.
        pairs = [(weights, second) if name == "v" else (d_scores, first) for name in self.wanted]
        pairs = [(left.astype(self.held[0].dtype), right) for left, right in pairs]
        pass_on = functools.partial(self.pass_on, pairs[0][0], consumer, step)
        sums = blocks.add_products(sums, pairs, meanwhile=pass_on)
        self.first_ring.release(step)
        if "v" in self.wanted:
            self.second_ring.release(step)
        return sums

    def products(
        self, factors: list[tuple[Tile, Tile]], step: jax.Array
    ) -> tuple[jax.Array, jax.Array | None]:
        """Returns the scores and the weights' cotangents, of which dV alone needs none."""
        if self.tiles.is_tight:  # The one slot is given back as soon as it can be.
            [d_weights] = blocks.products(factors[1])
            self.second_ring.release(step)
            return blocks.products(factors[0])[0], d_weights
        scores, *others = blocks.products(*factors)
        if "v" not in self.wanted:  # Only dV reads the second again.
            self.second_ring.release(step)
        return scores, others[0] if others else None

    def overlapped(
        self,
        factors: list[tuple[Tile, Tile]],
        step: jax.Array,
        statistics: Callable[[], list[jax.Array]],
        pulled_back: Callable[..., tuple[Any, jax.Array]],
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the scores' cotangents and the weights, which are computed beside a matmul."""

        def multiply(of_scores: Ref, of_weights: Ref) -> tuple[jax.Array, ...]:
            blocks.start_products((of_scores, of_weights), factors)
            loaded = statistics()  # Loading them after a wait costs 6% of dK and dV's time.
            in_flight = factors[1][0].mma.shape[0]  # The second product's wgmmas.
            scores = plgpu.wgmma_accumulator_load(of_scores, wait_n=in_flight)
            # The barriers keep both compilers from moving the exponentials past the second wait.
            _, weights = pulled_back(lax.optimization_barrier(scores), None, loaded)
            weights = lax.optimization_barrier(weights)
            mosaic.keep_order(self.target)
            return weights, lax.optimization_barrier(of_weights[...]), loaded[1]

        accumulator = plgpu.ACC((MMA_ROWS, self.tiles.block), jnp.float32)
        weights, d_weights, means = pl.run_scoped(multiply, accumulator, accumulator)
        if "v" not in self.wanted:
            self.second_ring.release(step)
        return weights * (d_weights - spread(means, weights.shape, int(self.of_keys))), weights

    def masked(self, scores: jax.Array, consumer: jax.Array, place: Place) -> jax.Array:
        return self.mask.apply_if_crossed(scores, place)

    def pass_on(self, d_scores: jax.Array, consumer: jax.Array, step: jax.Array) -> None:
        """Lets a subclass use the scores' cotangents while the tensor cores are busy."""
