"""Launches a kernel in which each thread makes a few vectors of an array, in storage order."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import THREADS, Ref, grid_index
from pallas_kernels.gpu.registers import Registers, widest_vector
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target

_MOST_VECTORS = 2**31 - 2**16  # They are counted in 32 bits, past the end of the last thread block.


def obstacle(shape: Sequence[int], dtype: jnp.dtype) -> str | None:
    vectors = math.prod(shape) // widest_vector(shape[-1], dtype.itemsize)
    if max(vectors, shape[-1]) > _MOST_VECTORS:
        return f"{math.prod(shape):,} values in rows of {shape[-1]:,} are too many for the kernel"
    return None


def launch(
    body: Callable[..., None],
    target: Target,
    *,
    name: str,
    out_type: Any,
    over: jax.ShapeDtypeStruct,
    vectors: int,
) -> Callable[..., Any]:
    """Makes a kernel of `body(tile, indices, *inputs, *outputs)`, with `vectors` for each thread.

    The indices are where the tile's vectors start in an array like `over`.
    """
    *leading, width = over.shape
    tile = Registers(THREADS, vectors, widest_vector(width, over.dtype.itemsize), target)
    sizes = *leading, width // tile.vector

    def block(*refs: Ref) -> None:
        rest = grid_index("block") * THREADS * vectors + tile.starts.iota(1)
        indices: list[jax.Array] = []
        for size in sizes[:0:-1]:
            whole = lax.div(rest, tile.starts.full(size, rest.dtype))
            indices.insert(0, rest - whole * size)
            rest = whole
        *outer, last = rest, *indices
        body(tile, (*outer, last * tile.vector), *refs)

    grid = {"block": cdiv(math.prod(sizes), THREADS * vectors)}
    return mosaic.launch(block, target, name=name, out_type=out_type, grid=grid)
