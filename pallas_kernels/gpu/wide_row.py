"""One row in the registers of several warpgroups, for when it is too wide for those of one."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import THREADS, Ref
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.gpu.rows import RowTile
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target

_WARP = 32  # Threads in a warp.
_WARPS = 4  # Warps in a warpgroup.
_MOST_MEANS = 4


def registers(width: int, vector: int, warpgroups: int, target: Target) -> Registers:
    """Returns a tile in which each row is one warp's piece of the wide row.

    The simulator has all pieces in one warpgroup, since its stores rewrite whole arrays.
    """
    vectors = cdiv(width, warpgroups * THREADS * vector)
    return Registers(_WARP, vectors, vector, target, stack=warpgroups if target.interpret else 1)


def launch_options(warpgroups: int, target: Target) -> dict[str, Any]:
    scratch = {"exchange": plgpu.SMEM((_MOST_MEANS, warpgroups * _WARPS), jnp.float32)}
    return {} if target.interpret else {"warpgroups": warpgroups, "scratch": scratch}


@dataclasses.dataclass(frozen=True)
class WideRow(RowTile):
    """One row that several warpgroups share.

    For `mean`, the warps exchange their partial sums through a slot of shared memory.

    Call it two to four times for each row. Each call has its own slot, and the next call's barrier
    keeps the following row from overwriting that slot while it is read.
    """

    exchange: Ref = None
    slots: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    @property
    def first_warp(self) -> Any:
        return 0 if self.tile.target.interpret else lax.axis_index("warpgroup") * _WARPS

    @property
    def row(self) -> jax.Array:
        return self.tile.starts.full(self.first_row, jnp.int32)

    @property
    def column(self) -> jax.Array:
        return super().column + (self.first_warp + self.tile.starts.iota(0)) * self.tile.shape[1]

    def mean(self, values: jax.Array) -> jax.Array:
        pieces = super().mean(values)
        if self.tile.target.interpret:
            return jnp.full_like(pieces, pieces.sum())
        slot = self.exchange.at[next(self.slots)]
        mosaic.store_global(slot.at[pl.ds(self.first_warp, _WARPS)], pieces)
        mosaic.block_barrier()
        total = sum(slot[i] for i in range(slot.shape[0]))
        return mosaic.filled(pieces.shape, total, self.tile.layout.reduce(1))

    def centered(self, values: jax.Array) -> jax.Array:
        values -= self.tile.per_row(self.mean(values))
        return jnp.where(self.tile.per_vector(self.column) < self.width, values, 0)
