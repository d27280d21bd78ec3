"""Writes a token's key and value into the cache, in the kernel that then attends to them."""

from collections.abc import Sequence

import jax
from jax.experimental import pallas as pl

from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import TMA_ALIGNMENT, Index, Ref
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.target import Target


def append(
    caches: Sequence[Ref],
    new: Sequence[Ref],
    row: Index,
    head: Index,
    length: jax.Array,
    is_last_share: jax.Array,
    target: Target,
) -> None:
    """Only the block with the last share of the keys reads that place, so it alone writes it."""
    if not new:
        return
    tile = Registers(32, 1, TMA_ALIGNMENT, target, ordered=True)
    column = tile.starts.iota(1) * TMA_ALIGNMENT + (tile.starts.iota(0) << 16)  # One warp's.
    values = [tile.load(ref, row, head, column) for ref in new]

    @pl.when(is_last_share & (length > 0))
    def _() -> None:
        for cache, value in zip(caches, values, strict=True):
            tile.store(cache, row, length - 1, head, column, value=value)
        mosaic.commit_global(target)
