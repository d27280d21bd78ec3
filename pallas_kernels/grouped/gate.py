"""The gate of an expert's MLP, for a kernel's registers and for XLA."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from pallas_kernels.activation import formulas
from pallas_kernels.activation.reference import ACTIVATIONS, Activation

_SHARPNESS = 1.702  # Of gpt-oss's sigmoid.


@dataclasses.dataclass(frozen=True)
class Gate:
    activation: Activation = "silu"
    limit: float | None = None  # With it, the gate is gpt-oss's.

    def __call__(self, gate: jax.Array, up: jax.Array, *, in_kernel: bool = True) -> jax.Array:
        formula = functools.partial(formulas.activate, self.activation)
        activate = formula if in_kernel else ACTIVATIONS[self.activation]
        if self.limit is None:
            return activate(gate) * up
        gate, up = jnp.minimum(gate, self.limit), jnp.minimum(up, self.limit)
        gate = activate(gate * _SHARPNESS) * (1 / _SHARPNESS)
        return gate * (jnp.maximum(up, -self.limit) + 1)
