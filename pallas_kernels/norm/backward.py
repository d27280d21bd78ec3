"""The norms' backward kernel, which like the forward one suits any GPU from Ampere on.

A block walks over rows, and reads each once. It makes their statistics again, writes their
gradients, and keeps its sums for the scale and the bias in registers. XLA adds the blocks' up.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.mosaic import Index, Ref, div, grid_index, load_global
from pallas_kernels.norm.rows import Rows
from pallas_kernels.norm.tiles import Tiles, choose_blocks_per_core, choose_tiles
from pallas_kernels.shapes import pad_to_multiple
from pallas_kernels.target import Target


@functools.partial(jax.jit, static_argnames=("eps", "center", "target", "tiles"))
def gradients(
    saved: tuple[jax.Array, jax.Array, jax.Array | None],
    cotangents: tuple[jax.Array, ...],
    *,
    eps: float,
    center: bool,
    target: Target,
    tiles: Tiles | None = None,
) -> tuple[Any, ...]:
    """Returns the gradients of x, scale, bias and residual. `saved` starts with x + residual."""
    x, scale, bias = saved
    rows, width = x.shape
    tiles = tiles or choose_tiles(rows, width, x.dtype.itemsize)
    groups, spare_rows = divmod(rows, tiles.rows)
    workers = min(groups, target.cores * choose_blocks_per_core(tiles))
    prefetch = tiles.values_per_thread <= 32  # The next rows, if registers are left for them.

    def walk(first: Index, turns: Index, sums_row: Index, tiles: Tiles, *refs: Ref) -> None:
        scale, inputs, d_x, partial_sums = refs
        math = Rows(tiles, width)
        gain = math.per_column(scale)

        def place(turn: Index) -> Any:
            return pl.ds(first + turn * workers * tiles.rows, tiles.rows)

        def load(turn: Index) -> list[jax.Array]:
            return [load_global(ref.at[place(turn)], math.layout) for ref in inputs]

        def step(turn: Index, carry: Any) -> Any:
            sums, loaded = carry
            following = load(jnp.minimum(turn + 1, turns - 1)) if prefetch else None
            x, d_y, *d_total = (each.astype(jnp.float32) for each in loaded or load(turn))
            if center:
                x = math.centered(x)
            pulled = d_y * gain
            inverse = lax.rsqrt(math.mean(x * x) + eps)
            along = math.mean(pulled * x) * inverse * inverse
            if center:
                pulled -= math.per_row(math.mean(pulled))
            result = (pulled - x * math.per_row(along)) * math.per_row(inverse)
            d_x[place(turn)] = sum(d_total, result).astype(d_x.dtype)
            terms = d_y * x * math.per_row(inverse), d_y
            return [total + term for total, term in zip(sums, terms, strict=False)], following

        zeros = plgpu.layout_cast(jnp.zeros(math.shape, jnp.float32), math.layout)
        start = [zeros] * len(partial_sums), load(0) if prefetch else None
        sums, _ = lax.fori_loop(0, turns, step, start)
        for ref, total in zip(partial_sums, sums, strict=True):
            mosaic.store_global(ref.at[pl.ds(sums_row, tiles.rows)], total)

    def body(*refs: Ref) -> None:
        block = grid_index("block")
        first, turns = block * tiles.rows, div(groups - block + workers - 1, workers)
        pl.when(block < workers)(lambda: walk(first, turns, first, tiles, *refs))
        if spare_rows:  # Each row that fills no whole group gets a block to itself.
            spare, single = block - workers, dataclasses.replace(tiles, rows=1)
            row, sums_row = groups * tiles.rows + spare, workers * tiles.rows + spare
            pl.when(block >= workers)(lambda: walk(row, 1, sums_row, single, *refs))

    sums_type = jax.ShapeDtypeStruct((workers * tiles.rows + spare_rows, tiles.width), jnp.float32)
    kernel = mosaic.launch(
        body,
        target,
        name="layer_norm_backward" if center else "rms_norm_backward",
        out_type=(
            jax.ShapeDtypeStruct((rows, tiles.width), x.dtype),
            [sums_type] * (1 if bias is None else 2),
        ),
        grid={"block": workers + spare_rows},
    )
    padded = jax.tree.map(lambda a: pad_to_multiple(a, tiles.width), (scale, (x, *cotangents)))
    d_x, partial_sums = jax.tree.map(lambda a: a[:, :width], kernel(*padded))
    d_scale = partial_sums[0].sum(axis=0).astype(scale.dtype)
    d_bias = None if bias is None else partial_sums[1].sum(axis=0).astype(bias.dtype)
    return d_x, d_scale, d_bias, d_x if len(cotangents) > 1 else None
