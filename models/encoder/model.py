"""A transformer with its pooling and stages, from packed tokens to a vector for each text."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from models.encoder.bert import Bert
from models.encoder.stages import Dense, Normalize, Pooled, Pooling, Stage
from models.text.base import LanguageModel
from models.text.layouts import WholeLayout, segment_positions


class PackedTexts(NamedTuple):
    """Texts that lie end to end in rows. Each array is integers `[rows, length]`."""

    tokens: jax.Array
    types: jax.Array
    # Text i has 2 * i, where the texts count up through the rows. Padding after it has 2 * i + 1.
    segment_ids: jax.Array
    is_pooled: jax.Array


class EncoderModel(nnx.Module):
    def __init__(
        self, transformer: Bert | LanguageModel, pooling: Pooling, stages: Iterable[Stage]
    ) -> None:
        self.transformer = transformer
        self.pooling = pooling
        self.stages = nnx.List(stages)

    @property
    def width(self) -> int:
        """The size of a result."""
        sizes = [stage.linear.outputs for stage in self.stages if isinstance(stage, Dense)]
        return sizes[-1] if sizes else len(self.pooling.modes) * self.transformer.config.width

    @property
    def normalizes(self) -> bool:
        return len(self.stages) > 0 and isinstance(self.stages[-1], Normalize)

    def __call__(self, packed: PackedTexts, texts: int) -> jax.Array:
        """Returns float32 `[texts, width]`. `texts` may be more than the rows hold."""
        model = self.transformer
        positions, lengths = segment_positions(packed.segment_ids)
        if isinstance(model, Bert):
            hidden = model(packed.tokens, packed.types, packed.segment_ids)
        else:
            within = jnp.minimum(positions, model.context - 1)  # Only padding lies past it.
            step = model.make_step(within, WholeLayout(packed.segment_ids), lengths)
            x, step = model.start(packed.tokens, step)
            norm, _ = model.head()
            hidden = norm(model.forward(x, step).hidden)
        tokens = Pooled(
            packed.segment_ids.ravel() // 2, positions.ravel(), packed.is_pooled.ravel() != 0
        )
        vectors = self.pooling(hidden.reshape(-1, hidden.shape[2]), tokens, texts)
        for stage in self.stages:
            vectors = stage(vectors)
        return vectors
