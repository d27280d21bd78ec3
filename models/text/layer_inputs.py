"""Per-layer embeddings, as in Gemma 4: each token has a small input of its own for every layer."""

import jax
from flax import nnx

from models.nn.layers import Embedding, Init, RMSNorm
from models.nn.linear import Linear
from models.text.config import DecoderConfig, LayerInputs
from models.text.stack import scaled


class LayerInputSource(nnx.Module):
    """Makes all layers' inputs, from a table and from the tokens' embeddings."""

    def __init__(self, config: DecoderConfig, inputs: LayerInputs, init: Init) -> None:
        size = len(config.layers) * inputs.width
        self.table = Embedding(inputs.vocabulary, size, init)
        self.per_layer_model_projection = Linear(config.width, size, init)
        # The projection is divided by the root of the model's width, which only this eps sees.
        self.norm = RMSNorm(inputs.width, config.eps * config.width, init)
        self.width = inputs.width

    def __call__(self, tokens: jax.Array, embedded: jax.Array) -> jax.Array:
        """Returns `[batch, seq, layers, width]`."""
        shape = *tokens.shape, -1, self.width
        stored = scaled(self.table(tokens), self.width**0.5).reshape(shape)
        return scaled(
            self.norm(self.per_layer_model_projection(embedded).reshape(shape), stored), 0.5**0.5
        )


class LayerInputBranch(nnx.Module):
    """A third residual branch, in which the stream gates the layer's input."""

    def __init__(self, config: DecoderConfig, inputs: LayerInputs, init: Init) -> None:
        self.per_layer_input_gate = Linear(config.width, inputs.width, init)
        self.per_layer_projection = Linear(inputs.width, config.width, init)
        self.norm = RMSNorm(config.width, config.eps, init)
        self.activation = inputs.activation

    def __call__(self, x: jax.Array, layer_input: jax.Array) -> jax.Array:
        hidden = self.per_layer_input_gate(x, self.activation) * layer_input
        return self.norm(self.per_layer_projection(hidden), x)
