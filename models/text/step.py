"""The record that every layer receives."""

import collections
import dataclasses

import jax

import pallas_kernels as pk
from models.nn.dropout import NO_DROPOUT, Dropout
from models.text.layouts import AttentionLayout
from models.text.rope import RopeConfig


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    """All that a layer knows about the tokens of one forward pass, apart from their values."""

    positions: jax.Array  # [seq] or [batch, seq]
    layout: AttentionLayout
    ropes: collections.OrderedDict[RopeConfig, pk.Rope]  # The tables are made once for all layers.
    dropout: Dropout = jax.tree.static(default=NO_DROPOUT)

    def at(self, place: int) -> "Step":
        """Returns the same step with independent dropout, for one place in the model."""
        return dataclasses.replace(self, dropout=self.dropout.at(place))
