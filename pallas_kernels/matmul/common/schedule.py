"""The order in which a persistent GEMM's thread blocks take their tiles."""

import dataclasses

import jax
import jax.numpy as jnp

from pallas_kernels.gpu.mosaic import div, grid_index, mod
from pallas_kernels.shapes import cdiv


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Deals tiles out to workers (clusters) in turn, down a band of rows and then across."""

    batch: int  # Or the number of shares, if K is split.
    rows: int
    columns: int
    band: int
    workers: int

    @classmethod
    def of(cls, batch: int, rows: int, columns: int, band: int, most_workers: int) -> "Schedule":
        """Makes a schedule without the few workers that would save no turn, so all end together."""
        tiles = batch * rows * columns
        fewest = cdiv(tiles, cdiv(tiles, most_workers))
        workers = fewest if fewest >= 0.96 * most_workers else min(tiles, most_workers)
        return cls(batch, rows, columns, min(band, rows), workers)

    def turns(self) -> jax.Array:
        """Returns how many tiles this worker gets."""
        total = self.batch * self.rows * self.columns
        return div(total - grid_index("worker") + self.workers - 1, self.workers)

    def tile(self, turn: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the batch, row tile and column tile of this worker's turn."""
        index = turn * self.workers + grid_index("worker")
        batch = div(index, self.rows * self.columns)
        index = mod(index, self.rows * self.columns)
        top = div(index, self.band * self.columns) * self.band
        index -= top * self.columns
        height = jnp.minimum(self.band, self.rows - top)
        return batch, top + mod(index, height), div(index, height)
