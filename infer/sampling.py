"""Chooses the next token, on the device."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike


@dataclasses.dataclass(frozen=True)
class Options:
    """How to generate.

    Args:
      max_new_tokens: The most tokens to generate for each prompt.
      temperature: 0 always takes the likeliest token.
      top_k: Sample among so many of the likeliest tokens; 0 for all.
      top_p: Then among the fewest whose probabilities add up to this.
      seed: Makes sampling repeatable.
      stop: A string that ends the text, and is left out of it. There can be several.
    """

    max_new_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    stop: str | tuple[str, ...] = ()

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    def check(self) -> None:
        counts = {
            "max_new_tokens": self.max_new_tokens,
            "top_k": self.top_k,
            "seed": self.seed or 0,
        }
        for name, count in counts.items():
            if not isinstance(count, int | np.integer) or count < 0:
                raise ValueError(f"{name} must be a whole number, 0 or more, not {count!r}")
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, not {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if not all(isinstance(stop, str) and stop for stop in self.stops):
            raise ValueError(f"stop must be strings that are not empty, not {self.stop!r}")


class Sampler(NamedTuple):
    """All arrays, so that no setting needs a new compilation."""

    keys: ArrayLike  # [batch, 2]
    temperature: ArrayLike
    top_k: ArrayLike
    top_p: ArrayLike

    @classmethod
    def of(cls, options: Options, keys: np.ndarray) -> "Sampler":
        top_k = min(options.top_k or math.inf, 2**31 - 1)
        return cls(
            keys, np.float32(options.temperature), np.int32(top_k), np.float32(options.top_p)
        )

    def __call__(self, logits: jax.Array, positions: jax.Array) -> jax.Array:
        """Returns a token for each row of `logits[batch, vocabulary]`."""
        return lax.cond(
            jnp.greater(self.temperature, 1e-30),
            lambda: jax.vmap(self._draw)(logits, self.keys, positions),
            lambda: logits.argmax(axis=1),
        )

    def _draw(self, logits: jax.Array, key: ArrayLike, position: jax.Array) -> jax.Array:
        gaps = logits.max() - logits
        order = lax.bitcast_convert_type(gaps, jnp.int32) >> 1  # 30 bits that sort as gaps do.
        kept = _best(order, jnp.ones_like(gaps), self.top_k)
        weights = jnp.where(kept, jnp.exp(-gaps / self.temperature), 0)
        kept &= _best(order, weights, self.top_p * weights.sum()) | (self.top_p == 1)
        key = jax.random.fold_in(
            jax.random.wrap_key_data(jnp.asarray(key), impl="threefry2x32"), position
        )
        return jax.random.categorical(key, jnp.where(kept, -gaps / self.temperature, -jnp.inf))


def _best(order: jax.Array, weights: jax.Array, needed: ArrayLike) -> jax.Array:
    """Marks the fewest tokens, from the lowest `order` up, whose weights add up to `needed`.

    It finds the cutoff five bits at a time. A sort in this branch, even untaken, costs a GPU a
    third of its decoding speed.
    """
    cutoff = jnp.int32(0)
    for shift in range(25, -1, -5):
        candidates = cutoff + (jnp.arange(1, 32) << shift)
        below = jnp.where(order < candidates[:, None], weights, 0).sum(axis=1)
        cutoff += (below < needed).sum() << shift
    return order <= cutoff


def row_keys(seed: int | None, prompts: Sequence[Sequence[int]]) -> np.ndarray:
    """A prompt draws the same numbers in any batch; each repeat of it draws others."""
    entropy, repeats = np.random.SeedSequence(seed).entropy, collections.Counter[tuple[int, ...]]()
    keys = []
    for prompt in map(tuple, prompts):
        keys.append(np.random.SeedSequence(entropy, spawn_key=(repeats[prompt], *prompt)))
        repeats[prompt] += 1
    return np.array([key.generate_state(2) for key in keys])
