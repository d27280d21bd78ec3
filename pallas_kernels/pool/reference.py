"""Pooling in plain XLA."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.conv.window import Slide, Window


@functools.partial(jax.jit, static_argnames="window")
def maximum(x: jax.Array, *, window: Window) -> jax.Array:
    return _reduce(x, -np.inf, lax.max, window)


@functools.partial(jax.jit, static_argnames=("window", "count_padding"))
def average(x: jax.Array, *, window: Window, count_padding: bool) -> jax.Array:
    total = _reduce(x.astype(jnp.promote_types(x.dtype, jnp.float32)), 0.0, lax.add, window)
    down, across = (counted(s, jnp.arange(s.outputs), count_padding) for s in window)
    return (total / jnp.outer(down, across)[..., None]).astype(x.dtype)


def counted(slide: Slide, output: Any, count_padding: bool) -> Any:
    """Returns how many taps of these outputs count towards their averages."""
    if count_padding:
        return slide.taps
    start = output * slide.stride - slide.before
    return jnp.maximum(jnp.minimum(start + slide.taps, slide.size) - jnp.maximum(start, 0), 1)


def _reduce(x: jax.Array, start: float, combine: Callable[..., Any], window: Window) -> jax.Array:
    taps = 1, *(s.taps for s in window), 1
    strides = 1, *(s.stride for s in window), 1
    padding = (0, 0), *(slide.padding for slide in window), (0, 0)
    return lax.reduce_window(x, start, combine, taps, strides, padding)
