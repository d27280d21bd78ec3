"""The matmul of one row (GEMV), as in decoding at batch 1, on any GPU.

Nothing is used twice, so this needs neither tensor cores nor a ring in shared memory. Threads
read the weights straight into registers and keep float32 sums, which lets them normalise the
row on the way. A thread block makes a few *pairs* of sums: a gate and what it multiplies, two
values that RoPE turns together, or just two columns.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.activation.formulas import activate
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import THREADS, Index, Ref, div, grid_index, mod
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.gpu.rows import RowTile
from pallas_kernels.matmul.common import operands
from pallas_kernels.matmul.gemv.tiles import VECTOR, Tiles, candidates, values_per_load
from pallas_kernels.matmul.problem import Output, Problem
from pallas_kernels.matmul.tuned import tiles_for
from pallas_kernels.rope import turned
from pallas_kernels.shapes import cdiv, pad_to_multiple
from pallas_kernels.target import Target

type _Arrays = list[jax.Array]


@dataclasses.dataclass(frozen=True)
class Dense:
    """How threads read and multiply a weight `[batch, N, K]`. Each row of the tile is a column."""

    kernel: ClassVar[str] = "gemv"

    w: Any
    tile: Registers
    columns: jax.Array
    batch: Index = 0

    def load(self, vectors: jax.Array) -> Any:
        """Starts reading each thread's 16 bytes, which have such indices in its columns."""
        return self.tile.load(self.w, self.batch, self.columns, vectors * VECTOR)

    def multiply(self, loaded: Any, xs: _Arrays, totals: jax.Array) -> jax.Array:
        """Adds the dot products with the row, which comes as float32 tiles."""
        return self.tile.dot(loaded.astype(jnp.float32), xs[0], totals)


@functools.partial(jax.jit, static_argnames=("eps", "reader", "target", "tiles"))
def solve(
    problem: Problem,
    *affine: jax.Array,
    eps: float = 0.0,
    reader: type[Dense] = Dense,
    target: Target,
    tiles: Tiles | None = None,
) -> tuple[jax.Array, ...]:
    """Multiplies one row: `problem.a`, its RMSNorm given a scale, or with a bias its LayerNorm."""
    tiles = tiles or tiles_for(reader.kernel, candidates, target, problem, *affine)
    width = tiles.pairs * 2 // problem.weights_per_output

    def body(refs: Problem, affine: tuple[Ref, ...], *results: Ref, exchange: Ref) -> None:
        def run(index: int, column: jax.Array) -> None:
            block = Block(refs.outputs[index], column, tiles, target)
            extras = block.extras()
            sums = block.sums(reader, refs.a, problem.k, affine, eps)
            block.store(block.gathered(sums, exchange), extras, results[index])

        operands.with_output(problem, width, grid_index("block"), run)

    kernel = mosaic.launch(
        body,
        target,
        name=reader.kernel,
        out_type=tuple(jax.ShapeDtypeStruct((1, 1, n), problem.out_dtype) for n in problem.widths),
        grid={"block": sum(cdiv(n, width) for n in problem.widths)},
        scratch={"exchange": plgpu.SMEM((2 * tiles.pairs, tiles.lanes), jnp.float32)},
        detect_races=False,
    )
    a, affine = jax.tree.map(lambda x: pad_to_multiple(x, VECTOR), (problem.a, affine))
    return kernel(dataclasses.replace(problem, a=a), affine)


@dataclasses.dataclass(frozen=True)
class Block:
    """One thread block's part of one output, from `column` on."""

    output: Output
    column: jax.Array
    tiles: Tiles
    target: Target

    @property
    def last_tile(self) -> Registers:
        """The tile of the epilogue, in which each row finishes one pair."""
        return Registers(THREADS // self.tiles.pairs, 1, 1, self.target, ordered=True)

    def columns(self, tile: Registers) -> _Arrays:
        """Returns the columns of the pairs' first and second members. With a gate they are one."""
        if len(self.output.weights) == 2:
            return [self.column + tile.starts.iota(0)]
        apart = self.output.rope[0].shape[1] if self.output.rope else self.tiles.pairs
        before = div(self.column, 2)
        first = div(before, apart) * 2 * apart + mod(before, apart) + tile.starts.iota(0)
        return [first, first + apart]

    def sums(
        self, reader: Callable[..., Any], x: Ref, k: int, affine: tuple[Ref, ...], eps: float
    ) -> jax.Array:
        """Returns each thread's share of the pairs' first members, and then of their second."""
        pairs, lanes, depth, doubled = dataclasses.astuple(self.tiles)
        weights = self.output.weights
        row = Registers(lanes, 1, VECTOR, self.target, ordered=True)
        tile = dataclasses.replace(row, stack=pairs // row.shape[0], streams=True)
        columns = self.columns(tile)
        count = values_per_load(weights[0])
        readers = [reader(weights[i], tile, columns[i]) for i in (0, -1)]
        # RMSNorm's factor can wait for the sums. LayerNorm's statistics must be known first.
        whole = RowTile(dataclasses.replace(row, vectors=cdiv(k, lanes * VECTOR)), k, (0,), 0)
        whole_row = whole.tile.load(x, 0, 0, whole.column) if len(affine) == 2 else None

        def load_step(step: Index) -> Any:
            own = step * lanes + tile.starts.iota(1)
            first = (step * lanes + row.starts.iota(1)) * count
            starts = [first + i for i in range(0, count, VECTOR)]
            gains = [[row.load(each, start) for each in affine] for start in starts]
            return [row.load(x, 0, 0, i) for i in starts], gains, [r.load(own) for r in readers]

        def load(turn: Index) -> Any:
            loaded = [load_step(turn * depth + i) for i in range(depth)]
            mosaic.keep_order(self.target)
            return loaded

        def multiply(loaded: Any, state: Any) -> Any:
            totals, squares = state
            standardize = None if whole_row is None else _standardizer(whole, whole_row, row, eps)
            for *values, parts in loaded:
                xs, gains = jax.tree.map(lambda x: x.astype(jnp.float32), values)
                for i, own in enumerate(gains):
                    if standardize:
                        xs[i] = standardize(xs[i]) * own[0] + own[1]
                    elif own:
                        squares = row.dot(xs[i], xs[i], squares)
                        xs[i] = xs[i] * own[0]
                totals = [readers[i].multiply(parts[i], xs, totals[i]) for i in (0, 1)]
                mosaic.keep_order(self.target)
            return totals, squares

        def overlap(turn: Index, carry: Any) -> Any:
            return load(turn + 1), multiply(*carry)

        turns = cdiv(k, count * lanes * depth)
        state = [tile.starts.full(0)] * 2, row.starts.full(0)
        if doubled:
            state = multiply(*lax.fori_loop(0, turns - 1, overlap, (load(0), state)))
        else:
            state = lax.fori_loop(0, turns, lambda turn, state: multiply(load(turn), state), state)
        totals = jnp.concatenate(state[0])
        if len(affine) != 1:
            return totals
        inverse = row.starts.per_row(lax.rsqrt(state[1].sum(axis=1) * (1 / k) + eps))
        return totals * jnp.concatenate([inverse] * 2 * tile.stack)

    def gathered(self, sums: jax.Array, exchange: Ref) -> _Arrays:
        """Adds up the threads' shares. Through shared memory, all pairs take one reduction."""
        mosaic.store_global(exchange, sums)
        tile = dataclasses.replace(self.last_tile, stack=2)
        each = self.tiles.lanes // self.last_tile.lanes
        wide = dataclasses.replace(tile, vectors=cdiv(each, 4), vector=min(each, 4))
        totals = tile.per_row(
            wide.thread_sums(mosaic.load_global(exchange, wide.layout)).sum(axis=1)
        )
        return [totals[: self.tiles.pairs], totals[self.tiles.pairs :]]

    def extras(self) -> list[_Arrays]:
        """Starts reading the epilogue's biases, cos and sin, and residuals."""
        tile = self.last_tile
        output = self.output
        before = div(self.column, 2)
        columns = self.columns(tile)
        return [
            [tile.load(output.bias, at) for at in columns if output.bias is not None],
            [tile.load(t, 0, mod(before, t.shape[1]) + tile.iota(0)) for t in output.rope or ()],
            [tile.load(output.residual, 0, 0, at) for at in columns if output.residual is not None],
        ]

    def store(self, sums: _Arrays, extras: list[_Arrays], result: Ref) -> None:
        """Applies the epilogue that `Output` defines, and writes the result."""
        tile = self.last_tile
        columns = self.columns(tile)
        biases, rope, residuals = jax.tree.map(lambda x: x.astype(jnp.float32), extras)
        ys = sums[: len(columns)]
        ups = sums[len(columns) :]
        if biases:
            ys = list(map(jnp.add, ys, biases))
        if self.output.activation:
            ys = [activate(self.output.activation, y) for y in ys]
        for up in ups:
            ys = [ys[0] * up]
        if rope:
            ys = list(turned(*ys, *rope))
        if residuals:
            ys = list(map(jnp.add, ys, residuals))
        for y, column in zip(ys, columns, strict=True):
            tile.store(result, 0, tile.iota(1), column, value=y)  # Only one lane is in bounds.


def _standardizer(
    rows: RowTile, values: jax.Array, part: Registers, eps: float
) -> Callable[[jax.Array], jax.Array]:
    """Returns a function that centres and scales a `part` of a row as the whole row."""
    values = values.astype(jnp.float32)
    mean = rows.mean(values)
    centered = rows.centered(values)
    inverse = lax.rsqrt(rows.mean(centered * centered) + eps)
    return lambda x: (x - part.per_row(mean)) * part.per_row(inverse)
