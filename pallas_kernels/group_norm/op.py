"""The public GroupNorm: its contract, argument checks and dispatch."""

import math
import numbers

import jax
import jax.numpy as jnp

from pallas_kernels.activation.reference import Activation, check_activation
from pallas_kernels.dispatch import Implementation, Kernel, bind, dispatch, dtype_obstacle
from pallas_kernels.group_norm import passes, reference
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.shapes import check_same_float_dtype, check_shape
from pallas_kernels.sharding import over_batch


@standard_promotion()
def group_norm(
    x: jax.Array,
    groups: int,
    scale: jax.Array,
    bias: jax.Array | None = None,
    eps: float = 1e-5,
    activation: Activation | None = None,
    *,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Returns `activation((x - mean) / sqrt(var + eps) * scale + bias)`, in `x`'s dtype.

    The statistics are those of one sample's group of neighbouring channels, over all its pixels.
    The kernel takes bfloat16, float16 or float32 and any sizes, and computes in float32.

    Args:
      x: `[batch, ..., channels]`.
      groups: a Python integer that divides the channels.
      scale, bias: `[channels]`.
      eps: a Python number.
      activation: as in `matmul`.
    """
    op = "group_norm"
    check_same_float_dtype(op, x=x)
    if x.ndim < 2:
        raise ValueError(f"{op}: x must be [batch, ..., channels], not {x.shape}")
    channels = x.shape[-1]
    if not isinstance(groups, numbers.Integral) or groups < 1 or channels % groups:
        raise ValueError(f"{op}: groups must divide the {channels} channels, but is {groups!r}")
    check_shape(op, "scale", scale, (channels,))
    check_shape(op, "bias", bias, (channels,))
    check_activation(op, activation, None)

    functions = passes.normalize, passes.normalize_and_save, passes.gradients, reference.normalize
    options = reference.Options(int(groups), float(eps), activation)
    run, save, gradients, plain = bind({"options": options}, *functions)
    obstacle = dtype_obstacle(x.dtype, jnp.float32)
    kernel = Kernel(run, "one pass to sum, and one to scale", obstacle, vjp=(save, gradients))

    def normalize(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
        pixels = x.reshape(len(x), math.prod(x.shape[1:-1]), channels)
        y = dispatch(op, implementation, kernel, plain, (pixels, scale, bias), {"x": x})
        return y.reshape(x.shape)

    bias = jnp.zeros_like(scale) if bias is None else bias
    return over_batch(op, normalize, x, scale, bias, batched=(True, False, False))
