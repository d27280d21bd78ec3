"""The two matrices of each chunk that need no state. A thread block makes those of one head."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.chunks import CHUNK, Chunks, Gates
from pallas_kernels.delta_rule.tiles import SQUARE, Place, off_diagonal
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Ref, div, grid_index, indices, unravel
from pallas_kernels.gpu.sm80 import products
from pallas_kernels.gpu.sm80.fragments import TALL
from pallas_kernels.gpu.sm80.shared_memory import Copies, Shared
from pallas_kernels.target import Target


@functools.partial(jax.jit, static_argnames="target")
def matrices(
    q: jax.Array, k: jax.Array, gates: Gates, chunks: Chunks, *, target: Target
) -> tuple[jax.Array, jax.Array]:
    """Returns the inverse and the decayed scores, each as rows `[tokens, heads, CHUNK]`."""
    tokens, key_heads, dk = k.shape
    count, heads, _ = gates.beta.shape
    copies = Copies(target)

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
        chunk, head = unravel(grid_index("block"), (count, heads))
        place = Place(chunks, chunk, head)
        q_smem, k_smem, squares = (Shared(ref, copies) for ref in buffers)

        @pl.when(chunks.starts[chunk] < chunks.ends[chunk])
        def _() -> None:
            key_head = div(head, heads // key_heads)
            q_smem.fetch(place.rows(q, key_head))
            k_smem.fetch(place.rows(k, key_head))
            copies.commit()
            decays = place.decays(log_decay) * place.scalars(beta, SQUARE, 1)
            copies.wait()
            decayed = decays * products.product(q_smem, k_smem, dk)
            place.rows(scores).store(decayed, TALL.sums, target)
            lower = off_diagonal(decays * products.product(k_smem, k_smem, dk))
            place.rows(inverse).store(_inverse(lower, squares), TALL.sums, target)

    buffers = [products.buffer(1, CHUNK, k)] * 2 + [plgpu.SMEM((3, *SQUARE), jnp.float16)]
    kernel = mosaic.launch(
        body,
        target,
        name="delta_rule_within_chunks",
        out_type=(jax.ShapeDtypeStruct((tokens, heads, CHUNK), k.dtype),) * 2,
        grid={"block": count * heads},
        scratch={"buffers": buffers},
        detect_races=False,
    )
    return kernel(q, k, (gates.log_decay, gates.log_decay), gates.beta, chunks)


def _inverse(lower: jax.Array, squares: Shared) -> jax.Array:
    """Returns the inverse of `I + lower`, by doubling the size of its diagonal blocks.

    Two neighbouring blocks with the inverses A and B, and C below A, have `-B @ C @ A` below A in
    their inverse. So every intermediate is a part of the result, and stays near 1. The powers of
    `lower` would reach 1e18 where keys repeat. Such a range suits float16, with its finer steps.
    """
    distance = indices(SQUARE, 0) ^ indices(SQUARE, 1)
    squares[2].store(lower, TALL.sums)
    inverse = jnp.where(distance == 0, 1.0, jnp.where(distance == 1, -lower, 0))
    for level in range(1, CHUNK.bit_length() - 1):
        # Slower warps may still be reading the other slot, but none this one.
        blocks = squares[level % 2]
        blocks.store(inverse, TALL.sums)
        squares.copies.wait()
        below = products.add_product(TALL.zeros(*SQUARE), inverse, squares[2])
        below = jnp.where(distance >> level == 1, -below, 0)
        inverse = products.add_product(inverse, below, blocks)
    return inverse
