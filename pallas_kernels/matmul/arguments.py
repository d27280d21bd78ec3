"""Checks the matmuls' arguments."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.activation.reference import Activation, check_activation
from pallas_kernels.quant.quantized import Quantized
from pallas_kernels.shapes import check_shape

type Norm = tuple[jax.Array, float] | tuple[jax.Array, jax.Array, float]


def checked_qk_norm(qk_norm: Any, rope: Any, head_dim: int) -> tuple[tuple[Any, ...], float]:
    if qk_norm is None:
        return (), 0.0
    if not isinstance(qk_norm, tuple | list) or len(qk_norm) != 3 or rope is None:
        raise TypeError("qkv_projection: qk_norm must be (q_scale, k_scale, eps), and needs rope")
    for scale in qk_norm[:2]:
        check_shape("qkv_projection", "each scale of qk_norm", scale, (head_dim,))
    return tuple(qk_norm[:2]), float(qk_norm[2])


def checked_norm(op: str, norm: Norm | None, k: int) -> tuple[tuple[Any, ...], float]:
    """Returns the norm's arrays, of which there may be none, and its eps."""
    if norm is None:
        return (), 0.0
    if not isinstance(norm, tuple | list) or len(norm) not in (2, 3):
        raise TypeError(f"{op}: norm must be a pair (scale, eps), or (scale, bias, eps)")
    for name, vector in zip(("scale", "bias"), norm[:-1], strict=False):
        check_shape(op, f"norm's {name}", vector, (k,))
    return tuple(norm[:-1]), float(norm[-1])


def width(op: str, name: str, w: Any, k: int, transposed: bool) -> int:
    w_k, n = w.shape[:-3:-1] if transposed else w.shape[-2:]
    if w_k != k:
        form = "[N, K]" if transposed else "[K, N]"
        raise ValueError(f"{op}: {name} must be {form} with K = {k}, not {w.shape}")
    return n


def shared_width(op: str, name: str, w: Any, x: Any, transposed: bool) -> int:
    if isinstance(w, Quantized) and (transposed or w.axis != -2):
        raise ValueError(f"{op}: quantize {name} as [K, N] along K, and do not transpose it")
    if w.ndim != 2 or x.ndim == 0:
        raise ValueError(
            f"{op}: x must be [..., K] and {name} a matrix, not {x.shape} and {w.shape}"
        )
    return width(op, name, w, x.shape[-1], transposed)


def check_alike(op: str, x: Any, weights: Sequence[Any], fp8: bool, quantize_x: bool) -> None:
    def scheme(w: Any) -> Any:
        return isinstance(w, Quantized) and (w.bits, w.group_size, w.zero_points is None)

    if isinstance(x, Quantized):
        raise TypeError(f"{op}: only quant_matmul takes a quantized x")
    if len(set(map(scheme, weights))) > 1:
        raise TypeError(f"{op}: the weights must all be dense, or all be quantized alike")
    if fp8 and isinstance(weights[0], Quantized):
        raise TypeError(f"{op}: fp8 needs weights that are not quantized")
    if quantize_x:
        check_roundable(op, x, weights[0])


def check_roundable(op: str, x: Any, w: Any) -> None:
    if isinstance(x, Quantized):
        raise TypeError(f"{op}: x is quantized already, so leave out quantize_x")
    if not (isinstance(w, Quantized) and w.bits in (8, "fp8") and w.zero_points is None):
        raise TypeError(f"{op}: quantize_x needs weights in fp8, or in int8 with no zero points")


def check_epilogue(
    op: str,
    shape: tuple[int, ...],
    out_dtype: jnp.dtype,
    bias: jax.Array | None,
    activation: Activation | None,
    residual: jax.Array | None,
    gate: jax.Array | None,
) -> None:
    check_shape(op, "gate", gate, shape[-1:])
    check_shape(op, "bias", bias, shape[-1:])
    check_shape(op, "residual", residual, shape)
    if residual is not None and residual.dtype != out_dtype:
        raise TypeError(f"{op}: residual must be {out_dtype} like the result, not {residual.dtype}")
    check_activation(op, activation, None)
