"""Holds a float32 weight as its nearest bfloat16 and its 16 other bits, which loses nothing.

The model computes with the first half as it is. A cast would take a pass over the weights in every
step, and a copy of them that lives until the backward pass.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Halves(NamedTuple):
    rounded: jax.Array  # Ties go away from zero.
    low_bits: jax.Array


def split(weight: jax.Array) -> Halves:
    bits = weight.view(jnp.uint32)
    rounded = ((bits + 0x8000) >> 16).astype(jnp.uint16)
    return Halves(rounded.view(jnp.bfloat16), bits.astype(jnp.uint16))


def joined(weight: Any) -> jax.Array:
    if not isinstance(weight, Halves):
        return weight
    high, low = (half.view(jnp.uint16).astype(jnp.uint32) for half in weight)
    return ((high - (low >> 15)) << 16 | low).view(jnp.float32)
