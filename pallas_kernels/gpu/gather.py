"""Fills a `Tile` with chosen rows, which Hopper's TMA cannot do, by a warpgroup's `cp.async`."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.mosaic import MMA_ROWS, PANEL, SWIZZLED, Index, Ref, Tile, take
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.target import Target


def row_tile(target: Target) -> Registers:
    """Returns the tile for 64 rows' indices.

    Eight threads share a row, and each copies 16 bytes.
    """
    return Registers(8, 1, 1, target, stack=MMA_ROWS // 16)


def gather(source: Ref, rows: jax.Array, column: Index, tile: Tile, target: Target) -> None:
    """Starts copying `source[0, rows, column:]`, with zeros for what is out of bounds."""
    width = tile.mma.shape[1]

    @plgpu.inline_mgpu(arg_types=(SWIZZLED, ptx.READ_ONLY, row_tile(target).layout, ptx.SCALAR))
    def copy(_: Any, smem: ptx.Value, gmem: ptx.Value, rows: ptx.Array, column: ptx.Int) -> None:
        # Blocks of 8 rows by 128 bytes lie side by side. The row permutes its 16-byte chunks.
        row = ptx.thread() >> 3 & 15
        chunk = ptx.thread() & 7
        pitch = 2 * width
        own = (row >> 3) * (8 * pitch) + (row & 7) * 128 + (chunk ^ row & 7) * 16
        start = ptx.value(ptx.shared_address(smem) + own)
        for i, across in itertools.product(range(MMA_ROWS // 16), range(0, width, PANEL)):
            destination = ptx.advanced(start, 16 * i * pitch + 16 * across)
            ptx.copy_chunk(destination, gmem, rows, i, column + chunk * 8 + across)

    if target.interpret:
        tile.mma[...] = take(source[0], (rows[:, :1], column + jnp.arange(width)[None]))
    else:
        copy(tile.mma, source, rows, jnp.int32(column))


def wait_for_gathers(target: Target, but: int = 0) -> None:
    """Closes a group of gathers, and lets wgmma see all groups `but` so many of the latest."""
    if not target.interpret:
        code = f"cp.async.commit_group; cp.async.wait_group {but};"
        plgpu.inline_mgpu()(lambda _: ptx.asm(code))()
    plgpu.commit_smem()
