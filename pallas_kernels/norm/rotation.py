"""RoPE inside the norms' kernels: `y * cos + partners(y) * sin`, with tables as wide as a head."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.mosaic import Ref
from pallas_kernels.norm.reference import Options
from pallas_kernels.registers import Registers, widest_vector
from pallas_kernels.rope import Rope, paired
from pallas_kernels.rows import Rows, choose_registers
from pallas_kernels.target import Target


def choose_tile(x: jax.Array, rope: Rope | None, options: Options, target: Target) -> Registers:
    """No vector may straddle the two halves of a head, if they are what RoPE pairs."""
    _, rows, width = x.shape
    unit = width // 2 if rope and not options.interleaved else width
    return choose_registers(rows, width, widest_vector(unit, x.dtype.itemsize), target)


def widened(rope: Rope | None, options: Options) -> Rope | None:
    if rope is None:
        return None
    cos, sin = rope
    return paired(cos, cos, options.interleaved), paired(-sin, sin, options.interleaved)


@dataclasses.dataclass(frozen=True)
class _OtherHalf(Rows):
    @property
    def column(self) -> jax.Array:
        own, half = super().column, self.width // 2
        return jnp.where(own < half, own + half, jnp.where(own < self.width, own - half, own))


def other_half(rows: Rows) -> Rows:
    """The window in which each value stands where its partner does in `rows`."""
    return _OtherHalf(**vars(rows))


def tables(rows: Rows, rope: tuple[Ref, Ref], options: Options) -> list[Any]:
    heads, tokens = (rows.tile.starts.full(n, jnp.int32) for n in (options.heads, rope[0].shape[0]))
    token = lax.rem(lax.div(rows.row, heads), tokens)
    return [rows.tile.load(table, token, rows.column) for table in rope]
