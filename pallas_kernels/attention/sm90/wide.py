"""The main loop for heads above 256 on Hopper, in the forward pass, the backward pass and decoding.

A warpgroup's registers hold the sums of only 256 columns, so a thread block takes 64 rows and its
warpgroups divide the work by stage. The producer streams blocks of 64 keys through one ring of
panels. The *scorer* multiplies them by the held rows, and passes the weights through shared memory.
Two *summers* multiply those by the values, each by half of the columns, while the scorer is on the
next block. In the backward pass the weights are the scores' cotangents.

Two thread blocks with neighbouring rows share the stream by multicast, which makes the forward pass
5% faster. Slots of one panel are 7% slower than those of two, and slots of four 2%.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.common.online_softmax import Softmax, scale_rows
from pallas_kernels.attention.sm90 import blocks
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import (
    MMA_ROWS,
    PANEL,
    PER_ROW,
    WGMMA,
    Index,
    Ref,
    Tile,
    TileType,
    mod,
)
from pallas_kernels.gpu.ring import Ring
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target

BLOCK = MMA_ROWS  # Streamed rows in each visit.
WARPGROUPS = 4
_SUMMERS = 2
_PANELS = 27  # What shared memory holds beside the weights.

type HeadRows = tuple[Ref, Index, Index, Index]  # `ref[batch, row : row + 64, head]`
type Multiply = Callable[[], list[jax.Array]]  # It gives each held operand's product.
# It calls a body with each turn, its job and its first step, and counts the turns and the steps.
type EachTurn = Callable[[Callable[[Index, "Job", Index], None]], tuple[Index, Index]]


class Job(NamedTuple):
    """One turn of a thread block. Its functions are called by the warpgroups that need them."""

    visits: Index
    held: Sequence[HeadRows]
    streamed: Callable[[jax.Array], Sequence[HeadRows]]  # For a visit, in the ring's order.
    # Takes the visit, the softmax and a `Multiply`, and returns what `Softmax.update` does.
    weigh: Callable[[jax.Array, Any, Multiply], tuple[Any, jax.Array, Any]]
    # Takes a summer's result, the rows' log-sum-exps if there is a softmax, and its first column.
    store: Callable[[jax.Array, Any, Index], None]
    empty_softmax: Callable[[], Softmax] | None = None
    valid: Callable[[jax.Array], Index] | None = None  # A visit's rows before any padding.


@dataclasses.dataclass(frozen=True)
class Tiles:
    """How the operands are cut into panels of 64 columns."""

    held: tuple[int, ...]  # The panels of each held operand, and of the streamed one that it meets.
    summed: int  # The panels of each summer.
    has_values: bool  # Whether the summers have an operand of their own, or read the last one.
    slot: int  # The panels that land, and are released, together.
    cluster: int

    @classmethod
    def of(cls, widths: Sequence[int], result: int, has_values: bool, cluster: int = 2) -> "Tiles":
        held = [cdiv(width, PANEL) for width in widths]
        summed = cdiv(result, _SUMMERS * PANEL)
        if not has_values:
            held[-1] = max(held[-1], _SUMMERS * summed)
        slot = 1 if any(count % 2 for count in (*held, summed)) else 2
        return cls(tuple(held), summed, has_values, slot, cluster)

    @property
    def streamed(self) -> tuple[int, ...]:
        """The slots of each streamed operand."""
        panels = *self.held, *[_SUMMERS * self.summed] * self.has_values
        return tuple(count // self.slot for count in panels)

    @property
    def slots(self) -> int:
        return (_PANELS - sum(self.held)) // self.slot

    def scratch(self, dtype: Any) -> dict[str, Any]:
        return {
            "held_smem": TileType((sum(self.held), MMA_ROWS, PANEL), dtype),
            "stream_smem": TileType((self.slots, self.slot, BLOCK, PANEL), dtype),
            "weights_smem": TileType((MMA_ROWS, BLOCK), dtype),
            "vectors_smem": plgpu.SMEM((2 * MMA_ROWS,), jnp.float32),
            "held_ring": Ring.barriers(1, sum(self.held), 1),
            "stream_ring": Ring.barriers(self.slots, self.slot, 1, self.cluster),
            "passed_ring": Ring.barriers(1, 1, _SUMMERS),
        }


def launch(
    body: Callable[..., None],
    name: str,
    tiles: Tiles,
    dtype: Any,
    workers: int,
    target: Target,
    **options: Any,
) -> Callable[..., Any]:
    """Makes a persistent kernel with a cluster for each worker. Its body passes on its scratch."""
    return mosaic.launch(
        body,
        target,
        name=name,
        grid={"worker": workers},
        cluster=tiles.cluster,
        warpgroups=WARPGROUPS,
        scratch=tiles.scratch(dtype),
        **options,
    )


def run(tiles: Tiles, target: Target, each_turn: EachTurn, **scratch: Any) -> None:
    """Runs a thread block of `WARPGROUPS` warpgroups. The first is the producer."""
    scratch |= {key: Ring(*each) for key, each in scratch.items() if key.endswith("_ring")}
    block = _Block(tiles, target, each_turn, **scratch)
    warpgroup = lax.axis_index("warpgroup")
    pl.when(warpgroup == 0)(block.produce)
    pl.when(warpgroup == 1)(block.score)
    pl.when(warpgroup > 1)(lambda: block.sum(warpgroup - 2))


def own_row(first: Index) -> jax.Array:
    """Returns this thread block's first row, given that of its cluster."""
    return first + lax.axis_index("cluster") * MMA_ROWS


@dataclasses.dataclass(frozen=True)
class _Block:
    """One thread block's shared memory and barriers.

    Only the scorer waits for the stream, since a warpgroup that waits on a barrier must see each of
    its phases. The weights tell the summers that their values have landed. Each slot is released by
    its last reader.
    """

    tiles: Tiles
    target: Target
    each_turn: EachTurn
    held_smem: Tile
    stream_smem: Tile
    weights_smem: Tile
    vectors_smem: Ref
    held_ring: Ring
    stream_ring: Ring
    passed_ring: Ring  # It guards the weights and the vectors.

    @property
    def vectors(self) -> list[Ref]:
        """A factor for each row of the sums, and the rows' log-sum-exps."""
        return [self.vectors_smem.at[pl.ds(start, MMA_ROWS)] for start in (0, MMA_ROWS)]

    def slots_of(self, step: Index) -> list[list[Index]]:
        """Returns the steps of the stream's ring that carry each operand of a visit."""
        counts = self.tiles.streamed
        first = step * sum(counts)
        edges = itertools.pairwise(itertools.accumulate(counts, initial=0))
        return [[first + i for i in range(*pair)] for pair in edges]

    def produce(self) -> None:
        plgpu.set_max_registers(40, action="decrease")
        tiles = self.tiles

        def fetch_turn(turn: Index, job: Job, step: Index) -> None:
            landed = self.held_ring.full.at[self.held_ring.claim(turn)]
            starts = itertools.accumulate(tiles.held, initial=0)
            for rows, start, count in zip(job.held, starts, tiles.held, strict=False):
                blocks.fetch_head(*rows, self.held_smem[pl.ds(start, count)], landed)

            @pl.loop(0, job.visits)
            def _(i: jax.Array) -> None:
                for rows, steps in zip(job.streamed(i), self.slots_of(step + i), strict=True):
                    for j, each in enumerate(steps):
                        slot = self.stream_ring.claim(each)
                        to = self.stream_smem[slot], self.stream_ring.full.at[slot]
                        blocks.fetch_head(*rows, *to, tiles.cluster > 1, j * tiles.slot * PANEL)

        turns, steps = self.each_turn(fetch_turn)
        self.held_ring.drain(turns)
        self.stream_ring.drain(steps * sum(tiles.streamed))

    def score(self) -> None:
        plgpu.set_max_registers(120, action="decrease")
        has_softmax = False

        def score_turn(turn: Index, job: Job, step: Index) -> None:
            nonlocal has_softmax
            has_softmax = job.empty_softmax is not None
            first_message = step + turn * has_softmax
            self.held_ring.wait(turn)

            def visit(i: jax.Array, softmax: Any) -> Any:
                multiply = functools.partial(self.products, step + i)
                softmax, weights, rescale = job.weigh(i, softmax, multiply)
                for each in self.slots_of(step + i)[-1] * self.tiles.has_values:
                    self.stream_ring.wait(each)
                self.pass_on(first_message + i, weights, *[rescale] * has_softmax)
                return softmax

            softmax = lax.fori_loop(0, job.visits, visit, job.empty_softmax and job.empty_softmax())
            self.held_ring.release(turn)
            if has_softmax:
                vectors = softmax.normalizer(), softmax.log_total()
                self.pass_on(first_message + job.visits, None, *vectors)

        turns, steps = self.each_turn(score_turn)
        self.passed_ring.drain(steps + turns * has_softmax)

    def products(self, step: jax.Array) -> list[jax.Array]:
        """Multiplies each held operand by its streamed one, a slot at a time as they land."""
        tiles = self.tiles
        operands = self.slots_of(step)[: len(tiles.held)]
        left_to_summers = 0 if tiles.has_values else _SUMMERS * tiles.summed // tiles.slot
        held_panels = itertools.count()
        # The compiler must not know that this is 0. It would keep a descriptor for each wgmma of
        # the held rows in registers, and spill.
        origin = step >> 30

        def multiply(*accumulators: Ref) -> list[jax.Array]:
            unreleased: list[Index] = []
            for accumulator, steps in zip(accumulators, operands, strict=True):
                for j, each in enumerate(steps):
                    right = self.stream_smem[self.stream_ring.wait(each)]
                    for i in range(tiles.slot):
                        left = self.held_smem[origin + next(held_panels)]
                        plgpu.wgmma(accumulator, left.mma, right[i].mma.T)
                    if unreleased:
                        plgpu.wgmma_wait(tiles.slot)
                        self.stream_ring.release(unreleased.pop())
                    if steps is not operands[-1] or j >= left_to_summers:
                        unreleased.append(each)
            results = [accumulator[...] for accumulator in accumulators]
            for each in unreleased:
                self.stream_ring.release(each)
            return results

        return pl.run_scoped(multiply, *[plgpu.ACC((MMA_ROWS, BLOCK), jnp.float32)] * len(operands))

    def pass_on(self, message: Index, weights: jax.Array | None, *vectors: jax.Array) -> None:
        slot = self.passed_ring.claim(message)
        if weights is not None:
            self.weights_smem.mma[...] = weights.astype(self.weights_smem.mma.dtype)
        for ref, vector in zip(self.vectors, vectors, strict=False):
            mosaic.store_global(ref, vector)
        plgpu.barrier_arrive(self.passed_ring.full.at[slot])

    def sum(self, summer: jax.Array) -> None:
        plgpu.set_max_registers(176, action="increase")
        tiles = self.tiles
        slots = tiles.summed // tiles.slot

        def sum_turn(turn: Index, job: Job, step: Index) -> None:
            has_softmax = job.empty_softmax is not None
            first_message = step + turn * has_softmax

            def visit(i: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
                self.passed_ring.wait(first_message + i)
                weights = plgpu.load(self.weights_smem.mma, layout=WGMMA)
                if has_softmax:
                    sums = scale_rows(sums, mosaic.load_global(self.vectors[0], PER_ROW))
                self.passed_ring.release(first_message + i)
                first = self.slots_of(step + i)[-1][0] + summer * slots
                values = [self.stream_smem[mod(first + j, tiles.slots)] for j in range(slots)]
                if job.valid:
                    valid = job.valid(i)

                    @pl.when(valid < BLOCK)
                    def _() -> None:
                        for each in values:
                            blocks.clear_rows_from(valid, each)

                parts = list(map(list, itertools.batched(sums, tiles.slot)))
                parts = blocks.add_products(parts, [(weights, each) for each in values])
                for j in range(slots):
                    self.stream_ring.release(first + j)
                return list(itertools.chain(*parts))

            sums = lax.fori_loop(0, job.visits, visit, blocks.zero_sums(tiles.summed))
            log_totals = None
            if has_softmax:
                self.passed_ring.wait(first_message + job.visits)
                normalizer, log_totals = (mosaic.load_global(x, PER_ROW) for x in self.vectors)
                self.passed_ring.release(first_message + job.visits)
                sums = scale_rows(sums, normalizer)
            store = functools.partial(job.store, jnp.concatenate(sums, axis=1), log_totals)
            width = tiles.summed * PANEL
            if not self.target.interpret:
                return store(summer * width)
            for each in range(_SUMMERS):  # `blocks.store_rows` needs a static column there.
                pl.when(summer == each)(functools.partial(store, each * width))

        self.each_turn(sum_turn)
