"""What follows an encoder's layers: pooling, and then stages that each map a text's vector."""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_kernels as pk
from models.nn.layers import Init, LayerNorm
from models.nn.linear import ACTIVATE, Linear

type Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
type Activation = Callable[[jax.Array], jax.Array]

# The keys are the names of PyTorch's classes, in lower case.
ACTIVATIONS: dict[str, Activation] = {
    "identity": lambda x: x,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "relu": ACTIVATE["relu"],
    "silu": ACTIVATE["silu"],
    "gelu": ACTIVATE["gelu_exact"],
}


class Pooled(NamedTuple):
    """Says for each token of a batch how it enters its text's vector. Each array is `[tokens]`."""

    texts: jax.Array  # The index of its text. These never decrease.
    positions: jax.Array
    counts: jax.Array  # Whether it enters at all. Padding does not, and a prompt may not.


@dataclasses.dataclass(frozen=True)
class Pooling:
    modes: tuple[Mode, ...]  # Their results are joined.
    includes_prompt: bool = True

    def __call__(self, hidden: jax.Array, tokens: Pooled, texts: int) -> jax.Array:
        """Returns float32 `[texts, modes * width]`. A text with no token that counts gets zeros."""

        def reduced(reduce: Callable[..., jax.Array], values: jax.Array, fill: float) -> jax.Array:
            kept = jnp.where(tokens.counts[:, None], values, fill)
            return reduce(kept, tokens.texts, texts, indices_are_sorted=True)

        def total(values: jax.Array) -> jax.Array:
            return reduced(jax.ops.segment_sum, values.astype(jnp.float32), 0)

        places = jnp.arange(len(hidden))[:, None]
        count = total(jnp.ones_like(places))

        def pooled(mode: Mode) -> jax.Array:
            match mode:
                case "cls":
                    return hidden[reduced(jax.ops.segment_min, places, len(hidden))[:, 0]]
                case "lasttoken":
                    return hidden[reduced(jax.ops.segment_max, places, 0)[:, 0]]
                case "max":
                    return reduced(jax.ops.segment_max, hidden, -jnp.inf)
                case "mean":
                    return total(hidden) / count
                case "mean_sqrt_len_tokens":
                    return total(hidden) / jnp.sqrt(count)
                case "weightedmean":
                    weights = tokens.positions[:, None].astype(jnp.float32) + 1
                    return total(hidden.astype(jnp.float32) * weights) / total(weights)

        parts = [pooled(mode).astype(jnp.float32) for mode in self.modes]
        return jnp.where(count > 0, jnp.concatenate(parts, axis=1), 0)


class Dense(nnx.Module):
    """A linear layer and an activation, perhaps with a skip connection around them."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        activation: Activation,
        init: Init,
        bias: bool = True,
        skips: bool = False,
    ) -> None:
        self.linear = Linear(inputs, outputs, init, bias)
        self.activation = activation
        self.skips = skips
        self.residual = Linear(inputs, outputs, init) if skips and inputs != outputs else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.activation(_in_float32(self.linear, x))
        if self.residual:
            return y + _in_float32(self.residual, x)
        return y + x if self.skips else y


def _in_float32(layer: Linear, x: jax.Array) -> jax.Array:
    """Leaves the result unrounded, since scores in 16 bits would often tie."""
    rows = x.astype(layer.matrix.dtype)
    return pk.matmul(rows, layer.matrix, layer.bias_or_none, transpose_b=True, out_dtype=x.dtype)


class Standardize(nnx.Module):
    """A LayerNorm in float32."""

    def __init__(self, width: int, init: Init) -> None:
        self.norm = LayerNorm(width, 1e-5, dataclasses.replace(init, dtype=jnp.float32))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(x)


class Normalize(nnx.Module):
    """Scales each vector to a length of 1."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return pk.rms_norm(x, None, 1e-24 / x.shape[1]) * x.shape[1] ** -0.5


class Activate(nnx.Module):
    def __init__(self, activation: Activation) -> None:
        self.activation = activation

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.activation(x)


type Stage = Dense | Standardize | Normalize | Activate
