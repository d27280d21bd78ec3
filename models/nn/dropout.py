"""Dropout, with the key of one step."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dropout:
    rate: float = jax.tree.static(default=0.0)
    key: Any = None

    def at(self, place: int) -> "Dropout":
        """Returns independent dropout for one place in a model."""
        return Dropout(self.rate, jax.random.fold_in(self.key, place)) if self.rate else self

    def __call__(self, x: jax.Array) -> jax.Array:
        if not self.rate:
            return x
        return jnp.where(self.keeps(x), x.astype(jnp.float32) / (1 - self.rate), 0).astype(x.dtype)

    def keeps(self, x: jax.Array) -> jax.Array:
        return jax.random.bernoulli(self.key, 1 - self.rate, x.shape, out_sharding=_sharding(x))

    def branch(
        self, last: Callable[..., jax.Array], x: jax.Array, residual: jax.Array
    ) -> jax.Array:
        """Ends a residual branch with the layer `last`, which adds the residual if it can."""
        return residual + self(last(x)) if self.rate else last(x, residual=residual)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ProductDropout(Dropout):
    """A mask that costs one multiplication for each value, as attention's does.

    Each row and each column has a random odd word, and their wrapped product is the draw. Masks
    with the same key are independent if their columns' words are.
    """

    column_words: Any = None  # Odd uint32 values, at least as many as the width.

    def keeps(self, x: jax.Array) -> jax.Array:
        first = x[..., :1]
        rows = jax.random.bits(self.key, first.shape, jnp.uint32, out_sharding=_sharding(first))
        columns = jax.lax.expand_dims(self.column_words[: x.shape[-1]], range(x.ndim - 1))
        return (rows | 1) * columns >= jnp.uint32(self.rate * 2**32)


def _sharding(x: jax.Array) -> Any:
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


NO_DROPOUT = Dropout()
