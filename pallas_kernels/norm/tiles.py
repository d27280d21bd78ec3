"""Chooses how the threads of a block share rows."""

import dataclasses
import math

from pallas_kernels.shapes import round_up

MAX_WIDTH = 16_384  # A row must fit in one warpgroup's registers.


@dataclasses.dataclass(frozen=True)
class Tiles:
    """A block has four warps. If `rows * warps_per_row` is less, they repeat one another."""

    rows: int
    warps_per_row: int
    width: int  # With padding.
    vector: int  # Values in each of a thread's loads.

    @property
    def values_per_thread(self) -> int:
        return self.width // (32 * self.warps_per_row)


def choose_tiles(rows: int, width: int, itemsize: int) -> Tiles:
    if width > 2048 or (width % 128 == 0 and (rows < 4 or width > 1024)):
        block_rows, warps = 1, 4
    else:  # A warp for each row needs no shared memory to reduce.
        block_rows, warps = (4 if rows >= 4 else 1), 1
    width = round_up(width, 32 * warps)
    return Tiles(block_rows, warps, width, math.gcd(width // (32 * warps), 16 // itemsize))


def choose_blocks_per_core(tiles: Tiles) -> int:
    """For the backward kernel: about as many as its registers let a core hold."""
    return min(max(56 // tiles.values_per_thread, 2), 8)
