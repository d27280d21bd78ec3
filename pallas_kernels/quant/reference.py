"""Dequantizing, in plain XLA."""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.quant.quantized import Quantized


def spread_groups(values: jax.Array, group_size: int | None, k: int, axis: int) -> jax.Array:
    """Repeats each group's value along `axis`, for all `k` of its members."""
    repeated = jnp.repeat(values, group_size or k, axis)
    return jax.lax.slice_in_dim(repeated, 0, k, axis=axis)


def steps(q: Quantized, dtype: Any) -> jax.Array:
    """Returns `codes - zero_points`, which every 16-bit float holds exactly."""
    if q.zero_points is None:
        return q._unpacked().astype(dtype)
    zero_points = spread_groups(q.zero_points.astype(dtype), q.group_size, q._k, q.axis)
    return q._unpacked().astype(dtype) - zero_points


@jax.jit
def dequantize(q: Quantized) -> jax.Array:
    return steps(q, q.dtype) * spread_groups(q.scales, q.group_size, q._k, q.axis)
