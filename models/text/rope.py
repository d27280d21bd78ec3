"""RoPE as a config.json describes it, with each of the ways to stretch it to a longer context."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import pallas_kernels as pk
from models.files.json_config import Settings

ORIGINAL = "original_max_position_embeddings"


@dataclasses.dataclass(frozen=True)
class RopeConfig:
    size: int  # How many values of a head are rotated.
    theta: float = 10_000.0
    scaling: tuple[float, ...] = (1.0,)  # One for all frequencies, or one for each.
    gain: float = 1.0  # Multiplies the rotated values.
    context: int = 0  # The length that it is stretched to, which may exceed the model's own.
    # Sequences longer than `threshold` get other frequencies, from one of the other two.
    threshold: int | None = None
    long_scaling: tuple[float, ...] | None = None
    dynamic_factor: float | None = None

    @classmethod
    def parse(cls, rope: Settings, size: int, context: int) -> "RopeConfig":
        """Reads `rope_parameters`, as transformers 5 saves them."""
        if size % 2 or not size:
            raise rope.error(f"RoPE needs an even number of values to rotate, not {size}")
        stretch = rope.choice("rope_type", _STRETCHES, rope.get("type", str, "default"))
        plain = cls(size, rope.positive("rope_theta", float))
        return dataclasses.replace(plain, **stretch(plain, rope, context))

    def tables(
        self, positions: jax.Array, rope_lengths: ArrayLike | None, offsets: jax.Array | None = None
    ) -> pk.Rope:
        """Returns the cosines and sines.

        Where the frequencies depend on a sequence's length, a token gets those for a sequence that
        ends with it, or for its entry of `rope_lengths` if that is longer. `offsets[..., pairs]`
        gives each pair a position of its own.
        """
        scaling: Any = np.array(self.scaling, np.float32, ndmin=positions.ndim + 1)
        if self.threshold is not None:
            least = positions.max(initial=0) + 1 if rope_lengths is None else rope_lengths
            lengths = jnp.maximum(positions + 1, least)[..., None].astype(jnp.float32)
            if self.long_scaling:
                long = np.array(self.long_scaling, np.float32, ndmin=scaling.ndim)
                scaling = jnp.where(lengths > self.threshold, long, scaling)
            elif factor := self.dynamic_factor:
                growth = 1 + factor * jnp.maximum(lengths / self.threshold - 1, 0)
                powers = np.linspace(0, -1, self.size // 2, dtype=np.float32)
                scaling = growth ** powers.reshape(*[1] * positions.ndim, -1)
        if offsets is not None:
            scaling = scaling * (positions[..., None] + offsets).astype(jnp.float32)
            positions = jnp.ones_like(positions)
        cos, sin = pk.rope_tables(positions, self.size, self.theta, scaling)
        return (cos, sin) if self.gain == 1 else (cos * self.gain, sin * self.gain)


def rope_length(
    ropes: Sequence[RopeConfig], context: int, prompt: int, length: int
) -> tuple[int, float]:
    """Returns the least length for which a sequence's frequencies are chosen, and its limit.

    The sequence has grown from `prompt` tokens to `length`. Past the limit it needs other
    frequencies.

    As in transformers, LongRoPE recomputes a sequence once it is long. Dynamic RoPE gives a prompt
    the frequencies for its whole length, and each later token those for its own.
    """
    for rope in ropes:
        if (threshold := rope.threshold or context) >= context:
            continue
        if rope.long_scaling:
            return (threshold + 1, math.inf) if length > threshold else (0, threshold)
        if prompt > threshold:
            return min(prompt, context), math.inf
    return 0, math.inf


type _Changes = dict[str, Any]


def _linear(_: RopeConfig, rope: Settings, context: int) -> _Changes:
    return {"scaling": (1 / rope.positive("factor", float),)}


def _proportional(plain: RopeConfig, rope: Settings, context: int) -> _Changes:
    """Turns only the first pairs, at the frequencies that they have in a whole head."""
    pairs = int(rope.positive("partial_rotary_factor", float, 1, most=1) * plain.size // 2)
    scaling = 1 / rope.positive("factor", float, 1)
    return {"scaling": tuple(scaling * (i < pairs) for i in range(plain.size // 2))}


def _llama3(plain: RopeConfig, rope: Settings, context: int) -> _Changes:
    """Slows the slow pairs by the factor, keeps the fast ones, and blends between."""
    wavelengths = 2 * np.pi * plain.theta ** (np.arange(0, plain.size, 2) / plain.size)
    turns = rope.positive(ORIGINAL, int, context) / wavelengths
    bounds = [rope.positive(f"{end}_freq_factor", float) for end in ("low", "high")]
    scaling = np.interp(turns, bounds, [1 / rope.positive("factor", float), 1])
    return {"scaling": tuple(scaling.tolist())}


def _yarn(plain: RopeConfig, rope: Settings, context: int) -> _Changes:
    """Slows the slow pairs as `_llama3` does, but blends by index, and sharpens the softmax."""
    original = rope.positive(ORIGINAL, int, context)
    factor = rope.positive("factor", float, context / original)

    def pair_that_turns(times: float) -> float:
        return plain.size / 2 * math.log(original / (2 * math.pi * times), plain.theta)

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    fast = pair_that_turns(rope.positive("beta_fast", float, 32))
    slow = pair_that_turns(rope.positive("beta_slow", float, 1))
    if rope.get("truncate", bool, True):
        fast = math.floor(fast)
        slow = math.ceil(slow)
    fast = max(fast, 0)
    slow = min(slow, plain.size - 1)
    blend = np.clip((np.arange(plain.size // 2) - fast) / (slow - fast or 1e-3), 0, 1)
    above, below = (rope.get(key, float, 0) for key in ("mscale", "mscale_all_dim"))
    gain = sharpening(above) / sharpening(below) if above and below else sharpening(1)
    return {
        "scaling": tuple((1 - blend + blend / factor).tolist()),
        "gain": rope.positive("attention_factor", float, gain),
        "context": int(original * factor),
    }


def _longrope(plain: RopeConfig, rope: Settings, context: int) -> _Changes:
    def inverses(key: str) -> tuple[float, ...]:
        factors = rope.get(key, list)
        count = plain.size // 2
        if len(factors) != count or not all(type(x) in (int, float) and x > 0 for x in factors):
            raise rope.error(f"{key} must be {count} positive numbers")
        return tuple(1 / each for each in factors)

    rope.refuse("short_mscale", "long_mscale")
    original = rope.positive(ORIGINAL, int, context)
    factor = max(rope.positive("factor", float, context / original), 1)
    gain = math.sqrt(1 + math.log(factor, max(original, 2)))
    return {
        "scaling": inverses("short_factor"),
        "long_scaling": inverses("long_factor"),
        "threshold": original,
        "gain": rope.positive("attention_factor", float, gain),
    }


def _dynamic(_: RopeConfig, rope: Settings, context: int) -> _Changes:
    factor = rope.positive("factor", float)
    return {"dynamic_factor": factor, "threshold": context, "context": int(context * factor)}


_STRETCHES: dict[str, Callable[[RopeConfig, Settings, int], _Changes]] = {
    "default": lambda *_: {},
    "linear": _linear,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "dynamic": _dynamic,
}
