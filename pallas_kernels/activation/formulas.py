"""The activations and their derivatives, on float32 values in a kernel's registers."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.activation.reference import Activation

_GELU_LINEAR = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def activate(activation: Activation, x: jax.Array) -> jax.Array:
    return jnp.maximum(x, 0) if activation == "relu" else x * _GATES[activation](x)[0]


def slope(activation: Activation, x: jax.Array) -> jax.Array:
    if activation == "relu":
        return jnp.where(x > 0, 1.0, 0.0)
    gate, gate_slope = _GATES[activation](x)
    return gate + x * gate_slope


def pulled_back(
    activation: Activation, cotangent: jax.Array, gate: jax.Array, *ups: jax.Array
) -> list[jax.Array]:
    """Returns the gradients of `activate(gate) * up`, or without `up` of `activate(gate)`."""
    through = cotangent * slope(activation, gate)
    return [through * ups[0], cotangent * activate(activation, gate)] if ups else [through]


def off_zero(gate: jax.Array) -> jax.Array:
    """Moves the gate just away from zero, so that `recovered` can divide by its silu or gelu."""
    return jnp.where(jnp.abs(gate) < 2.0**-40, 2.0**-40, gate)


def recovered(activation: Activation, gate: jax.Array, result: jax.Array) -> jax.Array:
    """Returns `up`, given `activate(gate) * up`.

    It is 0 where the activation underflows, since the gradient does too.
    """
    divisor = activate(activation, gate)
    up = jnp.where(gate < 0, -result, result) * _reciprocal(jnp.abs(divisor))
    return jnp.where(jnp.abs(divisor) < 2.0**-100, 0.0, up)


def _reciprocal(x: jax.Array) -> jax.Array:
    # Squaring the hardware's reciprocal square root avoids a long division sequence.
    return jnp.square(lax.rsqrt(x))


def _sigmoid(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    gate = _reciprocal(1 + jnp.exp2(x * -math.log2(math.e)))
    return gate, gate * (1 - gate)


def _sigmoid_of_cubic(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    gate, gate_slope = _sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * (x * x)))
    return gate, gate_slope * (_GELU_LINEAR + 3 * _GELU_CUBIC * (x * x))


def _normal_cdf(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the normal distribution's CDF and density.

    The CDF is a polynomial that is within 1e-7, since JAX 0.11 cannot lower `erf` here.
    """
    t = _reciprocal(1 + 0.2316419 * jnp.abs(x))
    series = 1.330274429 * t
    for coefficient in (-1.821255978, 1.781477937, -0.356563782, 0.319381530):
        series = (series + coefficient) * t
    density = jnp.exp2(x * x * (-0.5 * math.log2(math.e))) * (2 * math.pi) ** -0.5
    tail = series * density
    return jnp.where(x < 0, tail, 1 - tail), density


# Each smooth activation is `x * gate(x)`. These return the gate and its derivative.
_GATES: dict[Activation, Callable[[jax.Array], tuple[jax.Array, jax.Array]]] = {
    "silu": _sigmoid,
    "gelu": _sigmoid_of_cubic,
    "gelu_exact": _normal_cdf,
}
