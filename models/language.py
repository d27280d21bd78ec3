"""What every language model offers to its callers."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from models.cache import Cache


class LanguageModel(nnx.Module):
    context: int  # The longest sequence.
    vocabulary: int

    def __call__(self, tokens: ArrayLike) -> jax.Array:
        """Returns float32 logits `[batch, seq, vocabulary]` for integer `tokens[batch, seq]`."""
        tokens = jnp.asarray(tokens)
        if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise ValueError(f"tokens must be integers [batch, seq], not {jax.typeof(tokens)}")
        if tokens.shape[1] > self.context:
            raise ValueError(f"{tokens.shape[1]} tokens exceed the context of {self.context}")
        return self._logits(self._hidden(tokens, jnp.arange(tokens.shape[1]))[0])

    def _hidden(
        self, tokens: jax.Array, positions: jax.Array, cache: Cache | None = None
    ) -> tuple[jax.Array, Cache]:
        """The last layer's output and the new cache; the arguments are as in `cache.attend`."""
        raise NotImplementedError

    def _logits(self, hidden: jax.Array) -> jax.Array:
        raise NotImplementedError
