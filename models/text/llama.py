"""The decoder that Llama and every other family but GPT-2 map onto."""

import dataclasses
from collections.abc import Sequence

import jax
from flax import nnx

from models.nn.branch import Branch
from models.nn.layers import Embedding, Init, RMSNorm
from models.text.base import LanguageModel
from models.text.config import DecoderConfig, LayerSpec
from models.text.drafting import DraftingHead
from models.text.layer_inputs import LayerInputBranch, LayerInputSource
from models.text.mixers import Mixer
from models.text.stack import DecoderLayer, LayerOutput, scaled
from models.text.state import State
from models.text.step import Step


class LlamaLayer(DecoderLayer):
    def __init__(self, spec: LayerSpec, config: DecoderConfig, init: Init) -> None:
        def input_norm() -> RMSNorm | None:
            eps = config.eps / config.branch_scale**2
            return None if spec.norms == "after" else RMSNorm(config.width, eps, init)

        def output_norm() -> RMSNorm | None:
            return None if spec.norms == "before" else RMSNorm(config.width, config.eps, init)

        self.input_layernorm = input_norm()
        self.mixer_name = spec.mixer.name
        setattr(self, self.mixer_name, spec.mixer.build(config.width, init))
        self.attention_output_norm = output_norm()
        self.post_attention_layernorm = input_norm()
        self.mlp = spec.mlp.build(config.width, init)
        self.mlp_output_norm = output_norm()
        inputs = config.layer_inputs
        self.input_branch = inputs and LayerInputBranch(config, inputs, init)
        self.layer_scalar = init.full(1, 1) if config.scales_layers else None

    def __call__(self, x: jax.Array, step: Step, state: State) -> LayerOutput:
        branch = Branch(self.input_layernorm, self.attention_output_norm, step.dropout.at(1))
        mixer: Mixer = getattr(self, self.mixer_name)
        x, state = mixer(x, branch, step.at(0), state)
        branch = Branch(self.post_attention_layernorm, self.mlp_output_norm, step.dropout.at(2))
        x, routing = self.mlp(x, branch)
        if self.input_branch:
            assert step.layer_inputs is not None
            x = self.input_branch(x, step.layer_inputs)
        if self.layer_scalar is not None:  # It is a constant, which training leaves alone.
            x *= jax.lax.stop_gradient(self.layer_scalar[0]).astype(x.dtype)
        return LayerOutput(x, state, routing)


class Llama(LanguageModel):
    """A decoder with RMSNorms, whose parameters have the names of Llama's checkpoints.

    Granite multiplies each branch by a constant. We divide the residual stream and the norms' eps
    instead, which is equal and lets a branch's last matmul add the residual.
    """

    def __init__(self, config: DecoderConfig, init: Init) -> None:
        self.config = config
        self.embed_tokens = Embedding(config.vocabulary, config.width, init)
        self.layers = nnx.List(LlamaLayer(spec, config, init) for spec in config.layers)
        self.norm = RMSNorm(config.width, config.eps, init)
        self.lm_head = None if config.tied else Embedding(config.vocabulary, config.width, init)
        inputs = config.layer_inputs
        self.layer_inputs = inputs and LayerInputSource(config, inputs, init)
        if spec := config.drafting_head:
            self.mtp = DraftingHead(LlamaLayer(spec, config, init), config, init)

    def start(self, tokens: jax.Array, step: Step) -> tuple[jax.Array, Step]:
        if pictures := step.pictures:
            tokens = pictures.chosen(pictures.rules.filler, tokens)
        x = self.embed(tokens, step.positions)
        if pictures:
            x = pictures.first_input(x)
        inputs = self.layer_inputs(tokens, x) if self.layer_inputs else None
        return x, dataclasses.replace(step, layer_inputs=inputs)

    def embed(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        scale = self.config.embedding_scale / self.config.branch_scale
        return scaled(self.embed_tokens(tokens), scale)

    def decoder_layers(self) -> Sequence[DecoderLayer]:
        return self.layers

    def head(self) -> tuple[RMSNorm, Embedding]:
        return self.norm, self.lm_head or self.embed_tokens
