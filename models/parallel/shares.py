"""Cuts one weight into the devices' shares, and puts these end to end along their first axis."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import pallas_kernels as pk


class Part(NamedTuple):
    """How one run of an axis is shared out."""

    size: int
    width: int  # The size of one share. Zeros fill what the last shares lack.
    copies: int = 1  # Neighbouring devices that have the same share.


class Cut(NamedTuple):
    """How a weight is cut up.

    With no parts, every device gets the whole weight, or with `once` only the first does.
    """

    parts: tuple[Part, ...] = ()
    axis: int = 0  # For a quantized weight, -2 is its inputs and -1 its outputs.
    once: bool = False


@functools.partial(jax.jit, static_argnames=("cut", "count"))
def end_to_end(weight: Any, cut: Cut, count: int) -> Any:
    stacked = (_quantized if isinstance(weight, pk.Quantized) else _stacked)(weight, cut, count)
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), stacked)


def _stacked(x: jax.Array, cut: Cut, count: int) -> jax.Array:
    if cut.once:
        return jnp.pad(x[None], [(0, count - 1)] + [(0, 0)] * x.ndim)
    if not cut.parts:
        return jnp.broadcast_to(x, (count, *x.shape))
    axis = cut.axis % x.ndim
    shares = []
    ends = list(itertools.accumulate(part.size for part in cut.parts[:-1]))
    for run, (size, width, copies) in zip(jnp.split(x, ends, axis), cut.parts, strict=True):
        different = count // copies
        run = jnp.pad(run, [(0, (different * width - size) * (i == axis)) for i in range(x.ndim)])
        run = run.reshape(*x.shape[:axis], different, width, *x.shape[axis + 1 :])
        shares.append(jnp.repeat(jnp.moveaxis(run, axis, 0), copies, axis=0))
    return jnp.concatenate(shares, axis=axis + 1)


def _quantized(w: pk.Quantized, cut: Cut, count: int) -> pk.Quantized:
    """Cuts up a quantized weight. A group that two devices would share becomes smaller ones."""
    tables = w.scales, w.zero_points
    of_tables = cut
    group = w.group_size
    if cut.axis == -2 and not w.group_size:
        of_tables = Cut()
    elif cut.axis == -2 and w.group_size:
        [part] = cut.parts
        group = math.gcd(w.group_size, part.width)
        finer = w.group_size // group
        groups = math.ceil(part.size / group)
        tables = jax.tree.map(lambda x: jnp.repeat(x, finer, axis=-2)[..., :groups, :], tables)
        of_tables = Cut((Part(groups, part.width // group),), -2)
    codes = w.codes
    wide = codes.astype(jnp.float32) if w.bits == "fp4" else codes
    pack = functools.partial(pk.Quantized.from_codes, bits=w.bits, group_size=group)
    return jax.vmap(pack)(
        _stacked(wide, cut, count).astype(codes.dtype),
        *jax.tree.map(lambda x: _stacked(x, of_tables, count), tables),
    )
