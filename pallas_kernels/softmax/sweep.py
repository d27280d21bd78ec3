"""Launches a kernel that first reduces rows, and then writes a result as large as they are.

Rows that fit in registers are read once. Longer ones are read twice, in chunks. So that the L2
cache serves much of the second reading, few rows are under way at a time, that reading runs
backwards, and its accesses are the first to be evicted.

If long rows start at no multiple of 16 bytes, the chunks cover the aligned middle of each, and its
two ends are read value by value.

Keeping a long row in shared memory instead gains under 1% on an H100.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import THREADS, Index, Ref, grid_index, load_global, mod
from pallas_kernels.gpu.registers import Registers, widest_vector
from pallas_kernels.gpu.rows import RowTile, choose_registers
from pallas_kernels.shapes import cdiv, pad_to_multiple
from pallas_kernels.target import Target

type Arrays = Sequence[jax.Array]

_MOST_HELD = 16_384  # Values of all the inputs' rows, in one warpgroup's registers.


@dataclasses.dataclass(frozen=True)
class Pass:
    """What a kernel does with a float32 chunk of each input, and the values kept for each row.

    Past the end of a row, the first input holds minus infinity and any other zeros.
    """

    name: str
    start: tuple[float, ...] = ()  # The first value of each sum.
    # (tile, sums, given, chunks) gives new sums.
    reduce: Callable[..., Arrays] | None = None
    # (window, sums, given, chunks) gives the result.
    write: Callable[..., jax.Array] | None = None


@dataclasses.dataclass(frozen=True)
class _Chunk(RowTile):
    """A chunk of long rows, whose vectors from column `end` on are out of bounds."""

    end: Index = 0

    @property
    def column(self) -> jax.Array:
        column = super().column
        return jnp.where(column < self.end, column, self.width)


def sweep(work: Pass, inputs: Arrays, given: Arrays, target: Target) -> tuple[Any, Arrays]:
    """Returns the result, or None, and the sums. Inputs are `[rows, width]`, `given` `[rows]`."""
    count, width = inputs[0].shape
    dtype = inputs[0].dtype
    tile = _choose(work, inputs, target)
    height = tile.shape[0]
    chunks = cdiv(width, tile.shape[1])
    blocks = cdiv(count, height)

    def body(inputs: list[Ref], given: Any, results: Any, kept: Any) -> None:
        first = grid_index("block") * height
        own = pl.ds(first, height)
        per_row = tile.layout.reduce(1)
        given = [load_global(ref.at[own], per_row) for ref in given]

        def load(rows: RowTile) -> list[jax.Array]:
            fills = zip(inputs, (-jnp.inf, 0), strict=False)
            return [rows.load(ref, fill).astype(jnp.float32) for ref, fill in fills]

        # What is read only once: the whole rows, or the ends that lie outside the chunks.
        held = [RowTile(tile, width, (), first)] if chunks == 1 else []
        middle: tuple[Index, Index] = 0, width
        if width % tile.vector:
            start = -mod(first, tile.vector) * width & tile.vector - 1
            middle = start, width - mod(width - start, tile.vector)
            edge = dataclasses.replace(tile, vectors=1, aligned=False)
            held = [
                RowTile(edge, width, (), first, at) for at in (start - edge.shape[1], middle[1])
            ]
        loaded = list(map(load, held))

        def repeat(step: Callable[..., Any], carry: Any, again: bool) -> Any:
            def one(index: Index, carry: Any) -> Any:
                start = middle[0] + (chunks - 1 - index if again else index) * tile.shape[1]
                place = dataclasses.replace(tile, streams=again), width, (), first, start
                rows = _Chunk(*place, middle[1]) if held else RowTile(*place)
                return step(rows, load(rows), carry)

            carry = lax.fori_loop(0, chunks, one, carry) if chunks > 1 else carry
            for rows, values in zip(held, loaded, strict=True):
                carry = step(rows, values, carry)
            return carry

        sums = [mosaic.filled((height,), value, per_row) for value in work.start]
        if reduce := work.reduce:
            sums = repeat(lambda at, x, sums: list(reduce(at.tile, sums, given, x)), sums, False)
        for ref, values in zip(kept, sums, strict=True):
            mosaic.store_global(ref.at[own], values)
        if write := work.write:
            [out] = results
            again = work.reduce is not None
            repeat(lambda rows, x, _: rows.store(out, write(rows, sums, given, x)), None, again)

    result = [jax.ShapeDtypeStruct((count, width), dtype)] if work.write else []
    kept = [jax.ShapeDtypeStruct((blocks * height,), jnp.float32)] * len(work.start)
    grid = {"block": blocks}
    kernel = mosaic.launch(body, target, name=work.name, out_type=(result, kept), grid=grid)
    result, kept = kernel(list(inputs), [pad_to_multiple(values, height) for values in given])
    return result[0] if result else None, [values[:count] for values in kept]


def _choose(work: Pass, inputs: Arrays, target: Target) -> Registers:
    count, width = inputs[0].shape
    itemsize = inputs[0].dtype.itemsize
    vector = widest_vector(width, itemsize)
    if width * len(inputs) <= _MOST_HELD // (1 if vector > 1 else 2):
        return choose_registers(count, width, vector, target)
    # Under `vmap`, each array of a stack must still start at a multiple of a vector.
    vector = widest_vector(count * width, itemsize)
    if not (work.reduce and work.write):
        return Registers(THREADS, (64 if work.write else 32) // vector, vector, target)
    # Long chunks of whole vectors take so many registers that few rows are under way.
    is_long = vector * itemsize == 16 and width > 1.5 * _MOST_HELD
    chunks = cdiv(width, THREADS * (128 if is_long else 64) // len(inputs))
    return Registers(THREADS, cdiv(width, chunks * THREADS * vector), vector, target)
