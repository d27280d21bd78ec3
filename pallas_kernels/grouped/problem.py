"""The form in which a grouped matmul reaches a kernel."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.activation.formulas import off_zero
from pallas_kernels.gpu.mosaic import TMA_ALIGNMENT, Index, load_global, spread
from pallas_kernels.grouped.gate import Gate
from pallas_kernels.matmul.problem import Output, Problem
from pallas_kernels.quant.quantized import Quantized
from pallas_kernels.shapes import cdiv, pad_to_multiple, round_up

_WIDEST_PART = 256  # The most columns that an epilogue finishes at once.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Grouped:
    """A grouped matmul, in which row i of the result is `x[rows[i]] @ w[the group of i]`."""

    x: Any  # [rows, K]
    w: Any  # [groups, K, N], dense or `Quantized`.
    ends: Any  # [groups]: where each group's rows end, which is where the next one's start.
    out_dtype: Any = jax.tree.static()
    transpose_w: bool = jax.tree.static(default=False)  # It is stored as [groups, N, K].
    rows: Any = None  # [M]; by default each row of `x` in turn.
    fills: bool = jax.tree.static(default=False)  # Rows past the groups are zeros, not unwritten.
    # With a gate, the first half of N gates the second. This many of them follow as results.
    gate: Gate | None = jax.tree.static(default=None)
    bias: Any = None  # [groups, N], only with a gate.
    keeps: int = jax.tree.static(default=0)

    @property
    def m(self) -> int:
        return len(self.x if self.rows is None else self.rows)

    @property
    def n(self) -> int:
        """The result's width."""
        return self.w.shape[1 if self.transpose_w else 2] // (2 if self.gate else 1)

    @property
    def is_packed(self) -> bool:
        return isinstance(self.w, Quantized)

    @property
    def problem(self) -> Problem:
        """The operands, as the main loops take them."""
        output = Output((self.w,) * (2 if self.gate else 1))
        return Problem(
            self.x[None], (output,), self.out_dtype, False, self.transpose_w, self.keeps > 0
        )

    def like_plain(self, batch: int, m: int) -> Problem:
        """Returns a batch of plain matmuls with `m` rows each, for which tiles can be chosen."""
        k = self.x.shape[1]
        dtype = self.x.dtype
        w: Any = jax.ShapeDtypeStruct((batch, k, self.n), dtype)
        if self.is_packed:
            words = jax.ShapeDtypeStruct((self.n, 0), self.w._words.dtype)
            w = dataclasses.replace(self.w, _words=words)
        output = Output((w,) * (2 if self.gate else 1))
        return Problem(jax.ShapeDtypeStruct((batch, m, k), dtype), (output,), self.out_dtype)

    def out_types(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        shape = 1, self.m, round_up(self.n, TMA_ALIGNMENT)
        return (jax.ShapeDtypeStruct(shape, self.out_dtype),) * (1 + self.keeps)

    def groups(self, height: int, band: int) -> "Groups":
        """Returns the table for tiles of `height` rows, of which `band` are swept together."""
        bias = self.bias
        if bias is not None:
            bias = pad_to_multiple(bias.reshape(len(bias), 2, self.n), _WIDEST_PART)
        ends = jnp.append(self.ends, self.m) if self.fills else self.ends
        count = min(self.m // height + len(ends), self.m)
        table, counts = _row_tiles(ends, count, height, band)
        return Groups(
            table, counts, self.rows, bias, self.n, self.gate, self.fills, self.keeps == 1
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    """Where the groups' tiles lie, and their epilogue. Inside a kernel the arrays are refs."""

    table: Any  # See `_row_tiles`.
    # How many row tiles there are up to each group. With `fills`, the zeros are a last group.
    counts: Any
    rows: Any
    bias: Any  # [groups, 2, padded N]
    n: int = jax.tree.static()
    gate: Gate | None = jax.tree.static()
    fills: bool = jax.tree.static()
    divisible: bool = jax.tree.static()  # As in `Output`.

    def row_tiles(self, with_zeros: bool = False) -> jax.Array:
        return self.counts[self.counts.shape[0] - 1 - (self.fills and not with_zeros)]

    def locate(self, index: jax.Array, height: int, width: int) -> tuple[jax.Array, ...]:
        """Returns a tile's group, first row, group's end and first column.

        Tiles are numbered down a band, and then across.
        """
        columns = cdiv(self.n, width)
        slot = jax.lax.div(index, columns)
        group, first, end, top, tall = (self.table[slot, i] for i in range(5))
        column = jax.lax.div(index - top * columns, tall)
        row = index - top * columns
        return group, first + (row - column * tall) * height, end, column * width

    def finish(
        self,
        group: Index,
        parts: Sequence[jax.Array],
        column: Index,
        layout: Any,
        keep: Callable[[Sequence[jax.Array]], None],
    ) -> jax.Array:
        if self.gate is None:
            return parts[0]
        if self.bias is not None:
            own = (self.bias.at[group, i, pl.ds(column, parts[0].shape[1])] for i in (0, 1))
            biases = (load_global(each, layout.reduce(0)).astype(jnp.float32) for each in own)
            parts = [y + spread(b, y.shape, 1, layout) for y, b in zip(parts, biases, strict=True)]
        if self.divisible:
            parts = [off_zero(parts[0]), parts[1]]
        keep(parts)
        return self.gate(*parts)


def starts_of(ends: jax.Array) -> jax.Array:
    return jnp.pad(ends[:-1], (1, 0))


def running_sum(values: jax.Array) -> jax.Array:
    """Returns the cumulative sum along the first axis, in a form that XLA can fuse if short."""
    if values.ndim > 1 or len(values) > 1024:
        return jnp.cumsum(values, axis=0, dtype=jnp.int32)
    index = jnp.arange(len(values))
    return jnp.where(index <= index[:, None], values, 0).sum(axis=1, dtype=jnp.int32)


def _row_tiles(ends: jax.Array, count: int, height: int, band: int) -> tuple[jax.Array, jax.Array]:
    """Lists the row tiles, of which none crosses a group's end, and counts them up to each group.

    Each has its group, its band's first row, the group's end, and the band's first tile and size.
    A band stays within a group, so that a weight is read from memory once for each band.
    """
    starts = starts_of(ends)
    slots = jnp.arange(count, dtype=jnp.int32)
    sizes = (ends - starts + height - 1) // height
    totals = running_sum(sizes)
    group = jnp.minimum((totals <= slots[:, None]).sum(axis=1, dtype=jnp.int32), len(ends) - 1)
    first = (totals - sizes)[group]
    down = (slots - first) // band * band
    tall = jnp.clip(sizes[group] - down, 1, band)
    columns = group, starts[group] + down * height, ends[group], first + down, tall
    return jnp.stack(columns, axis=1), totals
