"""Carries the state through each row's chunks, or its gradient back through them.

A warpgroup has 64 rows of one head's state in its registers, in float32. Every product is
transposed, so that the state and all that is made from it are left operands, which the tensor
cores take from registers. The next chunks land in shared memory while this one is multiplied.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.chunks import CHUNK, Chunks, chunks_before_snapshots
from pallas_kernels.delta_rule.tiles import SQUARE, Place
from pallas_kernels.gpu import mosaic, products
from pallas_kernels.gpu.mosaic import (
    MMA_ROWS,
    PER_COLUMN,
    Index,
    Ref,
    div,
    grid_index,
    mod,
    spread,
    unravel,
)
from pallas_kernels.gpu.products import add_product, add_products
from pallas_kernels.gpu.sm80.fragments import TALL
from pallas_kernels.gpu.sm80.global_memory import GlobalMatrix
from pallas_kernels.gpu.sm80.shared_memory import Shared
from pallas_kernels.shapes import cdiv
from pallas_kernels.state_rows import StateRows
from pallas_kernels.target import Target

_SLOT_BYTES = 66 * 1024


class Operands(NamedTuple):
    """What the scan reads of each chunk: as arrays, as their refs, or in shared memory."""

    q: Any
    k: Any
    values: Any  # v, or backwards the cotangent of the result.
    inverse: Any
    scores: Any
    from_state: Any
    to_state: Any


type _Visited = tuple[jax.Array, Sequence[jax.Array]]  # The new state, and a column for each token.
# It takes the state, a chunk, and work that can overlap its first products.
type _Rule = Callable[[jax.Array, Operands, Callable[[], None]], _Visited]


def _forward(state: jax.Array, chunk: Operands, meanwhile: Callable[[], None]) -> _Visited:
    """Returns the new state, and the chunk's result and errors."""
    zeros = TALL.zeros(*SQUARE)
    narrow = state.astype(chunk.k.ref.dtype)
    predicted = add_product(zeros, narrow, chunk.k.T, meanwhile)
    from_state = _per_token(chunk.from_state)
    v = chunk.values.T.load(TALL.left, SQUARE, 0, 0).astype(jnp.float32)
    errors, read = add_products(
        (zeros, v - from_state * predicted, chunk.inverse.T), (zeros, narrow, chunk.q.T)
    )
    out, state = add_products(
        (from_state * read, errors, chunk.scores.T),
        (state * _kept(chunk), errors * _per_token(chunk.to_state), chunk.k),
    )
    return state, (out, errors)


def _backward(d_state: jax.Array, chunk: Operands, meanwhile: Callable[[], None]) -> _Visited:
    """Returns the gradients of the state that entered the chunk, and of v."""
    zeros = TALL.zeros(*SQUARE)
    d_written = add_product(zeros, d_state, chunk.k.T, meanwhile)
    d_out = chunk.values.T.load(TALL.left, SQUARE, 0, 0)
    d_errors = add_product(_per_token(chunk.to_state) * d_written, d_out, chunk.scores)
    from_state = _per_token(chunk.from_state)
    d_v, d_state = add_products(
        (zeros, d_errors, chunk.inverse),
        (d_state * _kept(chunk), from_state * d_out.astype(jnp.float32), chunk.q),
    )
    return add_product(d_state, -from_state * d_v, chunk.k), (d_v,)


def _per_token(scalars: Shared) -> jax.Array:
    vector = plgpu.load(scalars.ref.at[scalars.slot, 0], layout=PER_COLUMN, optimized=False)
    return spread(vector, SQUARE, 1)


def _kept(chunk: Operands) -> jax.Array:
    """Returns how much of the state outlasts the chunk."""
    return chunk.from_state.ref[chunk.from_state.slot, 0, CHUNK - 1]


@functools.partial(jax.jit, static_argnames=("target", "backwards", "saves"))
def whole(
    operands: Operands,
    states: jax.Array,
    chunks: Chunks,
    *,
    target: Target,
    backwards: bool = False,
    saves: bool = False,
) -> tuple[jax.Array, list[jax.Array], jax.Array | None]:
    """Takes each row from its own entry of `states`.

    Returns the last states, the rule's results for each token, and if it `saves` the state with
    which it entered each chunk, in 16 bits. Going forwards, the errors are a result only then.
    """
    values = operands.values
    grid = _Grid(len(states), values.shape[1], cdiv(values.shape[2], MMA_ROWS))
    if products.copies(target).for_wgmma and math.prod(grid) > target.sms:
        # A head's warpgroups then share its chunks, and one multiplies while the other converts.
        grid = grid._replace(parts=1, warpgroups=grid.parts)

    def body(
        operands: Operands,
        states: Ref,
        chunks: Chunks,
        last: Ref,
        results: list[Ref],
        entering: list[Ref],
        buffers: Operands,
    ) -> None:
        block = _Block.here(operands, chunks, buffers, grid, target)

        def save(step: jax.Array, chunk: jax.Array, state: jax.Array) -> None:
            for ref in entering:
                block.state(ref, chunk).store(state, TALL.sums, target)

        state = block.load(states, block.row)
        state = block.walk(_backward if backwards else _forward, state, results, save, backwards)
        block.state(last, block.row).store(state, TALL.sums, target)

    out_type = (
        jax.ShapeDtypeStruct(states.shape, states.dtype),
        [jax.ShapeDtypeStruct(values.shape, values.dtype)] * (1 + (saves and not backwards)),
        [jax.ShapeDtypeStruct((len(chunks.starts), *states.shape[1:]), values.dtype)] * saves,
    )
    name = "delta_rule_scan" + "_backward" * backwards
    options = _launch_options(operands, grid, target)
    kernel = mosaic.launch(body, target, name=name, out_type=out_type, **options)
    last, results, entering = kernel(operands, states, chunks)
    return last, results, entering[0] if saves else None


@functools.partial(jax.jit, static_argnames="target")
def cached(
    operands: Operands,
    out: jax.Array,
    states: jax.Array,
    chunks: Chunks,
    rows: StateRows,
    *,
    target: Target,
) -> tuple[jax.Array, jax.Array]:
    """Updates `out` and `states` in place, for the rows that have chunks.

    Most rows of a step have none, and even an idle thread block takes an SM's shared memory. So
    the grid is one wave of thread blocks, which loop over the rows with chunks, longest first.
    """
    order = jnp.argsort(-chunks.counts).astype(jnp.int32)
    busy = (chunks.counts > 0).sum(dtype=jnp.int32)[None]
    _, heads, dv = out.shape
    parts = cdiv(dv, MMA_ROWS)
    at_once = min(len(order), max(target.sms // (heads * parts), 1))
    grid = _Grid(at_once, heads, parts)

    def body(
        out: Ref,
        states: Ref,
        operands: Operands,
        chunks: Chunks,
        slots: tuple[Ref, ...],
        order: Ref,
        busy: Ref,
        buffers: Operands,
    ) -> None:
        block = _Block.here(operands, chunks, buffers, grid, target)

        @pl.loop(0, div(busy[0] - block.row + at_once - 1, at_once))
        def _(turn: jax.Array) -> None:
            update(block._replace(row=order[turn * at_once + block.row]), out, states, slots)
            block.smem.q.copies.wait()  # The last chunk has been read.

    def update(block: _Block, out: Ref, states: Ref, slots: tuple[Ref, ...]) -> None:
        sources, targets, snapshots, before_snapshots = slots
        before_snapshot = before_snapshots[block.row]

        def save(step: jax.Array, chunk: jax.Array, state: jax.Array) -> None:
            @pl.when(step == before_snapshot)
            def _() -> None:
                block.state(states, snapshots[block.row]).store(state, TALL.sums, target)

        count = block.chunks.counts[block.row]
        state = block.walk(_forward, block.load(states, sources[block.row]), [out], save)
        save(count, count, state)
        block.state(states, targets[block.row]).store(state, TALL.sums, target)

    options = _launch_options(operands, grid, target)
    kernel = mosaic.launch(body, target, name="delta_rule_rows", out_type=(), in_place=2, **options)
    slots = rows.sources, rows.targets, rows.snapshots, chunks_before_snapshots(rows)
    return kernel(out, states, operands, chunks, slots, order, busy)


class _Grid(NamedTuple):
    rows: int
    heads: int
    parts: int  # Thread blocks for each head.
    warpgroups: int = 1  # In each thread block.


class _Block(NamedTuple):
    """One warpgroup's share of the work."""

    operands: Operands
    chunks: Chunks
    smem: Operands
    row: jax.Array
    head: jax.Array
    part: jax.Array
    warpgroup: Index
    target: Target

    @classmethod
    def here(
        cls, operands: Operands, chunks: Chunks, buffers: Operands, grid: _Grid, target: Target
    ) -> "_Block":
        row, head, part = unravel(grid_index("block"), grid[:3])
        warpgroup = lax.axis_index("warpgroup") if grid.warpgroups > 1 else 0
        copies = products.copies(target, grid.warpgroups)
        smem = Operands(*(Shared(ref, copies) for ref in buffers))
        return cls(operands, chunks, smem, row, head, part, warpgroup, target)

    @property
    def top(self) -> jax.Array:
        """Its first row of the state, and so its first column of the values."""
        return (self.part + self.warpgroup) * MMA_ROWS

    def state(self, ref: Ref, slot: Index) -> GlobalMatrix:
        """Returns its rows of a state. A negative slot reads as zeros, and is not written."""
        start = jnp.maximum(slot, 0), self.head, self.top, 0
        return GlobalMatrix(ref, start, end=jnp.where(slot < 0, 0, ref.shape[2]))

    def load(self, ref: Ref, slot: Index) -> jax.Array:
        shape = MMA_ROWS, products.padded(ref.shape[3], self.target)
        return self.state(ref, slot).load(shape, TALL.sums, self.target)

    def walk(
        self,
        rule: _Rule,
        state: jax.Array,
        results: Sequence[Ref],
        before_chunk: Callable[[jax.Array, jax.Array, jax.Array], None],
        backwards: bool = False,
    ) -> jax.Array:
        """Applies the rule to the row's chunks. `before_chunk` gets the step, chunk and state."""
        copies = self.smem.q.copies
        slots = self.smem.q.ref.shape[0]
        ahead = max(slots - 1, 1)
        first = self.chunks.firsts[self.row]
        count = self.chunks.counts[self.row]

        def place_at(step: jax.Array) -> Place:
            step = jnp.minimum(step, count - 1)
            chunk = first + (count - 1 - step if backwards else step)
            return Place.of(self.chunks, chunk, self.head)

        def fetch(step: jax.Array) -> None:
            self._fetch(place_at(step), mod(step, slots))

        def visit(step: jax.Array, state: jax.Array) -> jax.Array:
            copies.wait(ahead - 1)  # This chunk has landed, and the one before has been read.
            place = place_at(step)
            before_chunk(step, jnp.int32(place.chunk), state)
            meanwhile = functools.partial(fetch, step + ahead) if slots > 1 else lambda: None
            state, tiles = rule(state, self._slot(mod(step, slots), self.warpgroup), meanwhile)
            for ref, tile in zip(results, tiles, strict=False):
                place.rows(ref, column=self.top).store_transposed(tile, TALL.sums, self.target)
            if slots == 1:
                copies.wait()  # The one slot has been read.
                fetch(step + 1)
            return state

        pl.loop(0, ahead)(fetch)
        state = lax.fori_loop(0, count, visit, state)
        copies.drain()
        return state

    def _slot(self, slot: Index, warpgroup: Index) -> Operands:
        """Returns a chunk in shared memory. Each warpgroup has its own part of the values."""
        own = self.smem.values[slot * self.smem.q.copies.warpgroups + warpgroup]
        return Operands(*(each[slot] for each in self.smem))._replace(values=own)

    def _fetch(self, place: Place, slot: Index) -> None:
        source = self.operands
        smem = self._slot(slot, 0)
        key_head = div(self.head, source.values.shape[1] // source.k.shape[1])
        smem.q.fetch(place.rows(source.q, key_head))
        smem.k.fetch(place.rows(source.k, key_head))
        for i in range(smem.q.copies.warpgroups):
            column = (self.part + i) * MMA_ROWS
            self._slot(slot, i).values.fetch(place.rows(source.values, column=column))
        smem.inverse.fetch(place.rows(source.inverse))
        smem.scores.fetch(place.rows(source.scores))
        smem.from_state.fetch(GlobalMatrix(source.from_state, (place.chunk, self.head, 0)))
        smem.to_state.fetch(GlobalMatrix(source.to_state, (place.chunk, self.head, 0)))
        smem.q.copies.commit()


def _launch_options(operands: Operands, grid: _Grid, target: Target) -> dict[str, Any]:
    slots = min(target.smem // _SLOT_BYTES, 2 if target.portable else 3)
    dtype = operands.k.dtype
    keys = products.buffer(slots, CHUNK, operands.k.shape[2], dtype, target)
    square = products.buffer(slots, *SQUARE, dtype, target)
    values = products.buffer(slots * grid.warpgroups, *SQUARE, dtype, target)
    scalars = plgpu.SMEM((slots, 1, CHUNK), jnp.float32)
    return {
        "grid": {"block": math.prod(grid[:3])},
        "warpgroups": grid.warpgroups,
        "scratch": {"buffers": Operands(keys, keys, values, square, square, scalars, scalars)},
        "detect_races": False,
    }
