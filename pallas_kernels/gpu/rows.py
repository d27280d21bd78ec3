"""Whole rows of an array in a thread block's registers, for the norms and the softmaxes."""

import dataclasses

import jax
import jax.numpy as jnp

from pallas_kernels.gpu.mosaic import THREADS, Index, Ref
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target


def choose_registers(rows: int, width: int, vector: int, target: Target) -> Registers:
    """Chooses a tile for whole rows. A row within one warp is reduced without shared memory."""
    if width > (1024 if rows >= 4 else 512):
        lanes = THREADS
    else:
        lanes = next((lanes for lanes in (4, 8, 16) if width <= 16 * lanes), 32)
    return Registers(lanes, cdiv(width, lanes * vector), vector, target)


@dataclasses.dataclass(frozen=True)
class RowTile:
    """Some rows of arrays `[*leading, rows, width]`, which may reach past the arrays' ends."""

    tile: Registers
    width: int
    leading: tuple[Index, ...]
    first_row: Index
    first_column: Index = 0

    @property
    def row(self) -> jax.Array:
        """The row of each vector."""
        return self.first_row + self.tile.starts.iota(0)

    @property
    def column(self) -> jax.Array:
        """The column at which each vector starts."""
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
