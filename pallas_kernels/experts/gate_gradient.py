"""Takes the cotangent of the experts' hidden rows back through their shares and their gate."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.activation.formulas import recovered
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Index, Ref, grid_index
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.gpu.rows import RowTile
from pallas_kernels.grouped.gate import Gate
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target


@functools.partial(jax.jit, static_argnames=("gate", "target"))
def pull_back(
    cotangent: jax.Array, kept: list[jax.Array], shares: jax.Array, gate: Gate, target: Target
) -> tuple[jax.Array, jax.Array]:
    """Returns the gradients of the gate and `up` side by side, and of the `shares[rows]`.

    `kept` has the result, the gate, and `up` unless a division gives it. All are `[rows, width]`.
    """
    count, width = cotangent.shape
    dtype = cotangent.dtype
    tile = Registers(32, 1, 8, target)
    height, step = tile.shape

    def body(inputs: list[Ref], shares: Ref, d_both: Ref, d_shares: Ref) -> None:
        def window(turn: Index) -> RowTile:
            return RowTile(tile, width, (), grid_index("block") * height, turn * step)

        row = window(0).row
        share = tile.per_vector(tile.starts.load(shares, row))

        def take_turn(turn: jax.Array, total: jax.Array) -> jax.Array:
            rows = window(turn)
            d, hidden, g, *up = (x.astype(jnp.float32) for x in [rows.load(ref) for ref in inputs])
            up = up or [recovered(gate.activation, g, hidden)]
            for half, gradient in enumerate(gate.pulled_back(d * share, g, *up)):
                column = jnp.where(rows.column < width, rows.column + half * width, 2 * width)
                tile.store(d_both, row, column, value=gradient)
            return tile.dot(d, hidden, total)

        total = lax.fori_loop(0, cdiv(width, step), take_turn, tile.starts.full(0)).sum(axis=1)
        starts = tile.starts  # Only one lane is in bounds.
        starts.store(d_shares, row, starts.iota(1), value=starts.per_row(total))

    out_type = (
        jax.ShapeDtypeStruct((count, 2 * width), dtype),
        jax.ShapeDtypeStruct((count, 1), "float32"),
    )
    grid = {"block": cdiv(count, height)}
    kernel = mosaic.launch(body, target, name="experts_gate_gradient", out_type=out_type, grid=grid)
    d_both, d_shares = kernel([cotangent, *kept], shares)
    return d_both, d_shares[:, 0]
