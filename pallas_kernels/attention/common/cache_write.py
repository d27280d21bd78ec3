"""Writes new keys and values into the cache, inside the decode kernel."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.common.cache import Locate
from pallas_kernels.attention.paging import as_stored
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import TMA_ALIGNMENT, Index, Ref
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target


def append(
    caches: Sequence[Ref],
    new: Sequence[Ref],
    token: Index,
    head: Index,
    locate: Locate,
    position: jax.Array,
    writes: jax.Array,
    target: Target,
) -> None:
    """Stores one token's head if this thread block `writes`. Its own copies may then read it."""
    tile = Registers(32, _vectors(new[0]), TMA_ALIGNMENT, target, ordered=True)
    # Only the first warp is in bounds.
    column = tile.starts.iota(1) * TMA_ALIGNMENT + (tile.starts.iota(0) << 16)
    values = [tile.load(ref, token, head, column) for ref in new]

    @pl.when(writes)
    def _() -> None:
        place = locate(position)
        for cache, value in zip(caches, values, strict=True):
            tile.store(cache, *place, head, column, value=as_stored(value, cache.dtype))
        mosaic.commit_global(target)


def prompt_blocks(new: Any, target: Target) -> int:
    """Returns how many thread blocks `write_prompts` needs for `new[tokens, kv_heads, dim]`."""
    return cdiv(new.shape[0] * new.shape[1], _heads_tile(new, target).shape[0])


def write_prompts(
    caches: Sequence[Ref], new: Sequence[Ref], places: Sequence[Ref], block: Index, target: Target
) -> None:
    """Stores this thread block's share of the tokens. Only a later launch may read them."""
    tile = _heads_tile(new[0], target)
    starts = tile.starts
    kv_heads = new[0].shape[1]
    index = block * tile.shape[0] + starts.iota(0)
    token = lax.div(index, starts.full(kv_heads, index.dtype))
    head = index - token * kv_heads
    column = starts.iota(1) * TMA_ALIGNMENT
    place = [starts.load(ref, token, fill=caches[0].shape[0]) for ref in places]
    values = [tile.load(ref, token, head, column) for ref in new]
    for cache, value in zip(caches, values, strict=True):
        tile.store(cache, *place, head, column, value=as_stored(value, cache.dtype))


def _heads_tile(new: Any, target: Target) -> Registers:
    """Returns a tile in which each row is one head of one token."""
    lanes = next((n for n in (8, 16) if n * TMA_ALIGNMENT >= new.shape[2]), 32)
    return Registers(lanes, _vectors(new), TMA_ALIGNMENT, target, stack=4)


def _vectors(new: Any) -> int:
    """Returns how many vectors of a head each thread of a warp takes."""
    return cdiv(new.shape[2], 32 * TMA_ALIGNMENT)
