"""GPT-2."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_kernels as pk
from models.files.json_config import Settings
from models.nn.dropout import Dropout
from models.nn.layers import ACTIVATIONS, MAX_LAYERS, Embedding, Init, LayerNorm
from models.nn.linear import Linear, fusable
from models.text.base import LanguageModel
from models.text.cache import LayerCache, attend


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

    @property
    def kv_heads(self) -> int:
        return self.heads

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @classmethod
    def parse(cls, settings: Settings) -> "GPTConfig":
        width, heads = settings.positive("n_embd", int), settings.positive("n_head", int)
        if width % heads:
            raise settings.error(f"n_embd {width} is no multiple of n_head {heads}")
        layers = settings.positive("n_layer", int, most=MAX_LAYERS)
        scale = (width // heads) ** -0.5 if settings.get("scale_attn_weights", bool, True) else 1.0
        by_depth = settings.get("scale_attn_by_inverse_layer_idx", bool, False)
        return cls(
            vocabulary=settings.positive("vocab_size", int),
            context=settings.positive("n_positions", int, 1024),
            width=width,
            mlp_width=settings.positive("n_inner", int, 4 * width),
            heads=heads,
            scales=tuple(scale / (i + 1 if by_depth else 1) for i in range(layers)),
            tied=settings.get("tie_word_embeddings", bool, True),
            eps=settings.positive("layer_norm_epsilon", float, 1e-5),
            activation=settings.choice("activation_function", ACTIVATIONS, "gelu_new"),
        )


def _linear(inputs: int, outputs: int, init: Init) -> Linear:
    return Linear(inputs, outputs, init, bias=True, transposed=False)


class Attention(nnx.Module):
    def __init__(self, config: GPTConfig, scale: float, init: Init) -> None:
        self.heads, self.scale = config.heads, scale
        self.c_attn = _linear(config.width, 3 * config.width, init)
        self.c_proj = _linear(config.width, config.width, init)

    def __call__(
        self,
        x: jax.Array,
        residual: jax.Array,
        cache: LayerCache | None,
        dropout: Dropout,
    ) -> tuple[jax.Array, LayerCache | None]:
        heads, cache = attend(self._project(x), cache, dropout.at(0), scale=self.scale)
        return dropout.at(1).branch(self.c_proj, heads, residual), cache

    def _project(self, x: jax.Array) -> tuple[jax.Array, ...]:
        """One weight holds all three projections, so either it or the result must be split."""
        layer, (batch, seq, width) = self.c_attn, x.shape
        if batch * seq > width and fusable(layer) and not layer.is_quantized:
            assert layer.bias is not None
            weights, biases = jnp.split(layer.matrix, 3, axis=1), jnp.split(layer.bias[...], 3)
            return pk.qkv_projection(x, weights, width // self.heads, biases)
        return jnp.unstack(layer(x).reshape(batch, seq, 3, self.heads, width // self.heads), axis=2)


class MLP(nnx.Module):
    def __init__(self, config: GPTConfig, init: Init) -> None:
        self.activation = config.activation
        self.c_fc = _linear(config.width, config.mlp_width, init)
        self.c_proj = _linear(config.mlp_width, config.width, init)

    def __call__(self, x: jax.Array, residual: jax.Array, dropout: Dropout) -> jax.Array:
        return dropout.branch(self.c_proj, self.c_fc(x, activation=self.activation), residual)


class Layer(nnx.Module):
    def __init__(self, config: GPTConfig, scale: float, init: Init) -> None:
        self.ln_1 = LayerNorm(config.width, config.eps, init)
        self.attn = Attention(config, scale, init)
        self.ln_2 = LayerNorm(config.width, config.eps, init)
        self.mlp = MLP(config, init)

    def __call__(
        self, x: jax.Array, cache: LayerCache | None, dropout: Dropout
    ) -> tuple[jax.Array, LayerCache | None]:
        x, cache = self.attn(*self.ln_1.with_skip(x), cache, dropout)
        return self.mlp(*self.ln_2.with_skip(x), dropout.at(2)), cache


class GPT(LanguageModel):
    def __init__(self, config: GPTConfig, init: Init) -> None:
        self.config, self.context, self.vocabulary = config, config.context, config.vocabulary
        self.wte = Embedding(config.vocabulary, config.width, init)
        self.wpe = Embedding(config.context, config.width, init)
        self.h = nnx.List(Layer(config, scale, init) for scale in config.scales)
        self.ln_f = LayerNorm(config.width, config.eps, init)
        self.lm_head = None if config.tied else Embedding(config.vocabulary, config.width, init)

    def embed(self, tokens: jax.Array, positions: jax.Array) -> tuple[jax.Array, Any]:
        return self.wte(tokens) + self.wpe(positions.reshape(-1, tokens.shape[1])), ()

    def blocks(self) -> Any:
        return self.h

    def head(self) -> tuple[LayerNorm, Embedding]:
        return self.ln_f, self.lm_head or self.wte
