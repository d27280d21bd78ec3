"""The record that every layer receives."""

import collections
import dataclasses

import jax

import pallas_kernels as pk
from models.nn.dropout import NO_DROPOUT, Dropout
from models.text.layouts import AttentionLayout, PagedLayout
from models.text.pictures import PictureTokens
from models.text.rope import RopeConfig


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    """All that a layer knows about the tokens of one forward pass, apart from their values."""

    positions: jax.Array  # [seq] or [batch, seq]
    layout: AttentionLayout
    ropes: collections.OrderedDict[RopeConfig, pk.Rope]  # The tables are made once for all layers.
    dropout: Dropout = NO_DROPOUT
    # Per-layer embeddings, `[batch, seq, layers, width]`. A layer gets its own, without that axis.
    layer_inputs: jax.Array | None = None
    pictures: PictureTokens | None = None  # No layer gets these.

    def at(self, place: int) -> "Step":
        """Returns the same step with independent dropout, for one place in the model."""
        return dataclasses.replace(self, dropout=self.dropout.at(place))

    def of_layer(self, index: int) -> "Step":
        inputs = None if self.layer_inputs is None else self.layer_inputs[:, :, index]
        return dataclasses.replace(self.at(index + 1), layer_inputs=inputs, pictures=None)

    def of_last_tokens(self, x: jax.Array) -> tuple[jax.Array, "Step"]:
        """Keeps only each row's last token, of `x[1, seq, width]` and of this step."""
        assert isinstance(self.layout, PagedLayout)
        tokens = self.layout.last_tokens
        positions, ropes = jax.tree.map(lambda each: each[tokens], (self.positions, self.ropes))
        x, inputs = jax.tree.map(lambda each: each[:, tokens], (x, self.layer_inputs))
        return x, Step(positions, PagedLayout(self.layout.tables), ropes, self.dropout, inputs)
