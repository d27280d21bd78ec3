"""The public matmuls: their contracts, and the problem that each makes of its operands."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.activation.reference import Activation, check_activation
from pallas_kernels.dispatch import Implementation
from pallas_kernels.matmul import arguments, fused_forward, reference
from pallas_kernels.matmul.arguments import Norm
from pallas_kernels.matmul.problem import Output, Problem
from pallas_kernels.matmul.route import normalized, solve
from pallas_kernels.matmul.splits import Splits, swapped
from pallas_kernels.matmul.tiles import FEW_ROWS
from pallas_kernels.norm.qk import rotate_qk
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.quant.quantized import Quantized
from pallas_kernels.rope import Rope, checked_rope
from pallas_kernels.shapes import check_same_float_dtype, check_shape
from pallas_kernels.target import current_target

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
    n = arguments.width("matmul", "b", b, k, transpose_b)
    shape = *a.shape[:-2], m, n
    out_dtype = jnp.dtype(out_dtype or a.dtype)
    arguments.check_epilogue("matmul", shape, out_dtype, bias, activation, residual, gate)
    if transpose_a and norm is not None:
        raise ValueError("matmul: norm needs the rows of a, so it cannot go with transpose_a")
    affine, eps = arguments.checked_norm("matmul", norm, k)

    def multiply(gate: Any, residual: Any, a: Any, b: Any, bias: Any, affine: Any) -> jax.Array:
        stack = _one_matrix if b.ndim == 2 else _stack
        output = Output(
            (_stack(b),), bias, jax.tree.map(stack, residual), activation=activation, gate=gate
        )
        problem = Problem(stack(a), (output,), out_dtype, transpose_a, transpose_b, fp8=fp8)
        [result] = solve("matmul", implementation, problem, {"a": a, "b": b}, affine, eps)
        return result.reshape(*a.shape[:-2], a.shape[-1 if transpose_a else -2], result.shape[2])

    transposed = transpose_a, transpose_b
    splits = Splits.find("matmul", a, [b], (bias, gate, affine), transposed, residual=residual)
    if splits.k:
        options: Any = {"out_dtype": out_dtype, "fp8": fp8, "implementation": implementation}
        part = functools.partial(
            matmul, transpose_a=transpose_a, transpose_b=transpose_b, **options
        )
        epilogue = Output((), bias, residual, activation=activation, gate=gate)
        a = normalized(a, affine, eps, implementation)
        return splits.summed(part, a, {"b": b}, _finished, epilogue, transposed)
    named = {"a": a, "b": b}
    return _with_epilogue(splits, multiply, named, bias, gate, residual, affine, transposed)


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
        multiply the codes: fp8 by fp8, or any mix of 4-bit and symmetric 8-bit integers. That is
        faster only if neither has groups. With groups, an `x` that was quantized from 16 bits is
        dequantized first.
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
    n = arguments.shared_width(op, "w", w, x, False)
    out_dtype = jnp.dtype(out_dtype or x.dtype)
    arguments.check_epilogue(op, (*x.shape[:-1], n), out_dtype, bias, activation, residual, gate)
    if norm is not None and isinstance(x, Quantized):
        raise TypeError(f"{op}: norm needs an x that is not quantized")
    if quantize_x:
        arguments.check_roundable(op, x, w)
    affine, eps = arguments.checked_norm(op, norm, x.shape[-1])

    def multiply(gate: Any, residual: Any, x: Any, w: Any, bias: Any, affine: Any) -> jax.Array:
        rows, residual = jax.tree.map(_one_matrix, (x, residual))
        output = Output((w,), bias, residual, activation=activation, gate=gate)
        problem = Problem(rows, (output,), out_dtype, quantizes_a=quantize_x)
        [result] = solve(op, implementation, problem, {"x": x, "w": w}, affine, eps)
        return result.reshape(*x.shape[:-1], result.shape[2])

    splits = Splits.find(op, x, [w], (bias, gate, affine), residual=residual)
    if splits.k:
        part = _product(False, False, quantize_x, implementation, out_dtype)
        epilogue = Output((), bias, residual, activation=activation, gate=gate)
        x = normalized(x, affine, eps, implementation)
        return splits.summed(part, x, {"w": w}, _finished, epilogue)
    return _with_epilogue(splits, multiply, {"x": x, "w": w}, bias, gate, residual, affine)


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
    arguments.shared_width("gated_matmul", "w_gate", w_gate, x, transpose_w)
    check_shape("gated_matmul", "w_up", w_up, w_gate.shape)
    arguments.check_alike("gated_matmul", x, [w_gate, w_up], fp8, quantize_x)
    check_activation("gated_matmul", activation)
    affine, eps = arguments.checked_norm("gated_matmul", norm, x.shape[-1])

    def multiply(x: jax.Array, w_gate: Any, w_up: Any, affine: Any) -> Any:
        output = Output((_stack(w_gate), _stack(w_up)), activation=activation)
        options = {"transpose_b": transpose_w, "fp8": fp8, "quantizes_a": quantize_x}
        problem = Problem(_one_matrix(x), (output,), x.dtype, **options)
        named = {"x": x, "w": w_gate}
        results = solve("gated_matmul", implementation, problem, named, affine, eps, keep)
        result = results[0].reshape(*x.shape[:-1], results[0].shape[2])
        return (result, results[1].reshape(x.shape)) if keep else result

    splits = Splits.find("gated_matmul", x, [w_gate], (w_up, affine), (False, transpose_w))
    weights = {"w_gate": w_gate, "w_up": w_up}
    if splits.k:
        result = dataclasses.replace(splits, ns=splits.ns * 2).summed(
            _product(transpose_w, fp8, quantize_x, implementation),
            normalized(x, affine, eps, implementation),
            weights,
            _finished,
            Output((), activation=activation),
            (False, transpose_w),
        )
        return (result, x) if keep else result
    [n_split] = splits.ns
    of_weights = splits.of_weight(w_gate, n_split, transpose_w)
    operands = {"x": (x, splits.rows), **{name: (w, of_weights) for name, w in weights.items()}}
    spec = jax.P(*splits.rows, n_split)
    results = (spec, jax.P(*splits.rows)) if keep else spec
    return splits.run(multiply, operands | {"norm": (affine, ())}, results)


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
        More may follow, such as a gate's. They have no bias, and their results follow v.
      biases: for q, k and v, each `[heads * head_dim]` or None.
      rope: from `rope_tables`, for positions `[seq]` or `[batch, seq]`. Rotates q and k.
      qk_norm: `(q_scale, k_scale, eps)`, with scales `[head_dim]`, for an RMSNorm of each head
        before `rope`. It joins the epilogue on Hopper, past 64 rows and without a gradient.
      keep: returns `x` after them, for a skip connection around a `norm`: see `rms_norm`.
    """
    op = "qkv_projection"
    if len(weights) < 3 or len(biases) != 3:
        raise ValueError(f"{op}: give three weights and three biases, for q, k and v")
    names = *_QKV, *(f"weights[{i}]" for i in range(3, len(weights)))
    biases = *biases, *[None] * (len(weights) - 3)
    named = dict(zip(names, weights, strict=True))
    check_same_float_dtype(op, x=x, **named)
    arguments.check_alike(op, x, weights, fp8, quantize_x)
    if rope is not None:
        rope = checked_rope(op, rope, x.shape[:-1], head_dim)
    for (name, w), bias in zip(named.items(), biases, strict=True):
        n = arguments.shared_width(op, name, w, x, transpose_w)
        if head_dim < 1 or n % head_dim:
            raise ValueError(f"{op}: {name}'s {n} outputs are not whole heads of {head_dim}")
        check_shape(op, f"{name}'s bias", bias, (n,))
    affine, eps = arguments.checked_norm(op, norm, x.shape[-1])

    qk_scales, qk_eps = arguments.checked_qk_norm(qk_norm, rope, head_dim)
    turns_whole_heads = (
        rope is not None and 2 * rope[0].shape[-1] == head_dim in _FUSED_ROPE_HEAD_DIMS
    )

    def project(
        fuses: bool, x: jax.Array, weights: Any, biases: Any, rope: Any, affine: Any, scales: Any
    ) -> tuple[jax.Array, ...]:
        tokens = x.shape[:-1]
        named = dict(zip(names, weights, strict=True))
        outputs = [Output((_stack(w),), bias) for w, bias in zip(weights, biases, strict=True)]
        if fuses:
            cos, sin = (_one_matrix(jnp.broadcast_to(t, (*tokens, t.shape[-1])))[0] for t in rope)
            for i, scale in enumerate(scales or (None, None)):
                turning: Any = {"rope": (cos, sin), "head_scale": scale, "head_eps": qk_eps}
                outputs[i] = dataclasses.replace(outputs[i], **turning)
        options = {"transpose_b": transpose_w, "fp8": fp8, "quantizes_a": quantize_x}
        problem = Problem(_one_matrix(x), tuple(outputs), x.dtype, **options)
        results = solve(op, implementation, problem, {"x": x, **named}, affine, eps, keep)
        products = (y.reshape(*tokens, y.shape[-1]) for y in results[: len(names)])
        qkv = as_heads(None if fuses else rope, scales, *products)
        return *qkv, *(kept.reshape(x.shape) for kept in results[len(names) :])

    def as_heads(rope: Any, scales: Any, *products: jax.Array) -> tuple[jax.Array, ...]:
        q, k, *rest = (
            y.reshape(*y.shape[:-1], y.shape[-1] // head_dim, head_dim) for y in products
        )
        if rope is not None:
            qk_norm: Any = (*scales, qk_eps) if scales else None
            q, k = rotate_qk(q, k, rope, norm=qk_norm, implementation=implementation)
        return q, k, *rest

    def after_sum(epilogue: Any, *products: jax.Array) -> tuple[jax.Array, ...]:
        biases, rope, scales = epilogue
        return as_heads(rope, scales, *map(_finished, (Output((), b) for b in biases), products))

    def choose(x: jax.Array, *others: Any) -> tuple[jax.Array, ...]:
        fused, apart = (functools.partial(project, fuses) for fuses in (True, False))
        if not (qk_scales and turns_whole_heads):
            return project(turns_whole_heads, x, *others)
        # Only the dense and the 8-bit GEMM for many rows hold a head's row in one warp.
        holds_heads = quantize_x or not isinstance(weights[0], Quantized)
        if holds_heads and math.prod(x.shape[:-1]) > FEW_ROWS and not current_target().portable:
            return fused_forward.either(fused, apart, x, *others)
        return apart(x, *others)

    others = biases, rope, affine, qk_scales
    splits = Splits.find(op, x, weights, others, (False, transpose_w), head_dim)
    if splits.k:
        part = _product(transpose_w, fp8, quantize_x, implementation)
        rows = normalized(x, affine, eps, implementation)
        epilogue = biases, rope, qk_scales
        qkv = splits.summed(part, rows, named, after_sum, epilogue, (False, transpose_w))
        return *qkv, *[x] * keep
    of_weights = [splits.of_weight(weights[0], n, transpose_w) for n in splits.ns]
    operands = {
        "x": (x, splits.rows),
        "the weights": (list(weights), of_weights),
        "the biases": (list(biases), [(n,) for n in splits.ns]),
        "rope": (rope, splits.rows[x.ndim - rope[0].ndim :] if rope else ()),
        "norm": (affine, ()),
        "qk_norm": (qk_scales, ()),
    }
    results = *(jax.P(*splits.rows, n) for n in splits.ns), *[jax.P(*splits.rows)] * keep
    return splits.run(choose, operands, results)


def _with_epilogue(
    splits: Splits,
    multiply: Callable[..., jax.Array],
    matrices: Mapping[str, Any],
    bias: jax.Array | None,
    gate: jax.Array | None,
    residual: jax.Array | None,
    affine: tuple[jax.Array, ...],
    transposed: tuple[bool, bool] = (False, False),
) -> jax.Array:
    """Calls `multiply(gate, residual, x, w, bias, affine)` on each device, with all of K."""
    (x_name, x), (w_name, w) = matrices.items()
    [n] = splits.ns
    operands = {
        x_name: (x, swapped((*splits.rows, None), transposed[0])),
        w_name: (w, splits.of_weight(w, n, transposed[1])),
        "bias": (bias, (n,)),
        "norm": (affine, ()),
        "gate": (gate, (n,)),
        "residual": (residual, (*splits.rows, n)),
    }

    def gated(x: Any, w: Any, bias: Any, affine: Any, gate: Any, residual: Any) -> jax.Array:
        return fused_forward.gated(multiply, gate, residual, x, w, bias, affine)

    return splits.run(gated, operands, jax.P(*splits.rows, n))


def _product(
    transposed: bool, fp8: bool, quantize_x: bool, implementation: Implementation, dtype: Any = None
) -> Callable[[Any, Any], jax.Array]:
    """Returns a plain matmul of `x[..., K]`, for dense weights and for quantized ones."""
    options: Any = {"out_dtype": dtype, "implementation": implementation}

    def multiply(x: Any, w: Any) -> jax.Array:
        if isinstance(w, Quantized):
            return quant_matmul(x, w, quantize_x=quantize_x, **options)
        return matmul(x[None], w, transpose_b=transposed, fp8=fp8, **options)[0]

    return multiply


@standard_promotion()
def _finished(epilogue: Output, y: jax.Array, *ups: jax.Array) -> jax.Array:
    return reference.finished(epilogue, y.dtype, y, *ups)


def _stack(x: Any) -> Any:
    return x if isinstance(x, Quantized) else x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])


def _one_matrix(x: jax.Array) -> jax.Array:
    return x.reshape(1, math.prod(x.shape[:-1]), x.shape[-1])
