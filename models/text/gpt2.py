"""GPT-2, which has LayerNorms, learned positions, an MLP with no gate, and names of its own."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_kernels as pk
from models.nn.dropout import Dropout
from models.nn.layers import Embedding, Init, LayerNorm
from models.nn.linear import Linear
from models.nn.mlp import MLPSpec
from models.nn.split import TensorSplit
from models.text.base import LanguageModel
from models.text.config import DecoderConfig, LayerSpec
from models.text.mixers.attention import AttentionSpec
from models.text.stack import DecoderLayer, LayerOutput
from models.text.state import State
from models.text.step import Step


def _linear(width: int, split: TensorSplit, init: Init) -> Linear:
    """Returns a layer from the residual stream to the split axis, or the other way."""
    sizes = (width, split.size) if split.axis == "outputs" else (split.size, width)
    return Linear(*sizes, init, bias=True, transposed=False, split=split)


def _start_branch(
    x: jax.Array, norm: LayerNorm, first: Linear
) -> tuple[jax.Array, jax.Array, LayerNorm | None]:
    """Returns a branch's input, its skip connection, and the norm if the matmul is to apply it."""
    if x.size == x.shape[-1] or first.quantizes(x):
        return x, x, norm
    normalized, skip = pk.layer_norm(x, *norm.fused, keep=True)
    return normalized, skip, None


class GPTAttention(nnx.Module):
    def __init__(self, spec: AttentionSpec, width: int, init: Init) -> None:
        self.spec = spec
        self.c_attn = _linear(width, TensorSplit.outputs(*spec.runs), init)
        self.c_proj = _linear(width, TensorSplit.inputs(spec.runs[0]), init)

    def __call__(
        self, x: jax.Array, norm: LayerNorm, step: Step, state: State
    ) -> tuple[jax.Array, State]:
        x, skip, pending_norm = _start_branch(x, norm, self.c_attn)
        q, k, v = self._project(x, pending_norm)
        heads, state = self.spec.attend((q, k, v), step.at(0), state)
        return step.dropout.at(1).branch(self.c_proj, heads, skip), state

    def _project(self, x: jax.Array, norm: LayerNorm | None) -> tuple[jax.Array, ...]:
        layer = self.c_attn
        if layer.separates_cheaply(x):
            weights, biases = layer.separated()
            return pk.qkv_projection(x, weights, self.spec.head_dim, biases, **layer.fusion(x))
        shape = *x.shape[:2], 3, self.spec.heads, self.spec.head_dim
        return jnp.unstack(layer(x, norm=norm).reshape(shape), axis=2)


class GPTMLP(nnx.Module):
    def __init__(self, spec: MLPSpec, width: int, init: Init) -> None:
        self.spec = spec
        self.c_fc = _linear(width, TensorSplit.outputs(spec.hidden), init)
        self.c_proj = _linear(width, TensorSplit.inputs(spec.hidden), init)

    def __call__(self, x: jax.Array, norm: LayerNorm, dropout: Dropout) -> jax.Array:
        x, skip, pending_norm = _start_branch(x, norm, self.c_fc)
        hidden = self.c_fc(x, self.spec.activation, norm=pending_norm)
        return dropout.branch(self.c_proj, hidden, skip)


class GPTLayer(DecoderLayer):
    def __init__(self, spec: LayerSpec, config: DecoderConfig, init: Init) -> None:
        assert isinstance(spec.mixer, AttentionSpec) and isinstance(spec.mlp, MLPSpec)
        self.ln_1 = LayerNorm(config.width, config.eps, init)
        self.attn = GPTAttention(spec.mixer, config.width, init)
        self.ln_2 = LayerNorm(config.width, config.eps, init)
        self.mlp = GPTMLP(spec.mlp, config.width, init)

    def __call__(self, x: jax.Array, step: Step, state: State) -> LayerOutput:
        x, state = self.attn(x, self.ln_1, step, state)
        return LayerOutput(self.mlp(x, self.ln_2, step.dropout.at(2)), state)


class GPT(LanguageModel):
    def __init__(self, config: DecoderConfig, init: Init) -> None:
        self.config = config
        self.wte = Embedding(config.vocabulary, config.width, init)
        self.wpe = Embedding(config.context, config.width, init, splits=False)
        self.h = nnx.List(GPTLayer(spec, config, init) for spec in config.layers)
        self.ln_f = LayerNorm(config.width, config.eps, init)
        self.lm_head = None if config.tied else Embedding(config.vocabulary, config.width, init)

    def embed(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        # All devices may look up the same positions, so under FSDP each needs the whole table.
        wpe = jax.tree.map(_whole, self.wpe)
        return self.wte(tokens) + wpe(positions.reshape(-1, tokens.shape[1]))

    def decoder_layers(self) -> Sequence[DecoderLayer]:
        return self.h

    def head(self) -> tuple[LayerNorm, Embedding]:
        return self.ln_f, self.lm_head or self.wte


def _whole(weight: jax.Array) -> jax.Array:
    sharding = jax.typeof(weight).sharding
    return jax.reshard(weight, sharding.update(spec=jax.P())) if any(sharding.spec) else weight
