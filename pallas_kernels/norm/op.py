"""The public norms: contracts, argument checks and dispatch."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.dispatch import Implementation, Kernel, bind, dispatch, dtype_obstacle
from pallas_kernels.norm import backward, forward, reference, rotation
from pallas_kernels.norm.reference import Options
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.rope import Rope, apply_rope, checked_rope
from pallas_kernels.shapes import check_same_float_dtype, check_shape
from pallas_kernels.sharding import over_batch


@standard_promotion()
def rms_norm(
    x: jax.Array,
    scale: jax.Array | None,
    eps: float = 1e-6,
    residual: jax.Array | None = None,
    *,
    rope: Rope | None = None,
    interleaved: bool = False,
    keep: bool = False,
    skip: jax.Array | None = None,
    implementation: Implementation = "auto",
) -> Any:
    """Returns `x / sqrt(mean(x²) + eps) * scale` over the last axis, in `x`'s dtype.

    The kernel takes bfloat16, float16 or float32 and widths up to 16,384, and computes in float32.

    Args:
      x: `[..., width]`.
      scale: `[width]`; or `[batch, 1, ..., 1, width]`, with `x`'s rank, for one to each sample.
        None is no scale.
      eps: a Python number.
      residual: like `x`. With it, `x + residual` is normalised, and the result is the pair
        `(normalised, x + residual)`.
      rope, interleaved: as in `apply_rope`, for `x[batch, seq, heads, head_dim]` and one scale.
        The result is rotated in the same pass, which makes this a whole QK-norm.
      keep: returns that pair even with no residual. Go on with its `x`, and the backward kernel
        adds the gradient of the skip connection, which otherwise takes a pass of its own.
      skip: like `x`, and added to the result, for a norm that ends a residual branch. It goes with
        none of `residual`, `rope` and `keep`.
    """
    if skip is not None:
        if residual is not None or rope is not None or keep:
            raise ValueError("rms_norm: skip goes with none of residual, rope and keep")
        options = Options(float(eps), center=False, adds_after=True)
        return _normalize("rms_norm", implementation, options, x, scale, None, skip, None)
    options = Options(
        float(eps), center=False, interleaved=interleaved, keeps=keep and residual is None
    )
    return _normalize("rms_norm", implementation, options, x, scale, None, residual, rope)


@standard_promotion()
def layer_norm(
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None = None,
    eps: float = 1e-5,
    residual: jax.Array | None = None,
    *,
    keep: bool = False,
    implementation: Implementation = "auto",
) -> Any:
    """Returns `(x - mean(x)) / sqrt(var(x) + eps) * scale + bias` over the last axis.

    `bias` has `scale`'s shape, and everything else is as in `rms_norm`. So AdaLN is
    `layer_norm(x, 1 + scale, shift)`, with both `[batch, 1, width]`.
    """
    options = Options(float(eps), center=True, keeps=keep and residual is None)
    return _normalize("layer_norm", implementation, options, x, scale, bias, residual, None)


def _normalize(
    op: str,
    implementation: Implementation,
    options: Options,
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    residual: jax.Array | None,
    rope: Rope | None,
) -> jax.Array | tuple[jax.Array, ...]:
    if x.ndim == 0:
        raise ValueError(f"{op}: x must have at least one axis")
    width = x.shape[-1]
    if scale is None:
        scale = jnp.ones(width, x.dtype) if bias is None else jnp.ones_like(bias)
    batched = x.ndim > 1
    paired = options.keeps or (residual is not None and not options.adds_after)
    check_same_float_dtype(op, x=x, **({} if residual is None else {"residual": residual}))
    per_sample = [(len(x), *[1] * (x.ndim - 2), width)] if batched and rope is None else []
    check_shape(op, "scale", scale, (width,), *per_sample)
    check_shape(op, "bias", bias, scale.shape)
    check_shape(op, "residual", residual, x.shape)
    if rope is not None:
        if x.ndim < 3:
            raise ValueError(
                f"{op}: with rope, x must be [..., seq, heads, head_dim], not {x.shape}"
            )
        rope = checked_rope(op, rope, x.shape[:-2], width)
        if 2 * rope[0].shape[-1] < width or not rotation.fuses(width, options.interleaved):
            y: Any = _normalize(op, implementation, options, x, scale, bias, residual, None)
            return (apply_rope(y[0], rope), y[1]) if paired else apply_rope(y, rope)
        options = dataclasses.replace(options, heads=x.shape[-2])

    obstacle = dtype_obstacle(x.dtype, jnp.float32)
    if width > forward.MAX_WIDTH:
        obstacle = f"the kernel takes widths up to {forward.MAX_WIDTH}, not {width}"
    passes = forward.normalize, forward.normalize_and_save, backward.gradients
    run, save, gradients, plain = bind({"options": options}, *passes, reference.normalize)
    design = "one pass with rows in registers"
    kernel = Kernel(run, design, obstacle, vjp=(save, gradients))

    def normalize(x: jax.Array, scale: jax.Array, bias: Any, residual: Any, rope: Any) -> Any:
        split = 1 if scale.ndim > 1 else 0
        shape = math.prod(x.shape[:split]), math.prod(x.shape[split:-1]), width
        rows, residual = jax.tree.map(lambda a: a.reshape(shape), (x, residual))
        scale, bias = jax.tree.map(lambda a: a.reshape(shape[0], width), (scale, bias))
        rope = jax.tree.map(lambda a: a.reshape(math.prod(a.shape[:-1]), width // 2), rope)
        operands = rows, scale, bias, residual, rope
        results: Any = dispatch(op, implementation, kernel, plain, operands, {"x": x})
        shaped = tuple(y.reshape(x.shape) for y in results)
        return shaped if paired else shaped[0]

    own_scale = scale.ndim > 1
    own_rope = rope is not None and rope[0].ndim == x.ndim - 1
    marks = batched, own_scale, own_scale, batched, own_rope
    return over_batch(op, normalize, x, scale, bias, residual, rope, batched=marks)
