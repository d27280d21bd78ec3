"""The public matmuls: contracts and argument checks."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.activation.reference import Activation, check_activation
from pallas_kernels.dispatch import Implementation
from pallas_kernels.matmul import fused_forward
from pallas_kernels.matmul.problem import Output, Problem
from pallas_kernels.matmul.route import solve
from pallas_kernels.matmul.tiles import FEW_ROWS
from pallas_kernels.norm.qk import rotate_qk
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.quant.quantized import Quantized
from pallas_kernels.rope import Rope, checked_rope
from pallas_kernels.shapes import check_same_float_dtype, check_shape
from pallas_kernels.sharding import over_batch
from pallas_kernels.target import current_target

type Norm = tuple[jax.Array, float] | tuple[jax.Array, jax.Array, float]

_QKV = "wq", "wk", "wv"
_FUSED_ROPE_HEAD_DIMS = (32, 64, 128)  # Tiles hold whole heads of these sizes.


@standard_promotion()
def matmul(
    a: jax.Array,
    b: jax.Array,
    bias: jax.Array | None = None,
    activation: Activation | None = None,
    residual: jax.Array | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out_dtype: DTypeLike | None = None,
    gate: jax.Array | None = None,
    norm: Norm | None = None,
    fp8: bool = False,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Returns `activation(a @ b + bias) * gate + residual`, of shape `[..., M, N]`.

    The kernel takes bfloat16 or float16, and works in float32 until the final rounding. Any
    M, N and K run, but an operand is first copied with padding if K is no multiple of 8, or
    if its last axis is M or N and no multiple of 64.

    It multiplies float32 as TF32, with 10 bits of mantissa, unless `jax.default_matmul_precision`
    asks for more: then XLA does the work. TF32 copies an operand whose last axis is not K.

    Args:
      a: `[..., M, K]`, or `[..., K, M]` with `transpose_a`.
      b: `[K, N]` or `[..., K, N]` with `a`'s leading axes; `[..., N, K]` with `transpose_b`.
      bias: `[N]`.
      activation: "relu", "silu", "gelu" (the tanh form, as `jax.nn.gelu`) or "gelu_exact".
      residual: `[..., M, N]`, in the result's dtype.
      out_dtype: `a`'s dtype by default. Ask for float32 to skip the final rounding.
      gate: `[N]`, as a diffusion transformer has at the end of each branch.
      norm: `(scale, eps)`, to multiply `rms_norm(a, scale, eps)` instead, or `(scale, bias, eps)`
        for `layer_norm`. A single row, as in decoding, is normalised by the same kernel if `b` is
        transposed.
      fp8: rounds the operands of this matmul, and of its gradient's two, to float8_e4m3fn, which
        leaves errors of about 4%. `b` must be one matrix. The kernel needs Hopper.
    """
    if isinstance(a, Quantized) or isinstance(b, Quantized):
        raise TypeError("matmul: an operand is quantized, so call quant_matmul")
    check_same_float_dtype("matmul", a=a, b=b)
    if a.ndim < 2 or b.ndim < 2 or b.shape[:-2] not in ((), a.shape[:-2]):
        raise ValueError(
            f"matmul: a and b must be matrices, and b's leading axes none or a's, "
            f"but their shapes are {a.shape} and {b.shape}"
        )
    if transpose_a and b.ndim < a.ndim:
        raise ValueError("matmul: with transpose_a, b must have the same leading axes as a")
    if fp8 and (transpose_a or b.ndim > 2):
        raise ValueError("matmul: with fp8, b must be one matrix, and a cannot be transposed")
    m, k = a.shape[:-3:-1] if transpose_a else a.shape[-2:]
    n = _width("matmul", "b", b, k, transpose_b)
    shape = *a.shape[:-2], m, n
    out_dtype = jnp.dtype(out_dtype or a.dtype)
    _check_epilogue("matmul", shape, out_dtype, bias, activation, residual, gate)
    if transpose_a and norm is not None:
        raise ValueError("matmul: norm needs the rows of a, so it cannot go with transpose_a")
    affine, eps = _checked_norm("matmul", norm, k)

    def multiply(gate: Any, residual: Any, a: Any, b: Any, bias: Any, affine: Any) -> jax.Array:
        stack = _one_matrix if b.ndim == 2 else _stack
        output = Output(
            (_stack(b),), bias, jax.tree.map(stack, residual), activation=activation, gate=gate
        )
        problem = Problem(stack(a), (output,), out_dtype, transpose_a, transpose_b, fp8=fp8)
        [result] = solve("matmul", implementation, problem, {"a": a, "b": b}, affine, eps)
        return result.reshape(*a.shape[:-2], a.shape[-1 if transpose_a else -2], n)

    batched = a.ndim > 2 or not transpose_a
    marks = False, batched, batched, b.ndim > 2, False, False
    gated = functools.partial(fused_forward.gated, multiply)
    return over_batch(gated, gate, residual, a, b, bias, affine, batched=marks)


@standard_promotion()
def quant_matmul(
    x: jax.Array | Quantized,
    w: Quantized,
    bias: jax.Array | None = None,
    activation: Activation | None = None,
    residual: jax.Array | None = None,
    *,
    out_dtype: DTypeLike | None = None,
    gate: jax.Array | None = None,
    norm: Norm | None = None,
    quantize_x: bool = False,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Returns `activation(x @ dequantize(w) + bias) * gate + residual`, of shape `[..., N]`.

    The weights stay packed until they are in registers. Dtypes, precision and the other
    arguments are as in `matmul`. Quantized operands are constants and get no gradient.

    Args:
      x: `[..., K]`, in `w.dtype`. If it is quantized too, with `axis=-1`, the tensor cores
        multiply the codes: fp8 by fp8, or any mix of 4-bit and symmetric 8-bit integers.
      w: `[K, N]`, from `quantize`.
      quantize_x: rounds a dense `x`, after any `norm`, to the codes that `w` has, which must be fp8
        or symmetric int8. Each row has its own scale. The gradient ignores that rounding.
    """
    op = "quant_matmul"
    if not isinstance(w, Quantized):
        raise TypeError(f"{op}: w must come from quantize. For dense weights, call matmul")
    if isinstance(x, Quantized):
        if x.axis != -1:
            raise ValueError(f"{op}: x must be quantized along its last axis, with axis=-1")
        if "fp4" in (x.bits, w.bits):
            raise TypeError(f"{op}: with fp4, only the weights can be quantized")
        if (x.bits == "fp8") != (w.bits == "fp8"):
            raise TypeError(f"{op}: x and w must both be fp8 or both be integers")
    check_same_float_dtype(op, x=x, w=w)
    n = _shared_width(op, "w", w, x, False)
    out_dtype = jnp.dtype(out_dtype or x.dtype)
    _check_epilogue(op, (*x.shape[:-1], n), out_dtype, bias, activation, residual, gate)
    if norm is not None and isinstance(x, Quantized):
        raise TypeError(f"{op}: norm needs an x that is not quantized")
    if quantize_x:
        _check_roundable(op, x, w)
    affine, eps = _checked_norm(op, norm, x.shape[-1])

    def multiply(gate: Any, residual: Any, x: Any, w: Any, bias: Any, affine: Any) -> jax.Array:
        rows, residual = jax.tree.map(_one_matrix, (x, residual))
        output = Output((w,), bias, residual, activation=activation, gate=gate)
        problem = Problem(rows, (output,), out_dtype, quantizes_a=quantize_x)
        [result] = solve(op, implementation, problem, {"x": x, "w": w}, affine, eps)
        return result.reshape(*x.shape[:-1], n)

    marks = False, x.ndim > 1, x.ndim > 1, False, False, False
    gated = functools.partial(fused_forward.gated, multiply)
    return over_batch(gated, gate, residual, x, w, bias, affine, batched=marks)


@standard_promotion()
def gated_matmul(
    x: jax.Array,
    w_gate: jax.Array | Quantized,
    w_up: jax.Array | Quantized,
    activation: Activation = "silu",
    *,
    transpose_w: bool = False,
    norm: Norm | None = None,
    keep: bool = False,
    fp8: bool = False,
    quantize_x: bool = False,
    implementation: Implementation = "auto",
) -> Any:
    """Returns `activation(x @ w_gate) * (x @ w_up)`: SwiGLU with "silu", GeGLU with "gelu".

    `x` is `[..., K]`, and the weights `[K, N]`, or `[N, K]` with `transpose_w`. Dtypes,
    precision, padding, `norm` and `fp8` are as in `matmul`. The weights may be quantized, both
    alike, and `quantize_x` is then as in `quant_matmul`. `keep` returns `(result, x)`, for a skip
    connection around a `norm`: see `rms_norm`.
    """
    check_same_float_dtype("gated_matmul", x=x, w_gate=w_gate, w_up=w_up)
    n = _shared_width("gated_matmul", "w_gate", w_gate, x, transpose_w)
    check_shape("gated_matmul", "w_up", w_up, w_gate.shape)
    _check_alike("gated_matmul", x, [w_gate, w_up], fp8, quantize_x)
    check_activation("gated_matmul", activation)
    affine, eps = _checked_norm("gated_matmul", norm, x.shape[-1])

    def multiply(x: jax.Array, w_gate: Any, w_up: Any, affine: Any) -> Any:
        output = Output((_stack(w_gate), _stack(w_up)), activation=activation)
        options = {"transpose_b": transpose_w, "fp8": fp8, "quantizes_a": quantize_x}
        problem = Problem(_one_matrix(x), (output,), x.dtype, **options)
        named = {"x": x, "w": w_gate}
        results = solve("gated_matmul", implementation, problem, named, affine, eps, keep)
        result = results[0].reshape(*x.shape[:-1], n)
        return (result, results[1].reshape(x.shape)) if keep else result

    return over_batch(multiply, x, w_gate, w_up, affine, batched=(x.ndim > 1, False, False, False))


@standard_promotion()
def qkv_projection(
    x: jax.Array,
    weights: Sequence[jax.Array | Quantized],
    head_dim: int,
    biases: Sequence[jax.Array | None] = (None, None, None),
    rope: Rope | None = None,
    *,
    transpose_w: bool = False,
    norm: Norm | None = None,
    qk_norm: tuple[jax.Array, jax.Array, float] | None = None,
    keep: bool = False,
    fp8: bool = False,
    quantize_x: bool = False,
    implementation: Implementation = "auto",
) -> tuple[jax.Array, ...]:
    """Returns q, k and v, each `[batch, seq, heads, head_dim]`, from one kernel.

    Whole heads of 32, 64 or 128 are rotated in the kernel's epilogue, so that RoPE costs no pass
    over memory; anything else is rotated afterwards by `rotate_qk`. Dtypes, precision,
    padding, `norm` and `fp8` are as in `matmul`. The weights may be quantized, all alike, and
    `quantize_x` is then as in `quant_matmul`. Without it, past 64 rows, their RoPE takes a pass of
    its own.

    Args:
      x: `[batch, seq, K]`.
      weights: for q, k and v, each `[K, heads * head_dim]`, or transposed with `transpose_w`.
      biases: for q, k and v, each `[heads * head_dim]` or None.
      rope: from `rope_tables`, for positions `[seq]` or `[batch, seq]`. Rotates q and k.
      qk_norm: `(q_scale, k_scale, eps)`, with scales `[head_dim]`, for an RMSNorm of each head
        before `rope`. It joins the epilogue on Hopper, past 64 rows and without a gradient.
      keep: returns `x` after them, for a skip connection around a `norm`: see `rms_norm`.
    """
    op = "qkv_projection"
    if len(weights) != 3 or len(biases) != 3:
        raise ValueError(f"{op}: give three weights and three biases, for q, k and v")
    named = dict(zip(_QKV, weights, strict=True))
    check_same_float_dtype(op, x=x, **named)
    _check_alike(op, x, weights, fp8, quantize_x)
    if rope is not None:
        rope = checked_rope(op, rope, x.shape[:-1], head_dim)
    for (name, w), bias in zip(named.items(), biases, strict=True):
        n = _shared_width(op, name, w, x, transpose_w)
        if head_dim < 1 or n % head_dim:
            raise ValueError(f"{op}: {name}'s {n} outputs are not whole heads of {head_dim}")
        check_shape(op, f"{name}'s bias", bias, (n,))
    affine, eps = _checked_norm(op, norm, x.shape[-1])

    qk_scales, qk_eps = _checked_qk_norm(qk_norm, rope, head_dim)
    turns_whole_heads = (
        rope is not None and 2 * rope[0].shape[-1] == head_dim in _FUSED_ROPE_HEAD_DIMS
    )

    def project(
        fuses: bool, x: jax.Array, weights: Any, biases: Any, rope: Any, affine: Any, scales: Any
    ) -> tuple[jax.Array, ...]:
        tokens = x.shape[:-1]
        named = dict(zip(_QKV, weights, strict=True))
        outputs = [Output((_stack(w),), bias) for w, bias in zip(weights, biases, strict=True)]
        if fuses:
            cos, sin = (_one_matrix(jnp.broadcast_to(t, (*tokens, t.shape[-1])))[0] for t in rope)
            for i, scale in enumerate(scales or (None, None)):
                turning: Any = {"rope": (cos, sin), "head_scale": scale, "head_eps": qk_eps}
                outputs[i] = dataclasses.replace(outputs[i], **turning)
        options = {"transpose_b": transpose_w, "fp8": fp8, "quantizes_a": quantize_x}
        problem = Problem(_one_matrix(x), tuple(outputs), x.dtype, **options)
        results = solve(op, implementation, problem, {"x": x, **named}, affine, eps, keep)
        q, k, v = (y.reshape(*tokens, y.shape[-1] // head_dim, head_dim) for y in results[:3])
        if rope is not None and not fuses:
            qk_norm: Any = (*scales, qk_eps) if scales else None
            q, k = rotate_qk(q, k, rope, norm=qk_norm, implementation=implementation)
        return q, k, v, *(kept.reshape(x.shape) for kept in results[3:])

    def choose(x: jax.Array, *others: Any) -> tuple[jax.Array, ...]:
        fused, apart = (functools.partial(project, fuses) for fuses in (True, False))
        if not (qk_scales and turns_whole_heads):
            return project(turns_whole_heads, x, *others)
        # Only the dense and the 8-bit GEMM for many rows hold a head's row in one warp.
        holds_heads = quantize_x or not isinstance(weights[0], Quantized)
        if holds_heads and math.prod(x.shape[:-1]) > FEW_ROWS and not current_target().portable:
            return fused_forward.either(fused, apart, x, *others)
        return apart(x, *others)

    batched = x.ndim > 1, False, False, rope is not None and rope[0].ndim == x.ndim, False, False
    return over_batch(choose, x, list(weights), biases, rope, affine, qk_scales, batched=batched)


def _checked_qk_norm(qk_norm: Any, rope: Any, head_dim: int) -> tuple[tuple[Any, ...], float]:
    if qk_norm is None:
        return (), 0.0
    if not isinstance(qk_norm, tuple | list) or len(qk_norm) != 3 or rope is None:
        raise TypeError("qkv_projection: qk_norm must be (q_scale, k_scale, eps), and needs rope")
    for scale in qk_norm[:2]:
        check_shape("qkv_projection", "each scale of qk_norm", scale, (head_dim,))
    return tuple(qk_norm[:2]), float(qk_norm[2])


def _checked_norm(op: str, norm: Norm | None, k: int) -> tuple[tuple[Any, ...], float]:
    """Returns the norm's arrays, of which there may be none, and its eps."""
    if norm is None:
        return (), 0.0
    if not isinstance(norm, tuple | list) or len(norm) not in (2, 3):
        raise TypeError(f"{op}: norm must be a pair (scale, eps), or (scale, bias, eps)")
    for name, vector in zip(("scale", "bias"), norm[:-1], strict=False):
        check_shape(op, f"norm's {name}", vector, (k,))
    return tuple(norm[:-1]), float(norm[-1])


def _stack(x: Any) -> Any:
    return x if isinstance(x, Quantized) else x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])


def _one_matrix(x: jax.Array) -> jax.Array:
    return x.reshape(1, math.prod(x.shape[:-1]), x.shape[-1])


def _width(op: str, name: str, w: Any, k: int, transposed: bool) -> int:
    w_k, n = w.shape[:-3:-1] if transposed else w.shape[-2:]
    if w_k != k:
        form = "[N, K]" if transposed else "[K, N]"
        raise ValueError(f"{op}: {name} must be {form} with K = {k}, not {w.shape}")
    return n


def _shared_width(op: str, name: str, w: Any, x: Any, transposed: bool) -> int:
    if isinstance(w, Quantized) and (transposed or w.axis != -2):
        raise ValueError(f"{op}: quantize {name} as [K, N] along K, and do not transpose it")
    if w.ndim != 2 or x.ndim == 0:
        raise ValueError(
            f"{op}: x must be [..., K] and {name} a matrix, not {x.shape} and {w.shape}"
        )
    return _width(op, name, w, x.shape[-1], transposed)


def _check_alike(op: str, x: Any, weights: Sequence[Any], fp8: bool, quantize_x: bool) -> None:
    def scheme(w: Any) -> Any:
        return isinstance(w, Quantized) and (w.bits, w.group_size, w.zero_points is None)

    if isinstance(x, Quantized):
        raise TypeError(f"{op}: only quant_matmul takes a quantized x")
    if len(set(map(scheme, weights))) > 1:
        raise TypeError(f"{op}: the weights must all be dense, or all be quantized alike")
    if fp8 and isinstance(weights[0], Quantized):
        raise TypeError(f"{op}: fp8 needs weights that are not quantized")
    if quantize_x:
        _check_roundable(op, x, weights[0])


def _check_roundable(op: str, x: Any, w: Any) -> None:
    if isinstance(x, Quantized):
        raise TypeError(f"{op}: x is quantized already, so leave out quantize_x")
    if not (isinstance(w, Quantized) and w.bits in (8, "fp8") and w.zero_points is None):
        raise TypeError(f"{op}: quantize_x needs weights in fp8, or in int8 with no zero points")


def _check_epilogue(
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
