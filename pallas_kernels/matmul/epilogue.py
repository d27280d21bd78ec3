"""What both GEMM kernels do with finished products while these are still in registers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.matmul.problem import Activation, Output
from pallas_kernels.mosaic import Index, load_global, spread
from pallas_kernels.rope import rotate


def _reciprocal(x: jax.Array) -> jax.Array:
    # Squaring the hardware's reciprocal square root avoids a long division sequence.
    return jnp.square(lax.rsqrt(x))


def _sigmoid(x: jax.Array) -> jax.Array:
    return _reciprocal(1 + jnp.exp2(x * -math.log2(math.e)))


def _normal_cdf(x: jax.Array) -> jax.Array:
    """A polynomial that is within 1e-7, since JAX 0.11 cannot lower `erf` here."""
    t = _reciprocal(1 + 0.2316419 * jnp.abs(x))
    series = 1.330274429 * t
    for coefficient in (-1.821255978, 1.781477937, -0.356563782, 0.319381530):
        series = (series + coefficient) * t
    tail = series * jnp.exp2(x * x * (-0.5 * math.log2(math.e))) * (2 * math.pi) ** -0.5
    return jnp.where(x < 0, tail, 1 - tail)


_ACTIVATIONS: dict[Activation, Callable[[jax.Array], jax.Array]] = {
    "relu": lambda x: jnp.maximum(x, 0),
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)),
    "gelu_exact": lambda x: x * _normal_cdf(x),
}


def finish(
    products: Sequence[jax.Array], output: Output, row: Index, column: Index, layout: Any
) -> jax.Array:
    """Applies bias, activation, gate and RoPE to float32 tiles that start at (row, column).

    With RoPE a tile is whole heads. Bias and tables are padded to whole tiles' parts, and a
    part wholly outside the result reads the last one inside instead: it is never stored.
    """
    y, *ups = products
    rows, columns = y.shape
    if output.bias is not None:
        bias = output.bias.at[_inside(column, columns, output.bias.shape[0])]
        y += spread(load_global(bias, layout.reduce(0)).astype(jnp.float32), y.shape, 1, layout)
    if output.activation:
        y = _ACTIVATIONS[output.activation](y)
    for up in ups:
        y *= up
    if output.rope:
        cos, sin = (load_global(t.at[_inside(row, rows, t.shape[0])], layout) for t in output.rope)
        head_dim = 2 * cos.shape[1]
        heads = [rotate(y[:, i : i + head_dim], cos, sin) for i in range(0, columns, head_dim)]
        y = jnp.concatenate(heads, axis=1)
    return y


def _inside(start: Index, size: int, limit: int) -> Any:
    return pl.ds(jnp.minimum(start, limit - size), size)
