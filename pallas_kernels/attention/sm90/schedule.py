"""The order in which a persistent attention kernel takes its blocks of queries."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.attention.tiles import BLOCK_Q
from pallas_kernels.gpu.mosaic import Index, div, grid_index, mod
from pallas_kernels.shapes import cdiv

_L2_SHARE = 16 * 2**20  # Bytes that the thread blocks stream at one time.


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Gives each worker (a thread block) an even share, although later queries see more keys.

    Heads are taken in sections whose keys and values fit in L2. Within a section, blocks are
    sorted by position, upwards and downwards in turn and ending on the lightest. That list
    is dealt to the workers forwards, then backwards, and so on.
    """

    batch: int
    heads: int
    q_blocks: int
    section: int
    workers: int
    shares_bias: bool  # Then a head's sequences run side by side, and read it once from DRAM.

    @classmethod
    def of(
        cls, batch: int, heads: int, rows: int, bytes_per_head: float, sms: int, bias: Any
    ) -> "Schedule":
        q_blocks = cdiv(rows, BLOCK_Q)
        total = batch * heads
        # A section that gave each worker only a block or two could not be dealt evenly.
        section = min(max(int(_L2_SHARE / bytes_per_head), cdiv(4 * sms, q_blocks)), total)
        shares_bias = bias is not None and len(bias) == 1
        return cls(batch, heads, q_blocks, section, min(sms, total * q_blocks), shares_bias)

    def turns(self) -> jax.Array:
        """Returns how many blocks this worker gets."""
        return turns(self.batch * self.heads * self.q_blocks, self.workers)

    def block(self, turn: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the sequence, the head and the block of queries of this worker's turn."""
        index = dealt(turn, self.workers)
        total = self.batch * self.heads
        section = div(index, self.section * self.q_blocks)
        first_head = section * self.section
        heads = jnp.minimum(self.section, total - first_head)
        index -= first_head * self.q_blocks
        downwards = mod(cdiv(total, self.section) - section, 2) == 1
        rank = div(index, heads)
        head = first_head + mod(index, heads)
        block = jnp.where(downwards, self.q_blocks - 1 - rank, rank)
        if self.shares_bias:
            return mod(head, self.batch), div(head, self.batch), block
        return div(head, self.heads), mod(head, self.heads), block


def dealt(turn: jax.Array, workers: int) -> jax.Array:
    """Returns this worker's item of a list that is dealt forwards, then backwards, and so on."""
    worker = grid_index("worker")
    return turn * workers + jnp.where(mod(turn, 2) == 0, worker, workers - 1 - worker)


def turns(items: Index, workers: int) -> jax.Array:
    """Returns how many items `dealt` gives this worker."""
    rounds = div(items, workers)
    return rounds + (dealt(rounds, workers) < items).astype(jnp.int32)
