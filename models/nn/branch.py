"""What surrounds the mixer or the MLP of a decoder layer."""

from typing import NamedTuple

import jax

from models.nn.dropout import Dropout
from models.nn.layers import RMSNorm
from models.nn.linear import Linear


class Branch(NamedTuple):
    """A residual branch's norms and dropout.

    The module inside the branch applies them, so that its first matmul can normalise its own input
    and its last can add the residual.
    """

    input_norm: RMSNorm | None
    output_norm: RMSNorm | None
    dropout: Dropout

    def end(self, last: Linear, hidden: jax.Array, skip: jax.Array) -> jax.Array:
        """Applies the branch's last matmul, and adds the result to the residual stream."""
        if self.output_norm:
            return self.dropout.branch(self.output_norm, last(hidden), skip)
        return self.dropout.branch(last, hidden, skip)

    def normalized(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the branch's input and `x`, for matmuls that cannot apply the norm themselves."""
        return self.input_norm.keeping(x) if self.input_norm else (x, x)

    @property
    def fused_norm(self) -> tuple[jax.Array, float] | None:
        """The `norm=` of a matmul that normalises its own input."""
        return self.input_norm.fused if self.input_norm else None
