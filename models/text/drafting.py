"""A drafting head, as multi-token prediction (MTP) trains it: one more layer, a token ahead.

At each position it takes the model's hidden state and the token that follows, and predicts the
token after that. Its own result can stand in for the hidden state, which drafts a further token.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from models.nn.layers import Init, RMSNorm
from models.nn.linear import Linear
from models.text.config import DecoderConfig
from models.text.stack import DecoderLayer, LayerStack
from models.text.state import State
from models.text.step import Step


class DraftingHead(LayerStack):
    """The `mtp.*` weights of a checkpoint. It shares the model's embedding and `lm_head`."""

    def __init__(self, layer: DecoderLayer, config: DecoderConfig, init: Init) -> None:
        assert config.drafting_head
        self.config = dataclasses.replace(
            config, layers=(config.drafting_head,), drafting_head=None
        )
        self.embedding_norm = RMSNorm(config.width, config.eps, init)
        self.hidden_norm = RMSNorm(config.width, config.eps, init)
        self.fc = Linear(2 * config.width, config.width, init, stays_dense=True)
        self.layers = nnx.List([layer])
        self.norm = RMSNorm(config.width, config.eps, init)
        self.lm_head: Any = nnx.data(None)  # The engine may give it a cheaper copy of that.

    def decoder_layers(self) -> Sequence[DecoderLayer]:
        return self.layers

    def __call__(
        self, embedded: jax.Array, hidden: jax.Array, step: Step, state: State = ()
    ) -> tuple[jax.Array, State]:
        """Returns its output before its final norm, and its new state.

        `embedded` has the next tokens. `hidden` has passed the model's final norm, or this head's.
        Both are `[batch, seq, width]`.
        """
        x = jnp.concatenate([self.embedding_norm(embedded), self.hidden_norm(hidden)], axis=2)
        result = self.forward(self.fc(x), step, [state])
        return result.hidden, result.states[0]
