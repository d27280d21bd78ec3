"""RoPE inside the norms' kernels: `y * cos + partners(y) * sin`, with tables as wide as a head."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gpu.mosaic import Ref
from pallas_kernels.gpu.registers import Registers, widest_vector
from pallas_kernels.gpu.rows import RowTile, choose_registers
from pallas_kernels.norm.reference import Options
from pallas_kernels.rope import Rope, paired
from pallas_kernels.target import Target


def fuses(width: int, interleaved: bool) -> bool:
    """Says whether some tile lets one thread hold both elements of each pair."""
    return interleaved or (width % 8 == 0 and width <= 512)


def choose_tile(x: jax.Array, rope: Rope | None, options: Options, target: Target) -> Registers:
    _, rows, width = x.shape
    itemsize = x.dtype.itemsize
    if rope is None or options.interleaved:
        return choose_registers(rows, width, widest_vector(width, itemsize), target)
    vector = widest_vector(width // 8, itemsize)
    lanes = math.gcd(width // (2 * vector), 32)
    return Registers(lanes, width // (lanes * vector), vector, target)


def widened(rope: Rope | None, options: Options) -> Rope | None:
    if rope is None:
        return None
    cos, sin = rope
    return paired(cos, cos, options.interleaved), paired(-sin, sin, options.interleaved)


def rotated(
    y: jax.Array, rows: RowTile, rope: tuple[Ref, Ref], options: Options, back: bool = False
) -> jax.Array:
    tile = rows.tile
    half = rows.width // 2
    heads, tokens = (tile.starts.full(n, jnp.int32) for n in (options.heads, rope[0].shape[0]))
    token = lax.rem(lax.div(rows.row, heads), tokens)
    cos, sin = (tile.load(table, token, rows.column) for table in rope)
    if options.interleaved:
        partners = tile.swap_neighbours(y)
    else:
        partners = jnp.concatenate([y[:, half:], y[:, :half]], axis=1)
    return y * cos - partners * sin if back else y * cos + partners * sin
