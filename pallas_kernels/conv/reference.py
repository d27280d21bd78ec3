"""Convolution in plain XLA, which on a GPU is cuDNN."""

import functools

import jax
from jax import lax

from pallas_kernels.activation.reference import ACTIVATIONS, Activation
from pallas_kernels.conv.window import Window


@functools.partial(jax.jit, static_argnames=("window", "activation"))
def convolve(
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    *,
    window: Window,
    activation: Activation | None,
) -> jax.Array:
    """Convolves in `x`'s dtype throughout, so that XLA can hand the epilogue to cuDNN too."""
    y = lax.conv_general_dilated(
        x,
        w,
        window_strides=[slide.stride for slide in window],
        padding=[slide.padding for slide in window],
        rhs_dilation=[slide.dilation for slide in window],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    if bias is not None:
        y += bias.astype(y.dtype)
    if residual is not None:
        y += residual
    return ACTIVATIONS[activation](y) if activation else y
