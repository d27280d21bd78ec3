"""The gate of an expert's MLP, for a kernel's registers and for XLA."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from pallas_kernels.activation import formulas
from pallas_kernels.activation.reference import ACTIVATIONS, Activation

_SHARPNESS = 1.702  # The factor inside gpt-oss's sigmoid.


@dataclasses.dataclass(frozen=True)
class Gate:
    activation: Activation = "silu"
    limit: float | None = None  # With it, the gate is gpt-oss's.

    def __call__(self, gate: jax.Array, up: jax.Array, *, in_kernel: bool = True) -> jax.Array:
        formula = functools.partial(formulas.activate, self.activation)
        activate = formula if in_kernel else ACTIVATIONS[self.activation]
        if self.limit is None:
            return activate(gate) * up
        gate = activate(jnp.minimum(gate, self.limit) * _SHARPNESS) * (1 / _SHARPNESS)
        return gate * (jnp.clip(up, -self.limit, self.limit) + 1)

    def divides(self, dtype: jnp.dtype) -> bool:
        """Says whether the result divided by the activation is `up`, so that it is not kept."""
        return self.limit is None and self.activation in ("silu", "gelu") and dtype == jnp.bfloat16

    def pulled_back(self, cotangent: jax.Array, gate: jax.Array, up: jax.Array) -> list[jax.Array]:
        """Returns the gradients of `gate` and `up`, inside a kernel."""
        if (limit := self.limit) is None:
            return formulas.pulled_back(self.activation, cotangent, gate, up)
        clamped = jnp.minimum(gate, limit) * _SHARPNESS, jnp.clip(up, -limit, limit) + 1
        d_gate, d_up = formulas.pulled_back(self.activation, cotangent, *clamped)
        d_up = jnp.where(jnp.abs(up) < limit, d_up * (1 / _SHARPNESS), 0)
        return [jnp.where(gate < limit, d_gate, 0), d_up]
