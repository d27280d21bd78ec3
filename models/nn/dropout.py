"""Dropout, with the key of one step."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class Dropout:
    rate: float = 0.0
    key: Any = None

    def at(self, place: int) -> "Dropout":
        """Independent dropout for one place in a model."""
        return Dropout(self.rate, jax.random.fold_in(self.key, place)) if self.rate else self

    def __call__(self, x: jax.Array) -> jax.Array:
        if not self.rate:
            return x
        sharding = jax.typeof(x).sharding
        explicit = sharding if sharding.mesh.explicit_axes else None
        keeps = jax.random.bernoulli(self.key, 1 - self.rate, x.shape, out_sharding=explicit)
        return jnp.where(keeps, x.astype(jnp.float32) / (1 - self.rate), 0).astype(x.dtype)

    def branch(
        self, last: Callable[..., jax.Array], x: jax.Array, residual: jax.Array
    ) -> jax.Array:
        """Ends a residual branch with the layer `last`, which adds the residual if it can."""
        return residual + self(last(x)) if self.rate else last(x, residual=residual)


NO_DROPOUT = Dropout()
