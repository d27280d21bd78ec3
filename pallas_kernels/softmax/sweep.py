"""Launches a kernel that first reduces rows, and then writes a result as large as they are.

Rows that fit in registers are read once. Longer ones are read twice, in chunks, and by so few
blocks at a time that the L2 cache serves much of the second reading.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.mosaic import THREADS, Index, Ref, div, grid_index, load_global
from pallas_kernels.registers import Registers, widest_vector
from pallas_kernels.rows import Rows, choose_registers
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


def sweep(
    work: Pass,
    inputs: Arrays,
    given: Arrays,
    target: Target,
    chunk: int = 32,
    per_core: int | None = None,
) -> tuple[Any, Arrays]:
    """Returns the result, or None, and the sums. Inputs are `[rows, width]`, `given` `[rows]`."""
    (count, width), dtype = inputs[0].shape, inputs[0].dtype
    vector = widest_vector(width, dtype.itemsize)
    if width * len(inputs) <= _MOST_HELD // (1 if vector > 1 else 2):
        tile = choose_registers(count, width, vector, target)
    else:
        tile = Registers(THREADS, chunk // vector, vector, target)
    height, chunks = tile.shape[0], cdiv(width, tile.shape[1])
    groups = cdiv(count, height)
    workers = min(groups, target.cores * per_core) if per_core and chunks > 1 else groups

    def process(first: Index, inputs: list[Ref], given: Any, results: Any, kept: Any) -> None:
        own, per_row = pl.ds(first, height), tile.layout.reduce(1)
        given = [load_global(ref.at[own], per_row) for ref in given]

        def window(chunk: Index) -> Rows:
            return Rows(tile, width, (), first, chunk * tile.shape[1])

        def load(chunk: Index) -> list[jax.Array]:
            fills = zip(inputs, (-jnp.inf, 0), strict=False)
            return [window(chunk).load(ref, fill).astype(jnp.float32) for ref, fill in fills]

        def repeat(step: Callable[..., Any], carry: Any) -> Any:
            if chunks == 1:
                return step(0, held, carry)
            return lax.fori_loop(0, chunks, lambda i, carry: step(i, load(i), carry), carry)

        held = load(0) if chunks == 1 else None
        sums = [mosaic.filled((height,), value, per_row) for value in work.start]
        if reduce := work.reduce:
            sums = repeat(lambda _, values, sums: list(reduce(tile, sums, given, values)), sums)
        for ref, values in zip(kept, sums, strict=True):
            mosaic.store_global(ref.at[own], values)
        if write := work.write:

            def finish(chunk: Index, values: Arrays, _: None) -> None:
                window(chunk).store(results[0], write(window(chunk), sums, given, values))

            repeat(finish, None)

    def body(*refs: Any) -> None:
        block, run = grid_index("block"), lambda group: process(group * height, *refs)
        if workers == groups:
            return run(block)
        turns = div(groups - block + workers - 1, workers)
        pl.loop(0, turns)(lambda turn: run(turn * workers + block))

    result = [jax.ShapeDtypeStruct((count, width), dtype)] if work.write else []
    kept = [jax.ShapeDtypeStruct((groups * height,), jnp.float32)] * len(work.start)
    grid = {"block": workers}
    kernel = mosaic.launch(body, target, name=work.name, out_type=(result, kept), grid=grid)
    result, kept = kernel(list(inputs), [pad_to_multiple(values, height) for values in given])
    return result[0] if result else None, [values[:count] for values in kept]
