"""What happens to attention's scores, apart from masking."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.attention.dropout import Dropout

NO_SCORE = -1e30  # Finite, so that a row whose keys are all masked never computes inf - inf.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scoring:
    """A score is `softcap * tanh(scale * q·k / softcap) + bias - slope * |distance|`.

    In a kernel the arrays are refs.
    """

    scale: float = jax.tree.static()
    softcap: float | None = jax.tree.static(default=None)
    bias: Any = None  # [batch, heads, q_len, kv_len], where any of them may be 1.
    slopes: Any = None  # float32 [heads]
    sinks: Any = None  # float32 [heads]: one more score in each row's softmax, with no value.
    dropout: Dropout | None = None

    @property
    def is_crowded(self) -> bool:
        """Whether a bias or dropout needs registers beside each score."""
        return self.dropout is not None or self.bias is not None

    def scores(self, products: jax.Array, distances: jax.Array) -> jax.Array:
        """Computes the scores in XLA, from `q·k` as `[batch, kv_heads, group, q_len, kv_len]`."""
        scores = self.scale * products
        heads = products.shape[1:3]
        if self.softcap is not None:
            scores = self.softcap * jnp.tanh(scores / self.softcap)
        if (bias := self.bias) is not None:
            shape = len(bias), *(heads if bias.shape[1] > 1 else (1, 1)), *bias.shape[2:]
            scores += bias.reshape(shape).astype(scores.dtype)
        if self.slopes is not None:
            scores -= self.slopes.reshape(1, *heads, 1, 1) * jnp.abs(distances)
        return scores

    def sink_scores(self, kv_heads: int) -> jax.Array | float:
        """Returns the sinks in a shape that broadcasts against `scores`."""
        return -jnp.inf if self.sinks is None else self.sinks.reshape(1, kv_heads, -1, 1, 1)
