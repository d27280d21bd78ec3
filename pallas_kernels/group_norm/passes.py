"""GroupNorm and its custom VJP. Between their kernels, XLA works on one value for each channel."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.activation.formulas import activate, slope
from pallas_kernels.group_norm import kernel
from pallas_kernels.group_norm.reference import Options
from pallas_kernels.target import Target

_jit = functools.partial(jax.jit, static_argnames=("options", "target"))


def normalize(*operands: jax.Array, **options: Any) -> jax.Array:
    return normalize_and_save(*operands, **options)[0]


@_jit
def normalize_and_save(
    x: jax.Array, scale: jax.Array, bias: jax.Array, *, options: Options, target: Target
) -> tuple[jax.Array, Any]:
    def moments(x: jax.Array, origin: jax.Array) -> list[jax.Array]:
        return [x - origin, (x - origin) * (x - origin)]

    def finish(x: jax.Array, mean: jax.Array, gain: jax.Array, bias: jax.Array) -> jax.Array:
        y = (x - mean) * gain + bias
        return activate(options.activation, y) if options.activation else y

    # Sums about one of the channel's own values do not cancel, however large its mean is.
    origin = x[:, x.shape[1] // 2].astype(jnp.float32)
    sums = kernel.sums("group_norm_sums", moments, [x], [origin], target)
    shift, square = (each / x.shape[1] for each in sums)
    mean = _over_groups(origin + shift, options)
    variance = jnp.maximum(square - shift**2, 0) + (origin + shift - mean) ** 2
    inverse = jax.lax.rsqrt(_over_groups(variance, options) + options.eps)
    vectors = mean, inverse * scale, jnp.broadcast_to(bias, mean.shape).astype(jnp.float32)
    y = kernel.written("group_norm", finish, [x], vectors, target)
    return y, (x, scale, bias, inverse, vectors)


@_jit
def gradients(saved: Any, d_y: jax.Array, *, options: Options, target: Target) -> Any:
    x, scale, bias, inverse, vectors = saved

    def before_activation(x: Any, d_y: Any, mean: Any, gain: Any, bias: Any) -> list[jax.Array]:
        if options.activation:
            d_y *= slope(options.activation, (x - mean) * gain + bias)
        return [d_y, d_y * (x - mean)]

    def of_x(x: Any, d_y: Any, mean: Any, gain: Any, bias: Any, level: Any, tilt: Any) -> jax.Array:
        return before_activation(x, d_y, mean, gain, bias)[0] * gain - level - (x - mean) * tilt

    sums = kernel.sums("group_norm_backward_sums", before_activation, [x, d_y], vectors, target)
    d_bias = sums[0]
    d_scale = sums[1] * inverse
    level, along = (_over_groups(d * scale, options) / x.shape[1] for d in (d_bias, d_scale))
    terms = level * inverse, along * inverse**2
    d_x = kernel.written("group_norm_backward", of_x, [x, d_y], [*vectors, *terms], target)
    return d_x, d_scale.sum(axis=0).astype(scale.dtype), d_bias.sum(axis=0).astype(bias.dtype)


def _over_groups(values: jax.Array, options: Options) -> jax.Array:
    """Gives each channel of `[samples, channels]` the mean of its group."""
    groups = values.reshape(len(values), options.groups, -1)
    return jnp.broadcast_to(groups.mean(axis=2, keepdims=True), groups.shape).reshape(values.shape)
