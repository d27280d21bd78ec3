"""The two matrices of each chunk that need no state. A thread block makes one head's at a time."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.delta_rule.chunks import CHUNK, Chunks, Gates
from pallas_kernels.delta_rule.tiles import SQUARE, Place, off_diagonal
from pallas_kernels.gpu import mosaic, products
from pallas_kernels.gpu.mosaic import Index, Ref, div, grid_index, indices, unravel
from pallas_kernels.gpu.sm80.fragments import DEPTH, TALL, add_warp_products
from pallas_kernels.gpu.sm80.shared_memory import Shared
from pallas_kernels.target import Target

_BLOCKS_PER_SM = 2  # So many fit in the registers.
_BLOCKS = CHUNK, DEPTH  # The diagonal blocks of 16, stacked.


@functools.partial(jax.jit, static_argnames="target")
def matrices(
    q: jax.Array, k: jax.Array, gates: Gates, chunks: Chunks, *, target: Target
) -> tuple[jax.Array, jax.Array]:
    """Returns the inverse and the decayed scores, each as rows `[tokens, heads, CHUNK]`."""
    tokens, key_heads, dk = k.shape
    count, heads, _ = gates.beta.shape
    copies = products.copies(target)
    workers = min(count * heads, _BLOCKS_PER_SM * target.sms)

    def body(
        q: Ref,
        k: Ref,
        log_decay: tuple[Ref, Ref],
        beta: Ref,
        chunks: Chunks,
        inverse: Ref,
        scores: Ref,
        buffers: list[Ref],
    ) -> None:
        q_smem, k_smem, squares = (Shared(ref, copies) for ref in buffers)
        worker = grid_index("block")
        last_row = chunks.firsts.shape[0] - 1
        used = chunks.firsts[last_row] + chunks.counts[last_row]  # In a step, few are.

        def place_at(turn: Index) -> Place:
            item = jnp.minimum(turn * workers + worker, count * heads - 1)
            return Place.of(chunks, *unravel(item, (count, heads)))

        def fetch(place: Place) -> None:
            key_head = div(place.head, heads // key_heads)
            q_smem.fetch(place.rows(q, key_head))
            k_smem.fetch(place.rows(k, key_head))
            copies.commit()

        fetch(place_at(0))

        @pl.loop(0, div(used * heads - worker + workers - 1, workers))
        def _(turn: jax.Array) -> None:
            place = place_at(turn)
            decays = place.decays(log_decay) * place.scalars(beta, SQUARE, 1)
            copies.wait()  # q and k have landed, and the last turn has read its squares.
            decayed = decays * products.product(q_smem, k_smem, dk)
            place.rows(scores).store(decayed, TALL.sums, target)
            lower = off_diagonal(decays * products.product(k_smem, k_smem, dk))
            copies.wait()  # q and k have been read.
            fetch(place_at(turn + 1))
            place.rows(inverse).store(_inverse(lower, squares), TALL.sums, target)

        copies.drain()

    buffers = [products.buffer(1, CHUNK, dk, k.dtype, target)] * 2
    buffers.append(products.buffer(3, *SQUARE, jnp.float16, target))
    kernel = mosaic.launch(
        body,
        target,
        name="delta_rule_within_chunks",
        out_type=(jax.ShapeDtypeStruct((tokens, heads, CHUNK), k.dtype),) * 2,
        grid={"block": workers},
        scratch={"buffers": buffers},
        detect_races=False,
    )
    return kernel(q, k, (gates.log_decay, gates.log_decay), gates.beta, chunks)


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
