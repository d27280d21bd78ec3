"""Takes a cotangent back through a GEMM's gate, activation and bias, in one pass.

Doing so in the epilogue of the GEMM before would save 1% to 2% of GPT-2's training step, but needs
an op for a whole MLP.
"""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.activation.formulas import pulled_back, recovered
from pallas_kernels.activation.reference import Activation
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Ref, grid_index, unravel
from pallas_kernels.gpu.registers import Registers, widest_vector
from pallas_kernels.gpu.rows import RowTile
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target


@functools.partial(jax.jit, static_argnames=("activation", "biased", "target", "divides"))
def pull_back(
    cotangent: jax.Array,
    kept: tuple[jax.Array, ...],
    activation: Activation | None,
    biased: bool,
    target: Target,
    divides: bool = False,
) -> tuple[tuple[jax.Array, ...], jax.Array | None]:
    """Returns the cotangent of each matmul, and the bias's in float32.

    All arrays are `[batch, M, N]`. `kept` has the activation's input, and for a gate also what
    it multiplies, or with `divides` the result.
    """
    batch, m, n = cotangent.shape
    dtype = cotangent.dtype
    inputs = [x.reshape(batch * m, n) for x in (cotangent, *kept)]
    tile = Registers(8 if n % 256 else 32, 1, widest_vector(n, dtype.itemsize), target)
    height, width = tile.shape
    parts = 8 // len(inputs) if biased else 2
    columns = cdiv(n, width)
    loads = cdiv(batch * m, parts * height)
    # A thread block loads several tiles at once. For the bias it goes on, so that its sums are few.
    turns = min(cdiv(loads * columns, 8 * target.sms), 64 // parts) if biased else 1
    rows = cdiv(loads, turns)

    def body(inputs: list[Ref], results: list[Ref], sums: list[Ref]) -> None:
        row, column = unravel(grid_index("block"), (rows, columns))

        def window(index: jax.Array) -> RowTile:
            return RowTile(tile, n, (), index * height, column * width)

        def take_turn(turn: jax.Array, total: jax.Array) -> jax.Array:
            windows = [window((turn * rows + row) * parts + i) for i in range(parts)]
            loaded = [[each.load(ref) for ref in inputs] for each in windows]
            for each, values in zip(windows, loaded, strict=True):
                wide = [x.astype(jnp.float32) for x in values]
                if activation and divides:
                    wide[2] = recovered(activation, *wide[1:])
                gradients = pulled_back(activation, *wide) if activation else wide
                total += gradients[0]
                for ref, gradient in zip(results, gradients, strict=False):
                    each.store(ref, gradient)
            return total

        total = jax.lax.fori_loop(0, turns, take_turn, tile.full(0))
        for ref in sums:
            window(row).store(ref, total)

    kernel = mosaic.launch(
        body,
        target,
        name="gemm_epilogue_gradient",
        out_type=(
            [jax.ShapeDtypeStruct(x.shape, dtype) for x in inputs[1:]],
            [jax.ShapeDtypeStruct((rows * height, n), jnp.float32)] if biased else [],
        ),
        grid={"block": rows * columns},
    )
    results, sums = kernel(inputs)
    products = tuple(x.reshape(batch, m, n) for x in results) or (cotangent,)
    return products, sums[0].sum(0) if biased else None
