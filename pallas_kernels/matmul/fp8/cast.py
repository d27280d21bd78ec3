"""The kernel that rounds a matrix to fp8, and that can compute the matrix first.

wgmma takes 8-bit operands only with K contiguous, and an operand's two matmuls sum over different
axes. So the kernel writes codes in both layouts. A thread block holds 128 × 128 values, and each
thread 16 rows by 8 columns of them, which it transposes in its own registers.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.activation.formulas import pulled_back, recovered
from pallas_kernels.activation.reference import Activation
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Ref, div, grid_index, mod, unravel
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.matmul.fp8_reference import BLOCK, CODE, scale_and_inverse
from pallas_kernels.shapes import cdiv, pad_to_multiple
from pallas_kernels.target import Target

_LANES = 16  # Threads across a row.
_VECTOR = 8  # Columns that each thread holds.
_STACK = 16  # Rows that each thread holds.
_GROUPS = BLOCK // _STACK  # Sets of threads that share rows.
_LINE_BYTES = 128
_PART = 4  # A thread computes this many of its rows at a time, which bounds its registers.


class Scaled(NamedTuple):
    """An fp8 operand of the GEMM and its scales, with K padded by zeros to whole blocks."""

    codes: Any  # [1, rows, K]
    scales: Any  # Float32 [K / 128, rows], with the rows padded to whole blocks too.


class Cast(NamedTuple):
    """A matrix as an operand whose K is its columns, and as one whose K is its rows."""

    plain: Any
    transposed: Any


_BOTH = Cast(True, True)


@dataclasses.dataclass(frozen=True)
class _Part:
    """Some of the rows that each thread has. What lies outside an array is zero."""

    tile: Registers
    row: jax.Array
    column: jax.Array

    def load(self, ref: Ref) -> jax.Array:
        return self.tile.load(ref, self.row, self.column).astype(jnp.float32)

    def per_row(self, ref: Ref) -> jax.Array:
        return self.tile.per_vector(self.tile.starts.load(ref, self.row))

    def per_column(self, ref: Ref) -> jax.Array:
        return self.tile.load(ref, self.column).astype(jnp.float32)


@functools.partial(jax.jit, static_argnames=("target", "layouts", "is_weight"))
def cast(x: jax.Array, target: Target, layouts: Cast = _BOTH, is_weight: bool = False) -> Cast:
    def compute(part: _Part, x: Ref) -> list[jax.Array]:
        return [part.load(x)]

    return _launch("fp8_cast", compute, [_aligned(x)], x.shape, 1, target, layouts, is_weight)[0]


@functools.partial(jax.jit, static_argnames=("eps", "target", "layouts"))
def normalized(
    x: jax.Array, *affine: jax.Array, eps: float, target: Target, layouts: Cast = _BOTH
) -> Cast:
    """Rounds the RMSNorm of `x`, or with a bias its LayerNorm. XLA finds the rows' statistics."""
    wide = x.astype(jnp.float32)
    means = [wide.mean(axis=1)] if len(affine) == 2 else []
    centered = wide - means[0][:, None] if means else wide
    inverse = jax.lax.rsqrt((centered * centered).mean(axis=1) + eps)

    def compute(part: _Part, x: Ref, inverse: Ref, means: Any, affine: Any) -> list[jax.Array]:
        y = part.load(x) - part.per_row(means[0]) if means else part.load(x)
        y = y * part.per_row(inverse) * part.per_column(affine[0])
        return [y + part.per_column(affine[1]) if means else y]

    inputs = _aligned(x), inverse, means, _aligned(affine)
    return _launch("fp8_norm", compute, inputs, x.shape, 1, target, layouts)[0]


@functools.partial(jax.jit, static_argnames=("activation", "divides", "target"))
def through_activation(
    cotangent: jax.Array, *kept: jax.Array, activation: Activation, divides: bool, target: Target
) -> list[Cast]:
    """Rounds the cotangents that `epilogue_gradient.pull_back` would give.

    One thread block rounds both of a gate's gradients. One for each takes a third longer.
    """

    def compute(part: _Part, *refs: Ref) -> list[jax.Array]:
        values = [part.load(ref) for ref in refs]
        if divides:
            values[2] = recovered(activation, *values[1:])
        return pulled_back(activation, *values)

    inputs = _aligned((cotangent, *kept))
    shape = cotangent.shape
    return _launch("fp8_epilogue_gradient", compute, inputs, shape, len(kept), target)


def _aligned(arrays: Any) -> Any:
    return jax.tree.map(lambda x: pad_to_multiple(x, _VECTOR), arrays)


def _launch(
    name: str,
    compute: Callable[..., list[jax.Array]],
    inputs: Sequence[Any],
    shape: tuple[int, ...],
    count: int,
    target: Target,
    layouts: Cast = _BOTH,
    is_weight: bool = False,
) -> list[Cast]:
    """Computes and rounds `count` matrices. `compute(part, *inputs)` gives a part of each."""
    blocks = tuple(cdiv(size, BLOCK) for size in shape)
    tile = Registers(_LANES, 1, _VECTOR, target, stack=_STACK)

    def body(inputs: Sequence[Any], *results: Cast) -> None:
        place = unravel(grid_index("block"), blocks)
        # The registers limit the loads in flight. With one matrix to read, a thread block asks
        # L2 for a later one's block. With several, that was slower than asking for its own.
        matrices = [ref for ref in jax.tree.leaves(inputs) if len(ref.shape) == 2]
        later = grid_index("block") + (target.sms if len(matrices) == 1 else 0)
        for ref in matrices:
            _prefetch(ref, (div(later, blocks[1]), mod(later, blocks[1])), target)
        part_tile = dataclasses.replace(tile, stack=_PART)
        own_parts = (
            _part_of(part_tile, place, first) for first in range(0, _STACK, part_tile.stack)
        )
        parts = [[y.astype(jnp.bfloat16) for y in compute(w, *inputs)] for w in own_parts]
        for result, *own in zip(results, *parts, strict=True):
            _store(jnp.concatenate(own), tile, place, result, is_weight)

    def scaled(axis: int) -> Scaled | None:
        codes = jax.ShapeDtypeStruct((1, shape[axis], blocks[1 - axis] * BLOCK), CODE)
        scales = jax.ShapeDtypeStruct((blocks[1 - axis], blocks[axis] * BLOCK), jnp.float32)
        return Scaled(codes, scales) if layouts[axis] else None

    out_type = [Cast(scaled(0), scaled(1))] * count
    grid = {"block": blocks[0] * blocks[1]}
    return mosaic.launch(body, target, name=name, out_type=out_type, grid=grid)(list(inputs))


def _prefetch(ref: Ref, place: Sequence[jax.Array], target: Target) -> None:
    """Asks L2 for a block, with one thread for each row."""
    threads = Registers(BLOCK, 1, 1, target)
    for column in range(0, BLOCK, _LINE_BYTES // ref.dtype.itemsize):
        threads.prefetch(ref, place[0] * BLOCK + threads.iota(1), place[1] * BLOCK + column)


def _part_of(tile: Registers, place: Sequence[jax.Array], first: int = 0) -> _Part:
    """Returns each thread's rows. They are neighbours, so they make one vector when transposed."""
    index = tile.starts.iota(0)
    row = place[0] * BLOCK + (index & (_GROUPS - 1)) * _STACK + (index >> 3) + first
    return _Part(tile, row, place[1] * BLOCK + tile.starts.iota(1) * _VECTOR)


def _store(
    values: jax.Array, tile: Registers, place: Sequence[jax.Array], result: Cast, is_weight: bool
) -> None:
    part = _part_of(tile, place)
    starts = tile.starts
    maxima = jnp.abs(values).max(axis=1).astype(jnp.float32)
    maximum = maxima.max()
    of_rows = starts.per_row(maxima)
    of_block = starts.full(maximum)

    def divided(largest: jax.Array) -> tuple[jax.Array, jax.Array]:
        scale, inverse = scale_and_inverse(largest)
        return (values * tile.per_vector(inverse.astype(values.dtype))).astype(jnp.float32), scale

    if result.plain:
        codes, scale = divided(of_block if is_weight else of_rows)
        tile.store(result.plain.codes, 0, part.row, part.column, value=codes)
        once = jnp.where(starts.iota(1) == 0, part.row, starts.full(-1, jnp.int32))
        starts.store(result.plain.scales, place[1], once, value=scale)
    if result.transposed:
        turned = tile.transposed
        index = turned.starts.iota(0)
        column = place[1] * BLOCK + turned.starts.iota(1) * _VECTOR + (index >> 3)
        row = place[0] * BLOCK + (index & (_GROUPS - 1)) * _STACK
        codes = tile.transpose(divided(of_block)[0])
        turned.store(result.transposed.codes, 0, column, row, value=codes)
        line = Registers(BLOCK, 1, 1, tile.target)
        scale, _ = scale_and_inverse(line.full(maximum))
        column = place[1] * BLOCK + line.iota(1)
        line.store(result.transposed.scales, place[0], column, value=scale)
