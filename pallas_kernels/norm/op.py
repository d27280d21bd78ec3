"""The public norms: contracts, argument checks and dispatch."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.dispatch import Implementation, Kernel, dispatch, dtype_obstacle
from pallas_kernels.norm import backward, forward, reference
from pallas_kernels.norm.tiles import MAX_WIDTH
from pallas_kernels.shapes import check_same_float_dtype, check_shape
from pallas_kernels.sharding import over_batch


def rms_norm(
    x: jax.Array,
    scale: jax.Array,
    eps: float = 1e-6,
    residual: jax.Array | None = None,
    *,
    implementation: Implementation = "auto",
) -> Any:
    """Returns `x / sqrt(mean(x²) + eps) * scale` over the last axis, in `x`'s dtype.

    With a `residual`, it normalises `x + residual` and returns the pair
    `(normalised, x + residual)`. `x` is `[..., width]`, `scale` is `[width]`, and `eps` a
    Python number. The kernel takes bfloat16, float16 or float32 and widths up to 16,384, and
    computes in float32.
    """
    return _normalize("rms_norm", implementation, x, scale, None, residual, eps, center=False)


def layer_norm(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array | None = None,
    eps: float = 1e-5,
    residual: jax.Array | None = None,
    *,
    implementation: Implementation = "auto",
) -> Any:
    """Returns `(x - mean(x)) / sqrt(var(x) + eps) * scale + bias` over the last axis.

    `bias` is `[width]`. Everything else, the residual included, is as in `rms_norm`.
    """
    return _normalize("layer_norm", implementation, x, scale, bias, residual, eps, center=True)


def _normalize(
    op: str,
    implementation: Implementation,
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    eps: float,
    center: bool,
) -> jax.Array | tuple[jax.Array, ...]:
    if x.ndim == 0:
        raise ValueError(f"{op}: x must have at least one axis")
    width = x.shape[-1]
    check_same_float_dtype(op, x=x, **({} if residual is None else {"residual": residual}))
    check_shape(op, "scale", scale, (width,))
    check_shape(op, "bias", bias, (width,))
    check_shape(op, "residual", residual, x.shape)

    obstacle = dtype_obstacle(x.dtype, jnp.float32)
    if width > MAX_WIDTH:
        obstacle = f"the kernel takes widths up to {MAX_WIDTH}, not {width}"
    run, save, gradients, plain = (
        functools.partial(function, eps=float(eps), center=center)
        for function in (
            forward.normalize,
            forward.normalize_and_save,
            backward.gradients,
            reference.normalize,
        )
    )
    design = "one pass with rows in registers"
    kernel = Kernel(run, design, obstacle, hopper_only=False, vjp=(save, gradients))

    def normalize(x: jax.Array, scale: jax.Array, bias: Any, residual: Any) -> Any:
        rows = math.prod(x.shape[:-1])
        flat_x, flat_residual = jax.tree.map(lambda a: a.reshape(rows, width), (x, residual))
        operands = flat_x, scale, bias, flat_residual
        results: Any = dispatch(op, implementation, kernel, plain, operands, {"x": x})
        shaped = tuple(y.reshape(x.shape) for y in results)
        return shaped[0] if residual is None else shaped

    batched = x.ndim > 1
    return over_batch(normalize, x, scale, bias, residual, batched=(batched, False, False, batched))
