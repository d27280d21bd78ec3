"""Chooses the next token, on the device."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import pallas_kernels as pk

COLDEST = 1e-30  # Up to this temperature, decoding is greedy.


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
    """Arrays, so that no value needs a new compilation; or None for what is not used.

    To choose on the device instead, XLA would wait for the host at every token.
    """

    keys: ArrayLike  # [batch, 2]
    temperature: ArrayLike | None
    top_k: ArrayLike | None
    top_p: ArrayLike | None

    @classmethod
    def of(cls, options: Options, keys: np.ndarray) -> "Sampler":
        if options.temperature <= COLDEST:
            return cls(keys, None, None, None)
        top_k = np.int32(min(options.top_k, 2**31 - 1)) if options.top_k else None
        top_p = np.float32(options.top_p) if options.top_p < 1 else None
        return cls(keys, np.float32(options.temperature), top_k, top_p)

    @property
    def kind(self) -> str:
        """Each kind has programs of its own."""
        if self.temperature is None:
            return "greedy"
        return (
            " and ".join(n for n in ("top_k", "top_p") if getattr(self, n) is not None) or "sampled"
        )

    def __call__(self, logits: jax.Array, positions: jax.Array) -> jax.Array:
        """Returns a token for each row of `logits[batch, vocabulary]`."""
        if self.temperature is None:
            return logits.argmax(axis=1).astype(jnp.int32)
        keys = jax.random.wrap_key_data(jnp.asarray(self.keys), impl="threefry2x32")
        keys = jax.vmap(jax.random.fold_in)(keys, positions)
        return pk.sample(logits, keys, self.temperature, self.top_k, self.top_p)


def row_keys(seed: int | None, prompts: Sequence[Sequence[int]]) -> np.ndarray:
    """A prompt draws the same numbers in any batch; each repeat of it draws others."""
    entropy, repeats = np.random.SeedSequence(seed).entropy, collections.Counter[tuple[int, ...]]()
    keys = []
    for prompt in map(tuple, prompts):
        keys.append(np.random.SeedSequence(entropy, spawn_key=(repeats[prompt], *prompt)))
        repeats[prompt] += 1
    return np.array([key.generate_state(2) for key in keys])
