"""The product of one row, as in decoding at batch 1, on any GPU.

Nothing is used twice, so this needs neither tensor cores nor a ring in shared memory. Threads
read the weights straight into registers and keep float32 sums, which lets them normalise the
row on the way. A block makes a few *pairs* of sums: a gate and what it multiplies, two values
that RoPE turns together, or just two columns.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.activation.formulas import activate
from pallas_kernels.matmul import operands
from pallas_kernels.matmul.gemv_tiles import VECTOR, Tiles, candidates, values_per_load
from pallas_kernels.matmul.problem import Output, Problem
from pallas_kernels.mosaic import THREADS, Index, Ref, div, grid_index, mod
from pallas_kernels.registers import Registers
from pallas_kernels.shapes import cdiv, pad_to_multiple
from pallas_kernels.target import Target
from pallas_kernels.tune.table import tiles_for

type _Arrays = list[jax.Array]


@dataclasses.dataclass(frozen=True)
class Dense:
    """How threads read and multiply a weight `[1, N, K]`."""

    kernel: ClassVar[str] = "gemv"

    w: Any
    tile: Registers

    def load(self, column: jax.Array, vector: jax.Array) -> Any:
        """Starts reading the 16 bytes with such an index, of each thread's column."""
        return self.tile.load(self.w, 0, column, vector * VECTOR)

    def multiply(self, loaded: Sequence[Any], xs: _Arrays, totals: _Arrays) -> _Arrays:
        """Adds each load's product with the row, which comes as float32 tiles, to its total."""
        products = zip(loaded, totals, strict=True)
        return [self.tile.dot(w.astype(jnp.float32), xs[0], total) for w, total in products]


@functools.partial(jax.jit, static_argnames=("eps", "reader", "target", "tiles"))
def solve(
    problem: Problem,
    scale: jax.Array | None = None,
    *,
    eps: float = 0.0,
    reader: type[Dense] = Dense,
    target: Target,
    tiles: Tiles | None = None,
) -> tuple[jax.Array, ...]:
    """With a `scale`, multiplies `rms_norm(problem.a, scale, eps)`."""
    tiles = tiles or tiles_for(reader.kernel, candidates, target, problem, *jax.tree.leaves(scale))
    width = tiles.pairs * 2 // problem.weights_per_output

    def body(refs: Problem, scale: Ref, *results: Ref, exchange: Ref) -> None:
        def run(index: int, column: jax.Array) -> None:
            output = refs.outputs[index]
            block = _Block(refs.a, scale, eps, problem.k, output, reader, tiles, target, column)
            extras = block.extras()
            block.store(block.gathered(block.sums(), exchange), extras, results[index])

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
    a, scale = jax.tree.map(lambda x: pad_to_multiple(x, VECTOR), (problem.a, scale))
    return kernel(dataclasses.replace(problem, a=a), scale)


@dataclasses.dataclass(frozen=True)
class _Block:
    """One block's view of one output."""

    x: Ref
    scale: Ref
    eps: float
    k: int
    output: Output
    reader: type[Dense]
    tiles: Tiles
    target: Target
    column: jax.Array

    @property
    def tile(self) -> Registers:
        """A row of this reads one column's weights. It has one row, or one for each warp."""
        return Registers(self.tiles.lanes, 1, VECTOR, self.target, ordered=True)

    @property
    def last_tile(self) -> Registers:
        """A row of this finishes one pair."""
        return Registers(THREADS // self.tiles.pairs, 1, 1, self.target, ordered=True)

    def columns(self, pair: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Of both members of these pairs."""
        if len(self.output.weights) == 2:
            return self.column + pair, self.column + pair
        apart = self.output.rope[0].shape[1] if self.output.rope else self.tiles.pairs
        before = div(self.column, 2)
        first = div(before, apart) * 2 * apart + mod(before, apart) + pair
        return first, first + apart

    def sums(self) -> _Arrays:
        """Each thread's share of the pairs' first members, and then of their second."""
        tile, depth, weights = self.tile, self.tiles.depth, self.output.weights
        height, lanes = tile.starts.shape
        streaming = dataclasses.replace(tile, streams=True)
        pairs = [self.columns(tile.starts.iota(0) + i) for i in range(0, self.tiles.pairs, height)]
        readers = [self.reader(weights[0], streaming), self.reader(weights[-1], streaming)]
        places = [(readers[member], pair[member]) for member in (0, 1) for pair in pairs]
        count = values_per_load(weights[0])
        steps = cdiv(self.k, count * lanes)

        def vector(step: Index) -> jax.Array:
            return step * lanes + tile.starts.iota(1)

        def load_row(step: Index) -> list[_Arrays]:
            starts = [vector(step) * count + i for i in range(0, count, VECTOR)]
            xs = [tile.load(self.x, 0, 0, start) for start in starts]
            return [xs] if self.scale is None else [xs, [tile.load(self.scale, i) for i in starts]]

        def load(first: Index, steps: int) -> Any:
            loaded = [
                [r.load(column, vector(first + i)) for r, column in places] for i in range(steps)
            ]
            loaded = list(zip([load_row(first + i) for i in range(steps)], loaded, strict=True))
            mosaic.keep_order(self.target)
            return loaded

        def multiply(loaded: Any, state: Any) -> Any:
            totals, squares = state
            for row, weights in loaded:
                xs, *gains = jax.tree.map(lambda x: x.astype(jnp.float32), row)
                for gain in gains:
                    squares = functools.reduce(lambda sums, x: tile.dot(x, x, sums), xs, squares)
                    xs = list(map(jnp.multiply, xs, gain))
                totals = readers[0].multiply(weights, xs, totals)
                mosaic.keep_order(self.target)
            return totals, squares

        zeros = tile.starts.full(0)
        state = [zeros] * len(places), zeros
        turns = cdiv(steps, depth)
        if turns == 1:
            state = multiply(load(0, steps), state)
        elif self.tiles.doubled:

            def turn(i: Index, carry: Any) -> Any:
                following = load((i + 1) * depth, depth)
                return following, multiply(*carry)

            state = multiply(*lax.fori_loop(0, turns - 1, turn, (load(0, depth), state)))
        else:
            state = lax.fori_loop(0, turns, lambda i, s: multiply(load(i * depth, depth), s), state)
        totals, squares = state
        if self.scale is None:
            return totals
        inverse = tile.starts.per_row(lax.rsqrt(squares.sum(axis=1) * (1 / self.k) + self.eps))
        return [total * inverse for total in totals]

    def gathered(self, sums: Sequence[jax.Array], exchange: Ref) -> _Arrays:
        """Adds up the threads' shares. Through shared memory, all pairs take one reduction."""
        mosaic.store_global(exchange, jnp.concatenate(sums))
        tile, pairs = self.last_tile, self.tiles.pairs
        vector = min(self.tiles.lanes // tile.lanes, 4)
        wide = Registers(tile.lanes, self.tiles.lanes // (tile.lanes * vector), vector, self.target)
        shares = mosaic.load_global(exchange, wide.layout)
        shares = wide.thread_sums(shares[:pairs]), wide.thread_sums(shares[pairs:])
        return [tile.per_row(each.sum(axis=1)) for each in shares]

    @property
    def finished_columns(self) -> tuple[jax.Array, ...]:
        """A pair gives two results, or with a gate one."""
        return self.columns(self.last_tile.iota(0))[: 3 - len(self.output.weights)]

    def extras(self) -> Any:
        """Starts reading the epilogue's biases, cos and sin, and residuals."""
        tile, output, columns = self.last_tile, self.output, self.finished_columns
        biases = [tile.load(output.bias, at) for at in columns if output.bias is not None]
        residuals = [
            tile.load(output.residual, 0, 0, at) for at in columns if output.residual is not None
        ]
        before = div(self.column, 2)
        rope = [tile.load(t, 0, mod(before, t.shape[1]) + tile.iota(0)) for t in output.rope or ()]
        return biases, rope, residuals

    def store(self, sums: _Arrays, extras: Any, result: Ref) -> None:
        """The epilogue, as `Output` defines it."""
        tile, columns = self.last_tile, self.finished_columns
        biases, rope, residuals = jax.tree.map(lambda x: x.astype(jnp.float32), extras)
        ys, ups = sums[: len(columns)], sums[len(columns) :]
        if biases:
            ys = list(map(jnp.add, ys, biases))
        if self.output.activation:
            ys = [activate(self.output.activation, y) for y in ys]
        for up in ups:
            ys = [ys[0] * up]
        if rope:
            cos, sin = rope
            ys = [ys[0] * cos - ys[1] * sin, ys[1] * cos + ys[0] * sin]
        if residuals:
            ys = list(map(jnp.add, ys, residuals))
        for y, column in zip(ys, columns, strict=True):
            tile.store(result, 0, tile.iota(1), column, value=y)  # Only one lane is in bounds.
