"""GPT-2."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_kernels as pk
from models.nn.dropout import Dropout
from models.nn.layers import Embedding, Init, LayerNorm
from models.nn.linear import Linear
from models.text.base import LanguageModel
from models.text.cache import Past, attend


@dataclasses.dataclass(frozen=True)
class GPTConfig:
    vocabulary: int
    context: int
    width: int
    mlp_width: int
    heads: int
    scales: tuple[float, ...]  # Of the attention scores, one for each layer.
    tied: bool = True
    eps: float = 1e-5
    activation: pk.Activation = "gelu"
    kv_heads: int = 0  # By default `heads`.
    head_dim: int = 0  # By default `width // heads`.

    def __post_init__(self) -> None:
        object.__setattr__(self, "kv_heads", self.kv_heads or self.heads)
        object.__setattr__(self, "head_dim", self.head_dim or self.width // self.heads)


def _linear(inputs: int, outputs: int, init: Init) -> Linear:
    return Linear(inputs, outputs, init, bias=True, transposed=False)


def _branch(
    x: jax.Array, norm: LayerNorm, first: Linear
) -> tuple[jax.Array, jax.Array, LayerNorm | None]:
    """A branch's input, its skip connection, and the norm if that is left to the matmul."""
    if x.size == x.shape[-1] or first.quantizes(x):
        return x, x, norm
    normalized, skip = pk.layer_norm(x, *norm.fused, keep=True)
    return normalized, skip, None


class Attention(nnx.Module):
    def __init__(self, config: GPTConfig, scale: float, init: Init) -> None:
        self.config, self.scale = config, scale
        self.c_attn = _linear(config.width, 3 * config.width, init)
        self.c_proj = _linear(config.width, config.width, init)

    def __call__(
        self, x: jax.Array, norm: LayerNorm, cache: Past, dropout: Dropout
    ) -> tuple[jax.Array, Past]:
        x, skip, left = _branch(x, norm, self.c_attn)
        heads, cache = attend(self._project(x, left), cache, dropout.at(0), scale=self.scale)
        return dropout.at(1).branch(self.c_proj, heads, skip), cache

    def _project(self, x: jax.Array, norm: LayerNorm | None) -> tuple[jax.Array, ...]:
        layer, heads, head_dim = self.c_attn, self.config.heads, self.config.head_dim
        if layer.splits_cheaply(x):
            weights, biases = layer.split(*[heads * head_dim] * 3)
            return pk.qkv_projection(x, weights, head_dim, biases, **layer.fusion(x))
        return jnp.unstack(layer(x, norm=norm).reshape(*x.shape[:2], 3, heads, head_dim), axis=2)


class MLP(nnx.Module):
    def __init__(self, config: GPTConfig, init: Init) -> None:
        self.activation = config.activation
        self.c_fc = _linear(config.width, config.mlp_width, init)
        self.c_proj = _linear(config.mlp_width, config.width, init)

    def __call__(self, x: jax.Array, norm: LayerNorm, dropout: Dropout) -> jax.Array:
        x, skip, left = _branch(x, norm, self.c_fc)
        return dropout.branch(self.c_proj, self.c_fc(x, self.activation, norm=left), skip)


class Layer(nnx.Module):
    def __init__(self, config: GPTConfig, scale: float, init: Init) -> None:
        self.ln_1 = LayerNorm(config.width, config.eps, init)
        self.attn = Attention(config, scale, init)
        self.ln_2 = LayerNorm(config.width, config.eps, init)
        self.mlp = MLP(config, init)

    def __call__(self, x: jax.Array, cache: Past, dropout: Dropout) -> tuple[jax.Array, Past]:
        x, cache = self.attn(x, self.ln_1, cache, dropout)
        return self.mlp(x, self.ln_2, dropout.at(2)), cache


class GPT(LanguageModel):
    def __init__(self, config: GPTConfig, init: Init) -> None:
        self.config, self.context, self.vocabulary = config, config.context, config.vocabulary
        self.wte = Embedding(config.vocabulary, config.width, init)
        self.wpe = Embedding(config.context, config.width, init)
        self.h = nnx.List(Layer(config, scale, init) for scale in config.scales)
        self.ln_f = LayerNorm(config.width, config.eps, init)
        self.lm_head = None if config.tied else Embedding(config.vocabulary, config.width, init)

    def embed(
        self, tokens: jax.Array, positions: jax.Array, horizons: Any = None
    ) -> tuple[jax.Array, Any]:
        return self.wte(tokens) + self.wpe(positions.reshape(-1, tokens.shape[1])), ()

    def blocks(self) -> Any:
        return self.h

    def head(self) -> tuple[LayerNorm, Embedding]:
        return self.ln_f, self.lm_head or self.wte
