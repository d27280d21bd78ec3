"""Chooses each row's next token on the device, by settings that are data."""

import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_kernels as pk
from infer.engine.options import COLDEST, Options
from infer.engine.request_state import StepLogprobs

_BLOCK = 128  # Tokens that `_likeliest` looks at together.


class Sampler(NamedTuple):
    """Each row's settings. They travel to the device as one matrix of 32-bit words."""

    keys: Any  # [rows, 2]
    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any = None
    repetition_penalty: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None

    @staticmethod
    def pack(options: Options, key: np.ndarray) -> np.ndarray:
        """Returns one row of that matrix."""
        warm = options.temperature > COLDEST
        top_k = min(options.top_k, 2**30) or np.inf
        filters = (top_k, options.top_p, options.min_p) if warm else (np.inf, 1, 0)
        penalties = options.repetition_penalty, options.presence_penalty, options.frequency_penalty
        values = np.array([min(options.temperature, 1e30) * warm, *filters, *penalties], np.float32)
        return np.concatenate([key.view(np.int32), values.view(np.int32)])

    @classmethod
    def unpack(cls, words: jax.Array) -> "Sampler":
        keys = lax.bitcast_convert_type(words[:, :2], jnp.uint32)
        return cls(keys, *jnp.unstack(lax.bitcast_convert_type(words[:, 2:], jnp.float32), axis=1))

    def draw(self, logits: jax.Array, positions: jax.Array) -> jax.Array:
        """Draws by the temperature alone. At 0 this is the argmax."""
        return pk.sample(logits, self._keys(positions), self.temperature)

    def draw_filtered(self, logits: jax.Array, positions: jax.Array) -> jax.Array:
        """Draws with the filters. It uses the random numbers of `draw`, so the two agree."""
        settings = self.temperature, self.top_k, self.top_p
        return pk.sample(logits, self._keys(positions), *settings, min_p=self.min_p)

    def penalized(self, logits: jax.Array, seen: jax.Array, bias: jax.Array) -> jax.Array:
        """Applies the bias and the penalties.

        `seen` is twice the times that a token was generated, plus one if the prompt has it.
        """
        logits += bias
        factor = self.repetition_penalty[:, None]
        times = seen // 2
        logits = jnp.where(
            seen > 0, jnp.where(logits > 0, logits / factor, logits * factor), logits
        )
        logits -= jnp.where(times > 0, self.presence_penalty[:, None], 0)
        return logits - self.frequency_penalty[:, None] * times.astype(jnp.float32)

    def _keys(self, positions: jax.Array) -> jax.Array:
        """Returns each token's key, which depends on its sequence's key and its position alone."""
        keys = jax.random.wrap_key_data(jnp.asarray(self.keys), impl="threefry2x32")
        return jax.vmap(jax.random.fold_in)(keys, positions)


SAMPLER_WORDS = len(Sampler._fields) + 1


def mask_words(vocabulary: int) -> int:
    """Returns the 32-bit words of a mask: a bit for each id, and one for a stand-in EOS."""
    return vocabulary // 32 + 1


def masked(logits: jax.Array, masks: jax.Array) -> jax.Array:
    """Bans the tokens whose bits are clear. A mask wins over a bias of minus infinity."""
    bits = masks[:, :, None] >> jnp.arange(32, dtype=jnp.int32)[None, None]
    allowed = bits.reshape(len(masks), -1)[:, : logits.shape[1]] & 1 == 1
    return jnp.where(allowed, jnp.maximum(logits, jnp.finfo(logits.dtype).min), -jnp.inf)


def logprobs_of(logits: jax.Array, tokens: jax.Array, likeliest: int) -> StepLogprobs:
    """Returns the log-probabilities of the tokens, and of this many of each row's likeliest."""
    total = jax.nn.logsumexp(logits, axis=1, keepdims=True)
    chosen = (jnp.take_along_axis(logits, tokens[:, None], 1) - total)[:, 0]
    if not likeliest:
        return StepLogprobs(chosen)
    top, ids = _likeliest(logits, likeliest)
    return StepLogprobs(chosen, top - total, ids)


def _likeliest(logits: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Returns the k largest logits and their ids.

    The top k lie in the k blocks with the largest maxima, which spares a sort of the rest.
    """
    rows, count = logits.shape
    padded = jnp.pad(logits, ((0, 0), (0, -count % _BLOCK)), constant_values=-jnp.inf)
    blocks = padded.reshape(rows, -1, _BLOCK)
    _, best = lax.top_k(blocks.max(axis=2), min(k, blocks.shape[1]))
    candidates = jnp.take_along_axis(blocks, best[:, :, None], 1).reshape(rows, -1)
    top, index = lax.top_k(candidates, min(k, count))
    return top, jnp.take_along_axis(best, index // _BLOCK, 1) * _BLOCK + index % _BLOCK


def sequence_key(seed: int | None, prompt: list[int], repeat: int) -> np.ndarray:
    """Returns a key. With a seed it is the same in any batch, and differs for each repeat."""
    if seed is None:
        return np.frombuffer(os.urandom(8), np.uint32)
    # This equals `SeedSequence(seed, spawn_key=(repeat, *prompt))`, which is slow for long prompts.
    seed_words = int(seed).to_bytes(4 * max(-(-int(seed).bit_length() // 32), 4), "little")
    words = np.frombuffer(seed_words, "<u4"), np.array([repeat, *prompt], np.uint32)
    return np.random.SeedSequence(np.concatenate(words)).generate_state(2)
