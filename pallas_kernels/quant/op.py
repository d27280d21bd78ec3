"""The public quantization ops: contracts and argument checks."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.promotion import standard_promotion
from pallas_kernels.quant import calibration, reference, rounding
from pallas_kernels.quant.quantized import Bits, Quantized, checked_scheme
from pallas_kernels.shapes import check_same_float_dtype, check_shape


@standard_promotion()
def quantize(
    w: jax.Array,
    bits: Bits = 4,
    group_size: int | None = 128,
    *,
    symmetric: bool = True,
    axis: int = -2,
    dtype: DTypeLike | None = None,
    input_moments: jax.Array | None = None,
) -> Quantized:
    """Rounds weights `[K, N]`, or activations `[..., K]` with `axis=-1`, to a few bits each.

    A value that is not finite makes its group NaN.

    Args:
      bits: 4 or 8 for integers, "fp8" for float8_e4m3fn, or "fp4" for float4_e2m1fn with scales
        that are powers of two, which in groups of 32 is MXFP4.
      group_size: 32, 64 or 128 values of K share a scale, or all do with None. K need not be a
        multiple of it.
      symmetric: False gives each group of integers a zero point as well.
      dtype: of the scales, and so of the activations that it can multiply; `w`'s by default.
      input_moments: `x.T @ x`, `[K, K]`, of typical inputs `x`. With it, weights are rounded so
        that `x @ w` changes least (GPTQ), rather than each to its nearest code.
    """
    check_same_float_dtype("quantize", w=w)
    if not jnp.issubdtype(dtype := jax.dtypes.canonicalize_dtype(dtype or w.dtype), jnp.floating):
        raise TypeError(f"quantize: dtype must be floating-point, not {dtype}")
    axis = checked_scheme("quantize", bits, group_size, axis, w.ndim, symmetric)
    if input_moments is not None:
        if (w.ndim, axis) != (2, -2):
            raise ValueError(f"quantize: input_moments go with weights [K, N], not {w.shape}")
        check_shape("quantize", "input_moments", input_moments, (len(w), len(w)))
    return _quantize(w, input_moments, bits, group_size, symmetric, axis, dtype)


@standard_promotion()
def dequantize(q: Quantized) -> jax.Array:
    """Returns the array that `q` stands for, with the very values that the kernels multiply by."""
    if not isinstance(q, Quantized):
        raise TypeError(f"dequantize: q must come from quantize, but is {type(q).__name__}")
    return reference.dequantize(q)


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5, 6))
def _quantize(
    w: jax.Array,
    moments: jax.Array | None,
    bits: Bits,
    group_size: int | None,
    symmetric: bool,
    axis: int,
    dtype: jnp.dtype,
) -> Quantized:
    w, moments = jax.lax.stop_gradient((w, moments))
    k = w.shape[axis]
    groups = rounding.in_groups(jnp.moveaxis(w, axis, -1), group_size)

    def ungrouped(x: jax.Array) -> jax.Array:
        rows = x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])[..., :k]
        return jnp.moveaxis(rows, -1, axis)

    if moments is None or not w.size:
        grid = rounding.covering(groups, bits, symmetric, dtype)
        codes = ungrouped(grid.encode(groups, bits))
    else:
        moments = moments.astype(jnp.float32)
        energy = rounding.in_groups(jnp.diag(moments), group_size)
        grid = calibration.clipped_grid(groups, energy, bits, symmetric, dtype)
        whole = jax.tree.map(lambda x: ungrouped(jnp.broadcast_to(x, groups.shape)), grid)
        codes = calibration.compensated_codes(w.astype(jnp.float32), whole, moments, bits)
    finite = jnp.isfinite(groups).all(axis=-1, keepdims=True)
    scales, zero_points = (
        jnp.moveaxis(jnp.where(finite, x, jnp.nan)[..., 0], -1, axis).astype(dtype) for x in grid
    )
    return Quantized.from_codes(
        codes,
        scales,
        None if symmetric else zero_points,
        bits=bits,
        group_size=group_size,
        axis=axis,
    )
