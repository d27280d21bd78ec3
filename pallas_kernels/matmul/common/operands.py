"""How the GEMM kernels address their operands, and the padding that their copies need."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.gpu.mosaic import PANEL, TMA_ALIGNMENT, Index, Ref, span
from pallas_kernels.matmul.problem import Output, Problem
from pallas_kernels.matmul.reference import finished
from pallas_kernels.quant.quantized import Quantized
from pallas_kernels.shapes import cdiv, pad_to_multiple, round_up


def aligned(problem: Problem, rows: int, columns: int, multiple: int = PANEL) -> Problem:
    """Pads what copies cannot address, and what the epilogue reads in `rows` by `columns` parts.

    An operand whose K is contiguous needs K to be a multiple of 8. Otherwise its M or N must
    also be a `multiple`. The matrices of real models need nothing, and are not copied. Nor are
    packed codes, and their scales only if N is no multiple of 8.
    """
    k_last = 1, TMA_ALIGNMENT
    k_first = TMA_ALIGNMENT, multiple

    def pad(tree: Any, *multiples: int) -> Any:
        return jax.tree.map(lambda x: pad_to_multiple(x, *multiples), tree)

    def align_weight(w: Any) -> Any:
        if isinstance(w, Quantized):
            scales, zero_points = pad((w.scales, w.zero_points), TMA_ALIGNMENT)
            return dataclasses.replace(w, scales=scales, zero_points=zero_points)
        return pad(w, *(k_last if problem.transpose_b else k_first))

    def align(output: Output) -> Output:
        return dataclasses.replace(
            output,
            weights=tuple(map(align_weight, output.weights)),
            bias=pad(output.bias, columns),
            gate=pad(output.gate, columns),
            residual=pad(output.residual, TMA_ALIGNMENT),
            rope=pad(output.rope, rows, 1),
        )

    if problem.transpose_a and problem.a.ndim > 3:  # Images, whose K is no one axis.
        return problem
    a = pad(problem.a, *(k_first if problem.transpose_a else k_last))
    return dataclasses.replace(problem, a=a, outputs=tuple(map(align, problem.outputs)))


def result_types(problem: Problem) -> tuple[jax.ShapeDtypeStruct, ...]:
    shapes = ((problem.batch, problem.m, round_up(n, TMA_ALIGNMENT)) for n in problem.result_widths)
    return tuple(jax.ShapeDtypeStruct(shape, problem.out_dtype) for shape in shapes)


def trimmed(problem: Problem, results: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    return tuple(y[:, :, :n] for y, n in zip(results, problem.result_widths, strict=True))


def summed_over_shares(
    launch: Callable[..., tuple[jax.Array, ...]], problem: Problem, splits: int
) -> tuple[jax.Array, ...]:
    """Calls `launch(problem, out_type)`. With several shares of K, these take the batch's place.

    Then the kernel has no epilogue. XLA applies that as it adds the shares up.
    """
    if splits == 1:
        return trimmed(problem, launch(problem, result_types(problem)))
    outputs = tuple(Output(output.weights) for output in problem.outputs)
    bare = dataclasses.replace(problem, outputs=outputs, out_dtype=jnp.float32)
    out_type = tuple(y.update(shape=(splits, *y.shape[1:])) for y in result_types(bare))
    return tuple(
        finished(output, problem.out_dtype, shares.sum(axis=0, keepdims=True))
        for output, shares in zip(
            problem.outputs, trimmed(bare, launch(bare, out_type)), strict=True
        )
    )


def panel_shape(size: int, k_last: bool, k: int = PANEL) -> tuple[int, int]:
    """Returns the stored shape of `size` rows of A, or columns of B, by one panel of K."""
    return (size, k) if k_last else (k, size)


def panel_of(
    ref: Ref, batch: Index, start: Index, size: int, k_step: Index, k_last: bool, k: int = PANEL
) -> Ref:
    across = span(start, size)
    along = span(k_step * k, k)
    return ref.at[batch, across, along] if k_last else ref.at[batch, along, across]


def with_output(
    problem: Problem, tile_n: int, column_tile: jax.Array, action: Callable[[int, jax.Array], None]
) -> None:
    """Calls `action(output's index, first column)` for a tile of all outputs side by side."""
    if len(problem.outputs) == 1:
        return action(0, column_tile * tile_n)
    first = 0
    for index, width in enumerate(problem.widths):
        end = first + cdiv(width, tile_n)
        branch = functools.partial(action, index, (column_tile - first) * tile_n)
        pl.when((first <= column_tile) & (column_tile < end))(branch)
        first = end
