"""Dropout of attention's weights, with a mask that any kernel can recompute in any order.

Each query of each head, and each key, draws a random odd 32-bit word. A weight is kept or
dropped by the top bits of the wrapped product of its two words. Multiplying by an odd word is
a bijection, so the draws along any one row or column are independent and uniform.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dropout:
    """The random words that decide which weights are dropped. In a kernel they are refs."""

    query_words: Any  # [batch, heads, q_len]
    key_words: Any  # [batch, kv_len]
    rate: float = jax.tree.static()

    @classmethod
    def draw(
        cls, key: jax.Array, rate: float, q: jax.Array, kv_len: int, shared: bool
    ) -> "Dropout":
        """Draws the words. If `shared`, every head of every sequence has the same mask."""
        batch, q_len, heads, _ = q.shape
        shapes = (batch, heads, q_len), (batch, kv_len)
        query_words, key_words = (
            jnp.broadcast_to(
                jax.random.bits(each, shape[-1:] if shared else shape, jnp.uint32) | 1, shape
            ).view(jnp.int32)
            for each, shape in zip(jax.random.split(key), shapes, strict=True)
        )
        return cls(query_words, key_words, rate)

    @property
    def gain(self) -> float:
        """The factor on the kept weights that keeps their mean unchanged."""
        return 1 / (1 - self.rate)

    def keeps(self, query_words: jax.Array, key_words: jax.Array) -> jax.Array:
        return query_words * key_words >= jnp.int32(int(self.rate * 2**32) - 2**31)
