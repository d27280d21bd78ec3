"""Arithmetic on whole rows in a block's registers, for the forward and backward kernels."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import Ref, load_global, spread
from pallas_kernels.norm.tiles import Tiles


@dataclasses.dataclass(frozen=True)
class Rows:
    tiles: Tiles
    width: int  # Without the padding, which holds zeros.

    @property
    def shape(self) -> tuple[int, int]:
        return self.tiles.rows, self.tiles.width

    @property
    def layout(self) -> Any:
        """Neighbouring threads hold neighbouring vectors of a row, so that accesses coalesce."""
        vector, warp = self.tiles.vector, 32 * self.tiles.vector
        tiling: tuple[tuple[int, ...], ...]
        warps: Any
        if self.tiles.warps_per_row == 4:
            tiling, warps = ((1, 4 * warp), (warp,), (vector,)), -3
        elif self.tiles.rows == 4:
            tiling, warps = ((4, warp), (vector,)), -3
        else:
            tiling, warps = ((1, warp), (vector,)), plgpu.Replicated(4)
        return plgpu.Layout.TILED(plgpu.Tiling(tiling), (warps,), lane_dims=(-2,), vector_dim=-1)

    def mean(self, values: jax.Array) -> jax.Array:
        return values.sum(axis=1) * (1 / self.width)

    def per_row(self, values: jax.Array) -> jax.Array:
        return spread(values, self.shape, 0, self.layout)

    def per_column(self, ref: Ref) -> jax.Array:
        values = load_global(ref, self.layout.reduce(0)).astype(jnp.float32)
        return spread(values, self.shape, 1, self.layout)

    def centered(self, values: jax.Array) -> jax.Array:
        values -= self.per_row(self.mean(values))
        if self.tiles.width == self.width:
            return values
        column = plgpu.broadcasted_iota(jnp.int32, self.shape, 1, layout=self.layout)
        return jnp.where(column < self.width, values, 0)
