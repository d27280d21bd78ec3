"""What every language model offers to its callers."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from models.nn.dropout import NO_DROPOUT, Dropout
from models.nn.layers import Embedding, LayerNorm, RMSNorm
from models.text.cache import Cache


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

    def _logits(self, hidden: jax.Array) -> jax.Array:
        norm, head = self._head()
        return head.logits(hidden, norm)

    def _loss(
        self,
        tokens: jax.Array,
        labels: jax.Array,
        dropout: Dropout = NO_DROPOUT,
        remat: bool = False,
    ) -> jax.Array:
        hidden, _ = self._hidden(tokens, jnp.arange(tokens.shape[1]), None, dropout, remat)
        norm, head = self._head()
        return head.loss(norm(hidden), labels)

    def _hidden(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        cache: Cache | None = None,
        dropout: Dropout = NO_DROPOUT,
        remat: bool = False,
    ) -> tuple[jax.Array, Cache]:
        """The last layer's output and the new cache; the arguments are as in `cache.attend`.

        With `remat`, a gradient keeps only each layer's input, and makes the rest again.
        """
        x, shared = self._start(tokens, positions)
        x, new_cache = dropout.at(0)(x), []
        for i, layer in enumerate(self._layers()):
            run = functools.partial(
                layer, cache=cache[i] if cache else None, dropout=dropout.at(1 + i)
            )
            x, layer_cache = (jax.checkpoint(run) if remat else run)(x, *shared)
            new_cache.append(layer_cache)
        return x, new_cache

    def _start(self, tokens: jax.Array, positions: jax.Array) -> tuple[jax.Array, tuple[Any, ...]]:
        """The embedded tokens, and what each layer takes after its input."""
        raise NotImplementedError

    def _layers(self) -> Sequence[Any]:
        """Modules that take `(x, *shared, cache, dropout)`, and return x and their new cache."""
        raise NotImplementedError

    def _head(self) -> tuple[RMSNorm | LayerNorm, Embedding]:
        """The last norm, and the table that gives the logits."""
        raise NotImplementedError
