"""The first layers of a language model, whose hidden states describe a prompt to the denoiser."""

from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from models.checkpoint.read import Checkpoint
from models.quantization.scheme import Scheme
from models.text.layouts import WholeLayout
from models.text.llama import Llama

TOKENS = 512  # A prompt is padded to these, and the padding reaches the denoiser too.
TAPS = 9, 18, 27  # The layers whose outputs are joined, counting from 1.


class TextEncoder(nnx.Module):
    def __init__(self, model: Llama) -> None:
        # Like transformers, it takes the very last layer's result after the final norm.
        self.ends_with_norm = len(model.layers) == TAPS[-1]
        model.layers = nnx.List(model.layers[: TAPS[-1]])
        model.lm_head = None
        self.model = model

    @staticmethod
    def open(folder: Path, dtype: DTypeLike, quantizing: bool) -> Checkpoint:
        checkpoint = Checkpoint.open(folder, dtype, quantizing)
        checkpoint.settings.require(model_type="qwen3")
        if (layers := len(checkpoint.model.config.layers)) < TAPS[-1]:
            raise checkpoint.settings.error(f"it has {layers} layers, and needs {TAPS[-1]}")
        return checkpoint

    @classmethod
    def read(cls, checkpoint: Checkpoint, scheme: Scheme | None) -> "TextEncoder":
        """Reads the layers that it needs. The later ones and the head stay on the disk."""
        layers = "|".join(map(str, range(TAPS[-1])))
        model = checkpoint.read(scheme, only=rf"(embed_tokens|norm|layers\.({layers}))\.")
        assert isinstance(model, Llama)
        return cls(model)

    def __call__(self, ids: jax.Array, length: ArrayLike) -> jax.Array:
        """Returns `[tokens, 3 * width]`. The ids after the first `length` are padding."""
        positions = jnp.arange(len(ids))
        x = self.model.embed(ids[None], positions)
        step = self.model.make_step(positions, WholeLayout(lengths=jnp.reshape(length, 1)))
        taps = self.model.forward(x, step, taps=TAPS).taps
        if self.ends_with_norm:
            taps[-1] = self.model.norm(taps[-1])
        return jnp.concatenate([tap[0] for tap in taps], axis=1)
