"""The search for top-k's and top-p's cutoff, with one launch for each pass and no sort.

A pass tries several limits, one in each row of a tile, and every thread block sums the weights
below them in its share of the vocabulary. The next launch starts by adding those sums up, in every
thread block.

With a sort in its program, decoding would lose a third of its speed.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import THREADS, Ref, grid_index, spread, unravel
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.sampling.reference import ORDER_BITS
from pallas_kernels.shapes import cdiv, pad_to_multiple
from pallas_kernels.target import Target

_VECTOR = 4
_LANES = 32
_FEW_ROWS = 4  # Up to here launches take the time, so there are fewer passes with more limits.


@functools.partial(jax.jit, static_argnames="target")
def cutoff(order: jax.Array, weights: jax.Array, needed: jax.Array, target: Target) -> jax.Array:
    """Computes `reference.cutoff`."""
    batch, count = order.shape
    bits = 5 if batch <= _FEW_ROWS else 3
    limits = 2**bits
    stack = limits * _LANES // THREADS  # A thread tries this many on each value that it loads.
    tile = Registers(_LANES, 16 // stack, _VECTOR, target, stack=stack)
    blocks = min(cdiv(count, tile.shape[1]), cdiv(2048, batch), 256)
    order, weights = (pad_to_multiple(x, _VECTOR) for x in (order, weights))
    # Before the first pass no limit falls short, and the state is the bits found and their step.
    sums = jnp.full((batch, limits, blocks), jnp.inf, jnp.float32)
    state = jnp.tile(jnp.array([0, 1 << ORDER_BITS], jnp.int32), (batch, 1))
    for _ in range(ORDER_BITS // bits):
        sums, state = _narrow(order, weights, needed, sums, state, tile)
    short = sums[:, :-1].sum(axis=2) < needed[:, None]
    return state[:, 0] + short.sum(axis=1, dtype=jnp.int32)


@functools.partial(jax.jit, static_argnames="tile")
def _narrow(
    order: jax.Array,
    weights: jax.Array,
    needed: jax.Array,
    sums: jax.Array,
    state: jax.Array,
    tile: Registers,
) -> tuple[jax.Array, jax.Array]:
    batch, count = order.shape
    blocks = sums.shape[2]
    limits_tried, width = tile.shape
    one = dataclasses.replace(tile, vectors=1, vector=1)
    shares = dataclasses.replace(one, vectors=cdiv(blocks, _LANES))

    def body(
        order: Ref, weights: Ref, needed: Ref, sums: Ref, state: Ref, new_sums: Ref, new_state: Ref
    ) -> None:
        row, block = unravel(grid_index("block"), (batch, blocks))
        index = one.iota(0)
        lane = one.iota(1)

        # The last pass's limits that fell short give the next bits.
        found = one.load(state, row, 0)
        step = one.load(state, row, 1)
        parts = shares.load(sums, row, shares.iota(0), shares.iota(1))
        below = one.per_row(parts.sum(axis=1))
        short = jnp.where((below < one.load(needed, row)) & (index < limits_tried - 1), 1, 0)
        found += spread(short.sum(axis=0), one.shape, 1, one.layout) * step
        step >>= limits_tried.bit_length() - 1
        first = jnp.where(lane == 0, found, step)
        one.store(new_state, row + batch * (block + index), lane, value=first)

        limits = found + (index + 1) * step
        limits = tile.per_vector(jnp.concatenate([limits] * tile.vectors, axis=1))

        def add(turn: jax.Array, total: jax.Array) -> jax.Array:
            columns = (turn * blocks + block) * width + tile.starts.iota(1) * _VECTOR
            places = tile.load(order, row, columns)
            values = tile.load(weights, row, columns)
            return total + tile.thread_sums(jnp.where(places < limits, values, 0))

        turns = jnp.where(needed[row] < jnp.inf, cdiv(count, blocks * width), 0)
        total = lax.fori_loop(0, turns, add, one.full(0))
        one.store(new_sums, row, index, block + blocks * lane, value=one.per_row(total.sum(axis=1)))

    return mosaic.launch(
        body,
        tile.target,
        name="sampling_cutoff",
        out_type=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (sums, state)),
        grid={"block": batch * blocks},
    )(order, weights, needed, sums, state)
