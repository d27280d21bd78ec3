"""The first layers of a language model, whose hidden states describe a prompt to the denoiser."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from models.checkpoint.read import Checkpoint
from models.nn.dropout import NO_DROPOUT
from models.quantization.scheme import Scheme
from models.text.cache import Padded
from models.text.llama import Llama

TOKENS = 512  # A prompt is padded to these, and the padding reaches the denoiser too.
STATES = 9, 18, 27  # The results of so many layers are joined.


class TextEncoder(nnx.Module):
    def __init__(self, model: Llama) -> None:
        # Like transformers, it takes the very last layer's result after the final norm.
        self.ends_with_norm = len(model.layers) == STATES[-1]
        model.layers, model.lm_head = nnx.List(model.layers[: STATES[-1]]), None
        self.model = model

    @staticmethod
    def open(folder: Path, dtype: DTypeLike, quantizing: bool) -> Checkpoint:
        checkpoint = Checkpoint.open(folder, dtype, quantizing)
        checkpoint.settings.require(model_type="qwen3")
        if (layers := len(checkpoint.model.blocks())) < STATES[-1]:
            raise checkpoint.settings.error(f"it has {layers} layers, and needs {STATES[-1]}")
        return checkpoint

    @classmethod
    def read(cls, checkpoint: Checkpoint, scheme: Scheme | None) -> "TextEncoder":
        """The later layers and the head stay on the disk."""
        layers = "|".join(map(str, range(STATES[-1])))
        model = checkpoint.read(scheme, only=rf"(embed_tokens|norm|layers\.({layers}))\.")
        assert isinstance(model, Llama)
        return cls(model)

    def __call__(self, ids: jax.Array, length: Any) -> jax.Array:
        """Returns `[tokens, 3 * width]`. The ids after the first `length` are padding."""

        @jax.jit  # So that the layers are traced and lowered once.
        def run(layer: Any, x: jax.Array, shared: Any, padded: Padded) -> jax.Array:
            return layer(x, *shared, cache=padded, dropout=NO_DROPOUT)[0]

        x, shared = self.model.embed(ids[None], jnp.arange(len(ids)))
        states, padded = [x], Padded(jnp.reshape(length, 1))
        for layer in self.model.layers:
            states.append(run(layer, states[-1], shared, padded))
        if self.ends_with_norm:
            states[-1] = self.model.norm(states[-1])
        return jnp.concatenate([states[i][0] for i in STATES], axis=1)
