"""Epilogues that only the forward pass fuses. Under differentiation they are ops of their own."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def either[T](fused: Callable[..., T], apart: Callable[..., T], *operands: Any) -> T:
    """Returns `fused(*operands)`, or where there is a gradient the equal `apart(*operands)`."""
    function = jax.custom_vjp(fused)
    function.defvjp(lambda *given: jax.vjp(apart, *given), lambda pull_back, d: pull_back(d))
    return function(*operands)


def gated(multiply: Callable[..., jax.Array], gate: Any, residual: Any, *others: Any) -> jax.Array:
    """Calls `multiply(gate, residual, *others)`, a matmul of which both may be None."""

    def apart(gate: jax.Array, residual: Any, *others: Any) -> jax.Array:
        y = multiply(None, None, *others)
        wide = y.astype(jnp.float32) * jnp.broadcast_to(gate, y.shape).astype(jnp.float32)
        return (wide if residual is None else wide + residual.astype(wide.dtype)).astype(y.dtype)

    if gate is None:
        return multiply(None, residual, *others)
    return either(multiply, apart, gate, residual, *others)
