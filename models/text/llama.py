"""The decoder: Llama, with the options that make it each of the other `families`."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_kernels as pk
from models.nn.dropout import Dropout
from models.nn.experts import Mixture
from models.nn.layers import Embedding, Init, RMSNorm
from models.nn.linear import ACTIVATE, Linear, fusable
from models.text.base import LanguageModel, scaled
from models.text.cache import Past, attend
from models.text.llama_config import LlamaConfig


class Attention(nnx.Module):
    def __init__(self, config: LlamaConfig, window: int | None, init: Init) -> None:
        self.config, self.window = config, window
        q_width, kv_width = config.heads * config.head_dim, config.kv_heads * config.head_dim
        if config.joins_projections:
            self.qkv_proj = Linear(config.width, q_width + 2 * kv_width, init, config.qkv_bias)
        else:
            self.q_proj = Linear(config.width, q_width, init, config.qkv_bias)
            self.k_proj = Linear(config.width, kv_width, init, config.qkv_bias)
            self.v_proj = Linear(config.width, kv_width, init, config.qkv_bias)
        self.o_proj = Linear(q_width, config.width, init, config.output_bias)
        self.sinks = init.full(config.heads, 0) if config.attention_sinks else None
        if config.qk_norm:
            by_head = config.qk_norm == "head"
            self.q_norm = RMSNorm(config.head_dim if by_head else q_width, config.eps, init)
            self.k_norm = RMSNorm(config.head_dim if by_head else kv_width, config.eps, init)

    def __call__(
        self,
        x: jax.Array,
        norm: RMSNorm | None,
        rope: Any,
        cache: Past,
        dropout: Dropout,
    ) -> tuple[jax.Array, jax.Array, Past]:
        """Returns the input of `o_proj`, `x` for the skip connection, and the new cache."""
        config = self.config
        q, k, v, x = self._project(x, norm, None if config.qk_norm else rope)
        if config.qk_norm:
            scales = self.q_norm.weight[...], self.k_norm.weight[...]
            q, k = pk.rotate_qk(q, k, rope, norm=(*scales, config.eps))
        scale = config.attention_scale or config.head_dim**-0.5
        options: Any = {"window": self.window, "scale": scale, "softcap": config.attention_softcap}
        options["sinks"] = None if self.sinks is None else self.sinks[...]
        heads, cache = attend((q, k, v), cache, dropout, **options)
        return heads, x, cache

    def _project(self, x: jax.Array, norm: RMSNorm | None, rope: Any) -> tuple[jax.Array, ...]:
        """Returns q, k and v, and `x` for the skip connection."""
        config, head_dim = self.config, self.config.head_dim
        widths = [heads * head_dim for heads in (config.heads, config.kv_heads, config.kv_heads)]

        def fused(layer: Linear, weights: Any, biases: Any) -> tuple[jax.Array, ...]:
            return pk.qkv_projection(x, weights, head_dim, biases, rope, **_fusion(layer, x, norm))

        if not config.joins_projections:
            layers = self.q_proj, self.k_proj, self.v_proj
            if fusable(*layers):
                return fused(
                    self.q_proj, [y.matrix for y in layers], [y.bias_or_none for y in layers]
                )
            rows, x = norm.keeping(x) if norm else (x, x)
            results = [layer(rows) for layer in layers]
        elif self.qkv_proj.splits_cheaply(x):
            return fused(self.qkv_proj, *self.qkv_proj.split(*widths))
        else:
            results = jnp.split(self.qkv_proj(x, norm=norm), [widths[0], sum(widths[:2])], axis=2)
        q, k, v = (y.reshape(*y.shape[:2], y.shape[2] // head_dim, head_dim) for y in results)
        return *(pk.rotate_qk(q, k, rope) if rope else (q, k)), v, x


class MLP(nnx.Module):
    def __init__(self, config: LlamaConfig, init: Init) -> None:
        self.config = config
        if config.joins_projections:
            self.gate_up_proj = Linear(config.width, 2 * config.mlp_width, init, config.mlp_bias)
        else:
            self.gate_proj = Linear(config.width, config.mlp_width, init, config.mlp_bias)
            self.up_proj = Linear(config.width, config.mlp_width, init, config.mlp_bias)
        self.down_proj = Linear(config.mlp_width, config.width, init, config.mlp_bias)

    def __call__(self, x: jax.Array, norm: RMSNorm | None) -> tuple[jax.Array, jax.Array]:
        """Returns the input of `down_proj`, and `x` for the skip connection."""
        config, activation = self.config, self.config.activation

        def fused(layer: Linear, gate: Any, up: Any) -> Any:
            return pk.gated_matmul(x, gate, up, activation, **_fusion(layer, x, norm))

        if not config.joins_projections:
            if fusable(self.gate_proj, self.up_proj) and not config.mlp_bias:
                return fused(self.gate_proj, self.gate_proj.matrix, self.up_proj.matrix)
            rows, x = norm.keeping(x) if norm else (x, x)
            return self.gate_proj(rows, activation) * self.up_proj(rows), x
        if self.gate_up_proj.splits_cheaply(x) and not config.mlp_bias:
            weights, _ = self.gate_up_proj.split(config.mlp_width, config.mlp_width)
            return fused(self.gate_up_proj, *weights)
        both = self.gate_up_proj(x, norm=norm)
        if activation == "silu":
            return pk.swiglu(both), x
        gate, up = jnp.split(both, 2, axis=2)
        return ACTIVATE[activation](gate) * up, x


def _fusion(layer: Linear, x: jax.Array, norm: RMSNorm | None) -> dict[str, Any]:
    return {"norm": norm and norm.fused, "keep": True, **layer.fusion(x)}


class Layer(nnx.Module):
    def __init__(self, config: LlamaConfig, index: int, init: Init) -> None:
        def norm(present: bool, eps: float) -> RMSNorm | None:
            return RMSNorm(config.width, eps, init) if present else None

        window, stream_eps = config.windows[index], config.eps / config.branch_scale**2
        is_local = bool(window and config.local_rope)
        self.rope = None if index in config.no_rope_layers else int(is_local)  # Among the model's.
        self.input_layernorm = norm(config.pre_norms, stream_eps)
        self.self_attn = Attention(config, window, init)
        self.attention_output_norm = norm(config.post_norms, config.eps)
        self.post_attention_layernorm = norm(config.pre_norms, stream_eps)
        self.mlp: MLP | Mixture
        if config.experts and index not in config.experts.dense_layers:
            self.mlp = Mixture(config.width, config.experts, config.activation, init)
        else:
            self.mlp = MLP(config, init)
        self.mlp_output_norm = norm(config.post_norms, config.eps)

    def __call__(
        self, x: jax.Array, *ropes: pk.Rope, cache: Past, dropout: Dropout
    ) -> tuple[Any, ...]:
        rope = None if self.rope is None else ropes[self.rope]
        heads, x, cache = self.self_attn(x, self.input_layernorm, rope, cache, dropout.at(0))
        x = _joined(heads, self.self_attn.o_proj, self.attention_output_norm, x, dropout.at(1))
        if isinstance(self.mlp, Mixture):
            assert self.post_attention_layernorm
            y, routing = self.mlp(x, self.post_attention_layernorm, None if dropout.rate else x)
            return x + dropout.at(2)(y) if dropout.rate else y, cache, routing
        hidden, x = self.mlp(x, self.post_attention_layernorm)
        return _joined(hidden, self.mlp.down_proj, self.mlp_output_norm, x, dropout.at(2)), cache


def _joined(
    x: jax.Array, last: Linear, norm: RMSNorm | None, skip: jax.Array, dropout: Dropout
) -> jax.Array:
    """Ends a branch, and adds it to the residual stream."""
    return dropout.branch(norm, last(x), skip) if norm else dropout.branch(last, x, skip)


class Llama(LanguageModel):
    """Branches are never scaled. The stream is divided instead, which only the norms' eps sees."""

    def __init__(self, config: LlamaConfig, init: Init) -> None:
        self.config, self.context, self.vocabulary = config, config.context, config.vocabulary
        self.ropes = (config.rope, config.local_rope) if config.local_rope else (config.rope,)
        self.stream_scale = config.branch_scale
        self.logit_scale, self.logit_softcap = config.logit_scale, config.logit_softcap
        self.embed_tokens = Embedding(config.vocabulary, config.width, init)
        self.layers = nnx.List(Layer(config, i, init) for i in range(len(config.windows)))
        self.norm = RMSNorm(config.width, config.eps, init)
        self.lm_head = None if config.tied else Embedding(config.vocabulary, config.width, init)

    def embed(
        self, tokens: jax.Array, positions: jax.Array, horizons: Any = None
    ) -> tuple[jax.Array, Any]:
        x = scaled(self.embed_tokens(tokens), self.config.embedding_scale / self.stream_scale)
        return x, tuple(rope.tables(positions, horizons) for rope in self.ropes)

    def blocks(self) -> Any:
        return self.layers

    def head(self) -> tuple[RMSNorm, Embedding]:
        return self.norm, self.lm_head or self.embed_tokens
