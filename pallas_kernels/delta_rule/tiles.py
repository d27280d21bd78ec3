"""What the kernels for chunks share: their limits, their operands' rows, and a chunk's decays."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.delta_rule.chunks import CHUNK, Chunks
from pallas_kernels.gpu.mosaic import PER_COLUMN, PER_ROW, Index, Ref, indices, load_global, spread
from pallas_kernels.gpu.sm80.global_memory import GlobalMatrix

MAX_HEAD_DIM = 128  # A larger state would not fit a thread block's registers.
SQUARE = CHUNK, CHUNK


class Place(NamedTuple):
    """One chunk of one value head, inside a kernel."""

    chunks: Chunks  # Of refs.
    chunk: Index
    head: Index
    start: Index
    end: Index

    @classmethod
    def of(cls, chunks: Chunks, chunk: Index, head: Index) -> "Place":
        return cls(chunks, chunk, head, chunks.starts[chunk], chunks.ends[chunk])

    def rows(self, ref: Ref, head: Index | None = None, column: Index = 0) -> GlobalMatrix:
        """Returns the chunk's rows of `ref[tokens, heads, width]`. The rest read as zeros."""
        start = self.start, self.head if head is None else head, column
        return GlobalMatrix(ref, start, axis=0, end=self.end)

    def scalars(self, ref: Ref, shape: tuple[int, ...], axis: int) -> jax.Array:
        """Spreads the scalars of `ref[chunks, heads or 1, CHUNK]` along one axis of a tile."""
        own = ref.at[self.chunk, self.head if ref.shape[1] > 1 else 0]
        return spread(load_global(own, PER_COLUMN if axis else PER_ROW), shape, axis)

    def decays(self, log_decay: tuple[Ref, Ref], reader_axis: int = 0) -> jax.Array:
        """Returns the decay from each token that writes the state to each that reads it, or 0.

        It takes `Gates.log_decay` as two operands. Mosaic would merge two loads from one, and then
        find no layout that suits both.
        """
        writer_axis = 1 - reader_axis
        writer = indices(SQUARE, writer_axis)
        is_seen = writer <= indices(SQUARE, reader_axis)
        is_seen &= writer >= self.scalars(self.chunks.openings, SQUARE, reader_axis)
        later = self.scalars(log_decay[0], SQUARE, reader_axis)
        between = later - self.scalars(log_decay[1], SQUARE, writer_axis)
        return jnp.exp2(jnp.where(is_seen, between * math.log2(math.e), -jnp.inf))


def off_diagonal(x: jax.Array) -> jax.Array:
    return jnp.where(indices(SQUARE, 0) == indices(SQUARE, 1), 0, x)
