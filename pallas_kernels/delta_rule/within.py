"""All of each chunk that needs no state: the scaled q and k, the gates, and two matrices.

A thread block takes one key head's chunk at a time, and then each value head that shares it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.chunks import CHUNK, Chunks, Gates, Scaling
from pallas_kernels.delta_rule.tiles import (
    SQUARE,
    Place,
    along,
    decays,
    diagonal,
    inverse_lengths,
    off_diagonal,
)
from pallas_kernels.gpu import mosaic, products
from pallas_kernels.gpu.mosaic import Index, Ref, div, grid_index, indices, spread, unravel
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.gpu.sm80.fragments import DEPTH, TALL, add_warp_products
from pallas_kernels.gpu.sm80.shared_memory import Shared
from pallas_kernels.target import Target

_BLOCKS_PER_SM = 2  # So many fit in the registers.
_BLOCKS = CHUNK, DEPTH  # The diagonal blocks of 16, stacked.


@functools.partial(jax.jit, static_argnames=("scaling", "target"))
def prepared(
    qk: Sequence[jax.Array], scalars: jax.Array, chunks: Chunks, *, scaling: Scaling, target: Target
) -> tuple[Any, Any, Gates]:
    """Returns the scaled q and k; the inverse and the decayed scores; and the gates.

    The two matrices are rows `[tokens, heads, CHUNK]`. Only the rows' own chunks are written.
    """
    tokens, key_heads, dk = qk[0].shape
    dtype = qk[0].dtype
    count = len(chunks.starts)
    heads = scalars.shape[2]
    group = heads // key_heads
    copies = products.copies(target)
    workers = min(count * key_heads, _BLOCKS_PER_SM * target.sms)
    tile = Registers(32, CHUNK // 32, 1, target)  # Its first two rows are a chunk's scalars.

    def body(
        qk: Sequence[Ref],
        scalars: Ref,
        chunks: Chunks,
        scaled: Sequence[Ref],
        matrices: Sequence[Ref],
        gates: Gates,
        buffers: list[Ref],
        exchange: Ref,
    ) -> None:
        q_smem, k_smem, squares = (Shared(ref, copies) for ref in buffers)
        worker = grid_index("block")
        last_row = chunks.firsts.shape[0] - 1
        used = chunks.firsts[last_row] + chunks.counts[last_row]  # In a step, few are.

        def place_at(turn: Index) -> Place:
            item = jnp.minimum(turn * workers + worker, count * key_heads - 1)
            return Place.of(chunks, *unravel(item, (count, key_heads)))

        def fetch(place: Place) -> None:
            q_smem.fetch(place.rows(qk[0]))
            k_smem.fetch(place.rows(qk[1]))
            copies.commit()

        def scalars_at(place: Place, head: Index) -> jax.Array:
            token = place.start + tile.iota(1)
            return tile.load(scalars, tile.iota(0), jnp.where(token < place.end, token, -1), head)

        def times(smem: Shared, factor: float) -> jax.Array:
            x = smem.load(TALL.left, smem.ref.shape[1:], 0, 0).astype(jnp.float32)
            return (x * (inverse_lengths(x) * factor if scaling.normalizes else factor)).astype(
                dtype
            )

        fetch(place_at(0))

        @pl.loop(0, div(used * key_heads - worker + workers - 1, workers))
        def _(turn: jax.Array) -> None:
            keys = place_at(turn)
            first = scalars_at(keys, keys.head * group)
            copies.wait()  # q and k have landed.
            k_smem.store(k := times(k_smem, 1), TALL.sums)
            keys.rows(scaled[1]).store(k, TALL.sums, target)
            keys.rows(scaled[0]).store(q := times(q_smem, scaling.scale), TALL.sums, target)
            copies.wait()  # Every warp has stored its keys.
            dots = products.add_products(*((TALL.zeros(*SQUARE), x, k_smem.T) for x in (q, k)))
            copies.wait()  # They have been read.
            fetch(place_at(turn + 1))

            def take_head(i: jax.Array, own: jax.Array) -> jax.Array:
                place = keys._replace(head=keys.head * group + i)
                copies.wait(in_flight=1)  # The last head has read its scalars and its squares.
                mosaic.store_global(exchange, own)
                following = scalars_at(keys, place.head + 1)
                weights = _weights(place, exchange, gates)
                place.rows(matrices[1]).store(weights * dots[0], TALL.sums, target)
                inverse = _inverse(off_diagonal(weights * dots[1]), squares)
                place.rows(matrices[0]).store(inverse, TALL.sums, target)
                return following

            jax.lax.fori_loop(0, group, take_head, first)

        copies.drain()

    buffers = [products.buffer(1, CHUNK, dk, dtype, target)] * 2
    buffers.append(products.buffer(3, *SQUARE, jnp.float16, target))
    kernel = mosaic.launch(
        body,
        target,
        name="delta_rule_within_chunks",
        out_type=(
            [jax.ShapeDtypeStruct(qk[0].shape, dtype)] * 2,
            [jax.ShapeDtypeStruct((tokens, heads, CHUNK), dtype)] * 2,
            Gates._make([jax.ShapeDtypeStruct((count, heads, CHUNK), jnp.float32)] * 5),
        ),
        grid={"block": workers},
        scratch={"buffers": buffers, "exchange": plgpu.SMEM(tile.shape, jnp.float32)},
        detect_races=False,
    )
    return kernel(qk, scalars, chunks)


def _weights(place: Place, exchange: Ref, gates: Gates) -> jax.Array:
    """Writes what `Gates.of` gives, and returns the decays times the writers' betas.

    The first two rows of `exchange` are the log-decays and the betas.
    """
    steps, betas = (along(exchange.at[i], SQUARE, 1) for i in range(2))
    row, column = (indices(SQUARE, axis) for axis in range(2))
    sees = place.sees()
    exchange[2] = sums = jnp.where(sees, steps, 0).sum(axis=1)
    beta = diagonal(betas)
    is_last_segment = row >= place.chunks.openings[place.chunk, 0, CHUNK - 1]
    after = jnp.where(is_last_segment, jnp.where(column > row, steps, 0), -jnp.inf).sum(axis=1)
    opening = mosaic.load_global(place.chunks.openings.at[place.chunk, 0], mosaic.PER_ROW)
    from_state = jnp.where(opening < 0, jnp.exp(sums), 0)
    to_end = jnp.exp(after)
    for ref, value in zip(gates, (sums, beta, from_state, to_end, to_end * beta), strict=True):
        ref[place.chunk, place.head] = value
    return decays(sees, spread(sums, SQUARE, 0), along(exchange.at[2], SQUARE, 1)) * betas


def _inverse(lower: jax.Array, squares: Shared) -> jax.Array:
    """Returns the inverse of `I + lower`, by doubling the size of its diagonal blocks.

    Two neighbouring blocks with the inverses A and B, and C below A, have `-B @ C @ A` below A in
    their inverse. So every intermediate is a part of the result, and stays near 1. The powers of
    `lower` would reach 1e18 where keys repeat. Such a range suits float16, with its finer steps.

    Each warp inverts its own block of 16 in its registers. Only two levels need the other warps.
    """
    target = squares.copies.target
    negated = (-lower).astype(jnp.float16)
    squares[2].store(negated, TALL.sums)

    row = indices(_BLOCKS, 0)
    own, *others = (negated[:, i : i + DEPTH] for i in range(0, CHUNK, DEPTH))
    for warp, block in enumerate(others, 1):
        own = jnp.where(row >> 4 == warp, block, own)
    # The highest bit of an element's row XOR its column is the level that fills it in.
    levels = (row & DEPTH - 1) ^ indices(_BLOCKS, 1)
    inverse = jnp.where(levels == 0, 1.0, jnp.where(levels == 1, own.astype(jnp.float32), 0))
    for level in 1, 2, 3:
        narrow = inverse.astype(jnp.float16)
        below = add_warp_products(TALL.zeros(*_BLOCKS), narrow, own, target)
        below = jnp.where(levels >> level == 1, below, 0).astype(jnp.float16)
        inverse = add_warp_products(inverse, below, narrow, target)

    inverse = jnp.concatenate([jnp.where(row >> 4 == i, inverse, 0) for i in range(4)], axis=1)
    for level in 0, 1:
        # Slower warps may still be reading the other slot, but none this one.
        blocks = squares[level]
        blocks.store(narrow := inverse.astype(jnp.float16), TALL.sums)
        squares.copies.wait(in_flight=1)
        below = products.add_product(TALL.zeros(*SQUARE), narrow, squares[2])
        parts = enumerate(below[:, i : i + DEPTH] for i in range(0, CHUNK, DEPTH))
        kept = [jnp.where(((row >> 4) ^ i) >> level == 1, x, 0) for i, x in parts]
        inverse = products.add_product(inverse, jnp.concatenate(kept, axis=1), blocks)
    return inverse
