"""Llama, and with it Mistral (a window), Qwen2 (biases) and Qwen3 (QK-norm)."""

from typing import Any

import jax
import numpy as np
from flax import nnx

import pallas_kernels as pk
from models.nn.dropout import Dropout
from models.nn.layers import Embedding, Init, RMSNorm
from models.nn.linear import Linear, fusable
from models.text.base import LanguageModel
from models.text.cache import LayerCache, attend
from models.text.llama_config import LlamaConfig


class Attention(nnx.Module):
    def __init__(self, config: LlamaConfig, window: int | None, init: Init) -> None:
        self.config, self.window = config, window
        q_width, kv_width = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.q_proj = Linear(config.width, q_width, init, config.qkv_bias)
        self.k_proj = Linear(config.width, kv_width, init, config.qkv_bias)
        self.v_proj = Linear(config.width, kv_width, init, config.qkv_bias)
        self.o_proj = Linear(q_width, config.width, init, config.output_bias)
        if config.qk_norm:
            self.q_norm = RMSNorm(config.head_dim, config.eps, init)
            self.k_norm = RMSNorm(config.head_dim, config.eps, init)

    def __call__(
        self,
        x: jax.Array,
        norm: RMSNorm,
        rope: pk.Rope,
        cache: LayerCache | None,
        dropout: Dropout,
    ) -> tuple[jax.Array, LayerCache | None]:
        q, k, v, x = self._project(x, norm, None if self.config.qk_norm else rope)
        if self.config.qk_norm:
            q, k = pk.apply_rope(self.q_norm(q), rope), pk.apply_rope(self.k_norm(k), rope)
        heads, cache = attend((q, k, v), cache, dropout.at(0), window=self.window)
        return dropout.at(1).branch(self.o_proj, heads, x), cache

    def _project(self, x: jax.Array, norm: RMSNorm, rope: pk.Rope | None) -> tuple[jax.Array, ...]:
        """Returns q, k and v, and `x` for the skip connection."""
        layers, head_dim = (self.q_proj, self.k_proj, self.v_proj), self.config.head_dim
        if fusable(*layers):
            weights, biases = [y.matrix for y in layers], [y.bias_or_none for y in layers]
            dense = not self.q_proj.is_quantized
            return pk.qkv_projection(
                x, weights, head_dim, biases, rope, transpose_w=dense, norm=norm.fused, keep=True
            )
        rows = norm(x)
        q, k, v = (y(rows).reshape(*x.shape[:2], y.outputs // head_dim, head_dim) for y in layers)
        return (pk.apply_rope(q, rope), pk.apply_rope(k, rope), v, x) if rope else (q, k, v, x)


class MLP(nnx.Module):
    def __init__(self, config: LlamaConfig, init: Init) -> None:
        self.config = config
        self.gate_proj = Linear(config.width, config.mlp_width, init, config.mlp_bias)
        self.up_proj = Linear(config.width, config.mlp_width, init, config.mlp_bias)
        self.down_proj = Linear(config.mlp_width, config.width, init, config.mlp_bias)

    def __call__(self, x: jax.Array, norm: RMSNorm, dropout: Dropout) -> jax.Array:
        gate, up, activation = self.gate_proj, self.up_proj, self.config.activation
        if fusable(gate, up) and not self.config.mlp_bias:
            weights, dense = (gate.matrix, up.matrix), not up.is_quantized
            hidden, x = pk.gated_matmul(
                x, *weights, activation, transpose_w=dense, norm=norm.fused, keep=True
            )
        else:
            normalized = norm(x)
            hidden = gate(normalized, activation) * up(normalized)
        return dropout.branch(self.down_proj, hidden, x)


class Layer(nnx.Module):
    def __init__(self, config: LlamaConfig, window: int | None, init: Init) -> None:
        self.input_layernorm = RMSNorm(config.width, config.eps, init)
        self.self_attn = Attention(config, window, init)
        self.post_attention_layernorm = RMSNorm(config.width, config.eps, init)
        self.mlp = MLP(config, init)

    def __call__(
        self,
        x: jax.Array,
        rope: pk.Rope,
        cache: LayerCache | None,
        dropout: Dropout,
    ) -> tuple[jax.Array, LayerCache | None]:
        x, cache = self.self_attn(x, self.input_layernorm, rope, cache, dropout)
        return self.mlp(x, self.post_attention_layernorm, dropout.at(2)), cache


class Llama(LanguageModel):
    def __init__(self, config: LlamaConfig, init: Init) -> None:
        self.config, self.context, self.vocabulary = config, config.context, config.vocabulary
        self.embed_tokens = Embedding(config.vocabulary, config.width, init)
        self.layers = nnx.List(Layer(config, window, init) for window in config.windows)
        self.norm = RMSNorm(config.width, config.eps, init)
        self.lm_head = None if config.tied else Embedding(config.vocabulary, config.width, init)

    def embed(self, tokens: jax.Array, positions: jax.Array) -> tuple[jax.Array, Any]:
        config = self.config
        scaling = np.array(config.rope_scaling)
        rope = pk.rope_tables(positions, config.head_dim, config.rope_theta, scaling)
        return self.embed_tokens(tokens), (rope,)

    def blocks(self) -> Any:
        return self.layers

    def head(self) -> tuple[RMSNorm, Embedding]:
        return self.norm, self.lm_head or self.embed_tokens
