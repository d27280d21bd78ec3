"""Whole rows of an array in a thread block's registers, for the norms and the softmaxes."""

import dataclasses

import jax
import jax.numpy as jnp

from pallas_kernels.gpu.mosaic import THREADS, Index, Ref
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target


def choose_registers(rows: int, width: int, vector: int, target: Target) -> Registers:
    """A row that stays within a warp needs no shared memory to be reduced."""
    if width > (1024 if rows >= 4 else 512):
        lanes = THREADS
    else:
        lanes = next((lanes for lanes in (4, 8, 16) if width <= 16 * lanes), 32)
    return Registers(lanes, cdiv(width, lanes * vector), vector, target)


@dataclasses.dataclass(frozen=True)
class Rows:
    """A window on arrays `[*leading, rows, width]`, which may reach past their ends."""

    tile: Registers
    width: int
    leading: tuple[Index, ...]
    first_row: Index
    first_column: Index = 0

    @property
    def row(self) -> jax.Array:
        """Of each vector."""
        return self.first_row + self.tile.starts.iota(0)

    @property
    def column(self) -> jax.Array:
        """Where each vector starts."""
        return self.first_column + self.tile.starts.iota(1) * self.tile.vector

    def load(self, ref: Ref, fill: float = 0) -> jax.Array:
        return self.tile.load(ref, *self.leading, self.row, self.column, fill=fill)

    def store(self, ref: Ref, value: jax.Array) -> None:
        self.tile.store(ref, *self.leading, self.row, self.column, value=value)

    def per_column(self, ref: Ref) -> jax.Array:
        """Loads `ref[*leading, width]` into every row."""
        return self.tile.load(ref, *self.leading, self.column).astype(jnp.float32)

    def mean(self, values: jax.Array) -> jax.Array:
        return values.sum(axis=1) * (1 / self.width)

    def centered(self, values: jax.Array) -> jax.Array:
        values -= self.tile.per_row(self.mean(values))
        if self.tile.shape[1] == self.width:
            return values
        return jnp.where(self.tile.iota(1) < self.width, values, 0)
