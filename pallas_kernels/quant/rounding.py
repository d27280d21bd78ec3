"""Chooses each group's scale and zero point, and rounds to the nearest code."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.quant.quantized import MANTISSA_BITS, Bits, code_dtype
from pallas_kernels.shapes import cdiv, pad_to_multiple

RANGE = {4: (-8, 7), 8: (-128, 127), "fp8": (-448, 448), "fp4": (-6, 6)}
LEAST_SCALE = 1e-30


class Grid(NamedTuple):
    """Float32 scales and zero points that broadcast against the values."""

    scales: jax.Array
    zero_points: jax.Array

    def encode(self, values: jax.Array, bits: Bits) -> jax.Array:
        codes = values / self.scales
        if bits not in MANTISSA_BITS:
            codes = jnp.round(codes) + self.zero_points
        return jnp.clip(codes, *RANGE[bits]).astype(code_dtype(bits))

    def decode(self, codes: jax.Array) -> jax.Array:
        return (codes.astype(jnp.float32) - self.zero_points) * self.scales


def in_groups(rows: jax.Array, group_size: int | None) -> jax.Array:
    """Reshapes `[..., K]` to float32 `[..., groups, group_size]`, padded with zeros."""
    *others, k = rows.shape
    if group_size is None:
        return rows.astype(jnp.float32)[..., None, :]
    padded = pad_to_multiple(rows.astype(jnp.float32), group_size)
    return padded.reshape(*others, cdiv(k, group_size), group_size)


def covering(groups: jax.Array, bits: Bits, symmetric: bool, dtype: DTypeLike) -> Grid:
    """Returns the finest grid that reaches every value to within half a step.

    Its scales are values of `dtype`.
    """
    first, last = RANGE[bits]
    low = groups.min(axis=-1, keepdims=True, initial=0)
    high = groups.max(axis=-1, keepdims=True, initial=0)
    larger = jnp.maximum(high, -low)
    smaller = jnp.minimum(high, -low)
    if not symmetric:
        step = high / (last - first) - low / (last - first)
    elif bits == 4:
        step = jnp.maximum(larger / -first, smaller / (last + 0.5))
    elif bits == "fp4":  # The next power of two, so that MXFP4 can hold it.
        fraction, exponent = jnp.frexp(jnp.maximum(larger / last, 2.0**-99))
        step = jnp.ldexp(jnp.where(fraction > 0.5, 1.0, 0.5), exponent)
    else:
        step = larger / last
    # A group of zeros, or one whose scale underflows, must not divide by zero.
    least = max(float(jnp.finfo(dtype).smallest_subnormal), LEAST_SCALE)
    scales = _rounded_up(jnp.maximum(step, least), dtype)
    if not symmetric:
        return Grid(scales, jnp.clip(first - jnp.round(low / scales), first, last))
    if bits == 4:  # There is a -8 but no 8, so the scale's sign turns it to the larger extreme.
        scales = jnp.where(high > -low, -scales, scales)
    return Grid(scales, jnp.zeros_like(scales))


def _rounded_up(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    # The barrier keeps XLA from skipping the rounding.
    near = jax.lax.optimization_barrier(x.astype(dtype))
    above = jnp.nextafter(near, jnp.asarray(jnp.inf, dtype))
    return jnp.where(near.astype(jnp.float32) < x, above, near).astype(jnp.float32)
