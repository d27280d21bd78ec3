"""The norms' backward kernel.

A thread block walks over rows, and reads each once. It recomputes their statistics, writes their
gradients, and keeps its sums for the scale and the bias in registers. XLA adds up the sums of all
thread blocks.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gpu import mosaic, wide_row
from pallas_kernels.gpu.mosaic import Index, Ref, div, grid_index, mod
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.gpu.rows import RowTile
from pallas_kernels.norm import reference, rotation
from pallas_kernels.norm.reference import Options
from pallas_kernels.rope import Rope
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target

_COLUMNS = 4096  # Columns for each warpgroup, whose registers hold several values for each column.


@functools.partial(jax.jit, static_argnames=("options", "target", "tile"))
def gradients(
    saved: tuple[jax.Array, jax.Array, jax.Array | None, Rope | None],
    cotangents: tuple[jax.Array, ...],
    *,
    options: Options,
    target: Target,
    tile: Registers | None = None,
) -> tuple[Any, ...]:
    """Returns the gradient of each operand of `normalize`. `saved` starts with x + residual."""
    x, scale, bias, rope = saved
    samples, count, width = x.shape
    tile = tile or rotation.choose_tile(x, rope, options, target)
    height, _ = tile.shape
    warpgroups = cdiv(width, _COLUMNS)
    if is_wide := warpgroups > 1:
        tile = wide_row.registers(width, tile.vector, warpgroups, target)
        height = 1
        # Ordered loads keep the scale out of the registers.
        tile = dataclasses.replace(tile, ordered=warpgroups > 2)
    held = tile.vectors * tile.vector
    # About as many thread blocks as their registers let it hold.
    per_sm = 1 if is_wide else min(max(56 // held, 2), 8)
    groups = cdiv(count, height)
    workers = min(groups, max(target.sms * per_sm // samples, 1))  # Thread blocks for each sample.
    prefetch = warpgroups <= 2  # The next rows load early, if registers are left for them.
    eps = max(options.eps, 1e-30)  # The rows of zeros past the end must add no NaN to the sums.

    def body(
        scale: Ref, rope: Any, inputs: list[Ref], d_x: Ref, partial_sums: list[Ref], **scratch: Ref
    ) -> None:
        sample = div(grid_index("block"), workers)
        worker = mod(grid_index("block"), workers)

        def place(turn: Index) -> RowTile:
            kind: Any = functools.partial(wide_row.WideRow, **scratch) if is_wide else RowTile
            return kind(tile, width, (sample,), (turn * workers + worker) * height)

        def load(turn: Index) -> list[jax.Array]:
            return [place(turn).load(ref) for ref in inputs]

        gain = place(0).per_column(scale)

        def step(turn: Index, carry: Any) -> Any:
            sums, loaded = carry
            rows = place(turn)
            following = load(turn + 1) if prefetch else None
            x, d_y, *d_total = (each.astype(jnp.float32) for each in loaded or load(turn))
            if rope is not None:
                d_y = rotation.rotated(d_y, rows, rope, options, back=True)
            if options.center:
                x = rows.centered(x)
            inverse = lax.rsqrt(rows.mean(x * x) + eps)
            terms = d_y * x * tile.per_row(inverse), d_y
            sums = [total + term for total, term in zip(sums, terms, strict=False)]
            pulled = d_y * (gain if prefetch else rows.per_column(scale))
            along = rows.mean(pulled * x) * inverse * inverse
            if options.center:
                pulled -= tile.per_row(rows.mean(pulled))
            rows.store(
                d_x, sum(d_total, (pulled - x * tile.per_row(along)) * tile.per_row(inverse))
            )
            return sums, following

        start = [tile.full(0)] * len(partial_sums), load(0) if prefetch else None
        sums, _ = lax.fori_loop(0, div(groups - worker + workers - 1, workers), step, start)
        for ref, total in zip(partial_sums, sums, strict=True):
            place(0).store(ref, total)

    sums_type = jax.ShapeDtypeStruct((samples, workers * height, width), jnp.float32)
    kernel = mosaic.launch(
        body,
        target,
        name="layer_norm_backward" if options.center else "rms_norm_backward",
        out_type=(jax.ShapeDtypeStruct(x.shape, x.dtype), [sums_type] * (1 if bias is None else 2)),
        grid={"block": samples * workers},
        **(wide_row.launch_options(warpgroups, target) if is_wide else {}),
    )
    d_x, partial_sums = kernel(scale, rotation.widened(rope, options), [x, *cotangents])
    d_scale = partial_sums[0].sum(axis=1).astype(scale.dtype)
    d_bias = None if bias is None else partial_sums[1].sum(axis=1).astype(bias.dtype)
    # The tables' own gradient is almost always dead code.
    plain = dataclasses.replace(options, keeps=False)
    by_tables = functools.partial(reference.normalize, x, scale, bias, None, options=plain)
    [d_rope] = jax.vjp(by_tables, rope)[1](cotangents[:1]) if rope else [None]
    d_residual = d_x if len(cotangents) > 1 and not options.keeps else None
    return d_x, d_scale, d_bias, cotangents[0] if options.adds_after else d_residual, d_rope
