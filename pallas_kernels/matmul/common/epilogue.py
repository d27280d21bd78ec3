"""What the GEMM kernels do with the accumulators while these are still in registers."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.activation.formulas import activate, off_zero
from pallas_kernels.gpu.mosaic import Index, Ref, load_global, spread
from pallas_kernels.matmul.problem import Output
from pallas_kernels.rope import rotate


def finish(
    products: Sequence[jax.Array],
    output: Output,
    row: Index,
    column: Index,
    layout: Any,
    keep: Callable[[Sequence[jax.Array]], None] = lambda products: None,
    column_axis: int = 1,
) -> jax.Array:
    """Applies all of an `Output` but its residual to float32 tiles that start at (row, column).

    With RoPE a tile is whole heads. Bias and tables are padded to whole tiles' parts, and a
    part wholly outside the result reads the last one inside instead: it is never stored.
    `keep` is shown the accumulators as the activation and the gate get them. Transposed tiles,
    whose `column_axis` is 0, cannot be rotated.

    RoPE's tables are read only now, since holding them during the main loop spills registers.
    """
    y, *ups = products
    rows = y.shape[1 - column_axis]
    columns = y.shape[column_axis]

    def by_column(vector: Ref, like: jax.Array) -> jax.Array:
        values = load_global(vector, layout.reduce(1 - column_axis)).astype(jnp.float32)
        return spread(values, like.shape, column_axis, layout)

    def normalized(head: jax.Array) -> jax.Array:
        if output.head_scale is None:
            return head
        inverse = lax.rsqrt((head * head).sum(axis=1) * (1 / head.shape[1]) + output.head_eps)
        return head * spread(inverse, head.shape, 0, layout) * by_column(output.head_scale, head)

    if output.bias is not None:
        y += by_column(output.bias.at[_inside(column, columns, output.bias.shape[0])], y)
    if output.divisible:
        y = off_zero(y)
    if output.activation:
        keep([y, *ups])
        y = activate(output.activation, y)
    for up in ups:
        y *= up
    if output.gate is not None:
        y *= by_column(output.gate.at[_inside(column, columns, output.gate.shape[0])], y)
    if output.rope:
        cos, sin = (load_global(t.at[_inside(row, rows, t.shape[0])], layout) for t in output.rope)
        head_dim = 2 * cos.shape[1]
        heads = (normalized(y[:, i : i + head_dim]) for i in range(0, columns, head_dim))
        y = jnp.concatenate([rotate(head, cos, sin) for head in heads], axis=1)
    return y


def _inside(start: Index, size: int, limit: int) -> Any:
    return pl.ds(jnp.minimum(start, limit - size), size)
