"""What the kernels for chunks share: their limits, their operands' rows, and a chunk's decays."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.delta_rule.chunks import CHUNK, EPS, Chunks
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
        return along(ref.at[self.chunk, self.head if ref.shape[1] > 1 else 0], shape, axis)

    def sees(self, reader_axis: int = 0) -> jax.Array:
        """Returns whether each token that reads the state sees each that writes it."""
        writer = indices(SQUARE, 1 - reader_axis)
        opening = self.scalars(self.chunks.openings, SQUARE, reader_axis)
        return (writer <= indices(SQUARE, reader_axis)) & (writer >= opening)


def along(vector: Ref, shape: tuple[int, ...], axis: int) -> jax.Array:
    """Loads a vector, and spreads it along one axis of a tile."""
    return spread(load_global(vector, PER_COLUMN if axis else PER_ROW), shape, axis)


def decays(sees: jax.Array, reader_sums: jax.Array, writer_sums: jax.Array) -> jax.Array:
    """Returns the decay between each two tokens, or 0, from their `Gates.log_decay`."""
    return jnp.exp2(jnp.where(sees, (reader_sums - writer_sums) * math.log2(math.e), -jnp.inf))


def inverse_lengths(x: jax.Array) -> jax.Array:
    """Returns what normalizes each row of a float32 tile, all along the row."""
    return spread(lax.rsqrt((x * x).sum(axis=1) + EPS), x.shape, 0)


def diagonal(x: jax.Array) -> jax.Array:
    return (x - off_diagonal(x)).sum(axis=1)  # A mask of its own would take more registers.


def off_diagonal(x: jax.Array) -> jax.Array:
    return jnp.where(indices(SQUARE, 0) == indices(SQUARE, 1), 0, x)
