"""A layer of experts for one token, as two GEMVs that read only the chosen experts' weights.

The first makes each chosen expert's hidden values, times its share. The second takes those as one
long row, against the experts' weights end to end, and so also sums their results.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.experts.reference import Layer
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Ref, grid_index, unravel
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.matmul.gemv.kernel import Block, Dense
from pallas_kernels.matmul.gemv.tiles import Tiles, tiles_of, values_per_load
from pallas_kernels.matmul.problem import Output
from pallas_kernels.matmul.quantized.gemv import Packed
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target


def suits(layer: Layer) -> bool:
    return len(layer.x) == 1 and layer.hidden % max(values_per_load(layer.down), 16) == 0


@functools.partial(jax.jit, static_argnames=("eps", "target", "tiles"))
def solve(
    layer: Layer, *scale: jax.Array, eps: float = 0.0, target: Target, tiles: Any = (None, None)
) -> jax.Array:
    """Runs the layer. With a scale, the experts take the RMSNorm of `layer.x`."""
    return _down(layer, _hidden(layer, scale, eps, target, tiles[0]), target, tiles[1])


def _hidden(layer: Layer, scale: Any, eps: float, target: Target, tiles: Tiles | None) -> jax.Array:
    k = layer.chosen.size
    hidden = layer.hidden
    width = layer.x.shape[1]
    tiles = tiles or tiles_of(layer.gate_up, width, 2 * k * hidden, target)
    sizes = k, hidden // tiles.pairs
    reader = Packed if layer.is_packed else Dense

    class Gated(Block):
        def columns(self, tile: Registers) -> list[jax.Array]:
            return [self.column + tile.starts.iota(0) + half for half in (0, hidden)]

    def body(layer: Layer, scale: tuple[Ref, ...], result: Ref, exchange: Ref) -> None:
        choice, part = unravel(grid_index("block"), sizes)
        block = Gated(Output((layer.gate_up,) * 2), part * tiles.pairs, tiles, target)
        tile = block.last_tile
        expert = layer.chosen[0, choice]
        columns = block.columns(tile)
        share = tile.load(layer.shares, 0, choice)
        biases = [tile.load(layer.bias, expert, at) for at in columns if layer.bias is not None]
        sums = block.sums(functools.partial(reader, batch=expert), layer.x, width, scale, eps)
        both = block.gathered(sums, exchange)
        if biases:
            both = [y + bias.astype(jnp.float32) for y, bias in zip(both, biases, strict=True)]
        column = choice * hidden + columns[0]  # Only one lane is in bounds.
        tile.store(result, 0, tile.iota(1), column, value=layer.gate(*both) * share)

    operands = dataclasses.replace(layer, x=layer.x[None], down=None, residual=None)
    out = jax.ShapeDtypeStruct((1, 1, k * hidden), layer.x.dtype)
    return _launch(body, "experts_gemv_hidden", out, k * sizes[1], tiles, target)(operands, scale)


def _down(layer: Layer, row: jax.Array, target: Target, tiles: Tiles | None) -> jax.Array:
    width = layer.x.shape[1]
    loads = layer.hidden // values_per_load(layer.down)
    tiles = tiles or tiles_of(layer.down, row.size, width, target)
    reader = Packed if layer.is_packed else Dense

    def body(row: Ref, chosen: Ref, output: Output, result: Ref, exchange: Ref) -> None:
        class EndToEnd(reader):  # type: ignore[misc,valid-type]
            def load(self, vectors: jax.Array) -> Any:
                starts = dataclasses.replace(self.tile.starts, streams=False, ordered=False)
                choice = lax.div(vectors, starts.full(loads, jnp.int32))
                expert = starts.load(chosen, 0, choice, fill=-1)
                return reader(self.w, self.tile, self.columns, expert).load(
                    vectors - choice * loads
                )

        block = Block(output, grid_index("block") * 2 * tiles.pairs, tiles, target)
        extras = block.extras()
        sums = block.sums(EndToEnd, row, row.size, (), 0)
        block.store(block.gathered(sums, exchange), extras, result)

    output = Output(
        (layer.down,), residual=None if layer.residual is None else layer.residual[None]
    )
    out = jax.ShapeDtypeStruct((1, 1, width), row.dtype)
    blocks = cdiv(width, 2 * tiles.pairs)
    return _launch(body, "experts_gemv_down", out, blocks, tiles, target)(
        row, layer.chosen, output
    )[0]


def _launch(
    body: Callable[..., None], name: str, out: Any, blocks: int, tiles: Tiles, target: Target
) -> Callable[..., jax.Array]:
    scratch = {"exchange": plgpu.SMEM((2 * tiles.pairs, tiles.lanes), jnp.float32)}
    options: Any = {"out_type": out, "scratch": scratch, "detect_races": False}
    return mosaic.launch(body, target, name=name, grid={"block": blocks}, **options)
