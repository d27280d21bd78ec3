"""The kernels of the softmaxes and of cross-entropy, on `[rows, width]`.

The forward passes keep two numbers for each row: its maximum, and its sum of `exp(x - maximum)`.
From them the backward passes recompute the probabilities, in float32.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.gpu.registers import Registers
from pallas_kernels.gpu.rows import RowTile
from pallas_kernels.softmax.reference import picked
from pallas_kernels.softmax.sweep import Arrays, Pass, sweep
from pallas_kernels.target import Target

type _Saved = tuple[jax.Array, Arrays]

# The maximum starts finite, so that a first chunk of masked values makes no NaN.
_START = float(jnp.finfo(jnp.float32).min), 0.0


def softmax(x: jax.Array, **options: Any) -> jax.Array:
    return softmax_and_save(x, **options)[0]


@functools.partial(jax.jit, static_argnames=("log", "target"))
def softmax_and_save(x: jax.Array, *, log: bool, target: Target) -> tuple[jax.Array, _Saved]:
    def write(rows: RowTile, statistics: Arrays, _: Arrays, chunks: Arrays) -> jax.Array:
        row_max, total = statistics
        [x] = chunks
        if log:
            return x - rows.tile.per_row(row_max) - rows.tile.per_row(jnp.log(total))
        return _probabilities(rows.tile, statistics, x)

    work = Pass("log_softmax" if log else "softmax", _START, _gather_statistics, write)
    y, statistics = sweep(work, [x], [], target)
    return y, (x, statistics)


@functools.partial(jax.jit, static_argnames=("log", "target"))
def softmax_gradient(saved: _Saved, d_y: jax.Array, *, log: bool, target: Target) -> Arrays:
    def reduce(tile: Registers, sums: Arrays, statistics: Arrays, chunks: Arrays) -> Arrays:
        x, d_y = chunks
        return [sums[0] + (d_y if log else d_y * _probabilities(tile, statistics, x)).sum(axis=1)]

    def write(rows: RowTile, sums: Arrays, statistics: Arrays, chunks: Arrays) -> jax.Array:
        x, d_y = chunks
        p = _probabilities(rows.tile, statistics, x)
        along = rows.tile.per_row(sums[0])
        return d_y - p * along if log else p * (d_y - along)

    x, statistics = saved
    name = "log_softmax_backward" if log else "softmax_backward"
    return sweep(Pass(name, (0.0,), reduce, write), [x, d_y], statistics, target)[:1]


def losses(logits: jax.Array, labels: jax.Array, *, target: Target) -> jax.Array:
    return losses_and_save(logits, labels, target=target)[0]


@functools.partial(jax.jit, static_argnames="target")
def losses_and_save(
    logits: jax.Array, labels: jax.Array, *, target: Target
) -> tuple[jax.Array, _Saved]:
    _, (row_max, total) = sweep(
        Pass("cross_entropy", _START, _gather_statistics), [logits], [], target
    )
    each = row_max - picked(logits, labels) + jnp.log(total)
    return jnp.where(labels < 0, 0, each), (logits, [row_max, total, labels])


@functools.partial(jax.jit, static_argnames="target")
def losses_gradient(saved: _Saved, d_losses: jax.Array, *, target: Target) -> tuple[Any, None]:
    def write(rows: RowTile, _: Arrays, given: Arrays, chunks: Arrays) -> jax.Array:
        *statistics, label, weight = given
        tile = rows.tile
        p = _probabilities(tile, statistics, chunks[0])
        label = tile.per_row(label)
        error = jnp.where(rows.first_column + tile.iota(1) == label, p - 1, p)
        return jnp.where(label < 0, 0, error * tile.per_row(weight))

    logits, given = saved
    work = Pass("cross_entropy_backward", write=write)
    return sweep(work, [logits], [*given, d_losses], target)[0], None


def _gather_statistics(tile: Registers, statistics: Arrays, _: Arrays, chunks: Arrays) -> Arrays:
    row_max, total = statistics
    [x] = chunks
    higher = jnp.maximum(row_max, x.max(axis=1))
    return higher, total * _exp(row_max - higher) + _exp(x - tile.per_row(higher)).sum(axis=1)


def _probabilities(tile: Registers, statistics: Arrays, x: jax.Array) -> jax.Array:
    row_max, total = statistics
    return _exp(x - tile.per_row(row_max)) * tile.per_row(1 / total)


def _exp(x: jax.Array) -> jax.Array:
    return jnp.exp2(x * math.log2(math.e))
