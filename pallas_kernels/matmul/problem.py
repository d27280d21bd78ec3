"""The one form in which every matmul reaches a kernel or the reference."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from pallas_kernels.activation.reference import Activation
from pallas_kernels.rope import Rope


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Output:
    """One result of a matmul, with its epilogue.

    It is `rotate(norm(activation(a @ weights[0] + bias) * (a @ weights[1]) * gate)) + residual`.

    Every part but the first matmul is optional. Inside a kernel the arrays are refs.
    """

    weights: tuple[Any, ...]  # One or two of [batch, K, N], or of `Quantized` [K, N].
    bias: Any = None  # [N]
    residual: Any = None  # [batch, M, N], in the result's dtype.
    rope: Rope | None = None  # Each [M, head_dim / 2].
    activation: Activation | None = jax.tree.static(default=None)
    # For a convolution, whose 16-bit residual is added before the activation instead.
    residual_first: bool = jax.tree.static(default=False)
    # For a gradient: the gate is kept off zero, so that dividing the result by it gives the second
    # matmul, which is then not stored.
    divisible: bool = jax.tree.static(default=False)
    # These have no gradient: see `fused_forward`.
    gate: Any = None  # [N]
    head_scale: Any = None  # [head_dim], of an RMSNorm of each head that RoPE then rotates.
    head_eps: float = jax.tree.static(default=0.0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """Matmuls that share their left operand. Each gives a result `[batch, M, N]`."""

    a: Any  # [batch, M, K]
    outputs: tuple[Output, ...]
    out_dtype: Any = jax.tree.static()
    transpose_a: bool = jax.tree.static(default=False)  # `a` is stored as [batch, K, M].
    transpose_b: bool = jax.tree.static(default=False)  # Weights are stored as [batch, N, K].
    # For the gradient of a single output: its matmuls, bias added, follow it as further results.
    keeps_products: bool = jax.tree.static(default=False)
    fp8: bool = jax.tree.static(default=False)  # The operands are rounded first.
    # `a` is rounded to the weights' 8-bit codes.
    quantizes_a: bool = jax.tree.static(default=False)

    @property
    def batch(self) -> int:
        return self.a.shape[0]

    @property
    def m(self) -> int:
        return self.a.shape[2 if self.transpose_a else 1]

    @property
    def k(self) -> int:
        return self.a.shape[1 if self.transpose_a else 2]

    @property
    def widths(self) -> tuple[int, ...]:
        """Each output's N."""
        return tuple(o.weights[0].shape[-2 if self.transpose_b else -1] for o in self.outputs)

    @property
    def weights_per_output(self) -> int:
        return len(self.outputs[0].weights)

    @property
    def has_residual(self) -> bool:
        return self.outputs[0].residual is not None

    @property
    def is_plain(self) -> bool:
        """Whether this is one matmul of two matrices, with no epilogue."""
        return (
            len(jax.tree.leaves(self)) == 2 and self.batch == 1 and not self.outputs[0].activation
        )

    @property
    def result_widths(self) -> tuple[int, ...]:
        kept = self.weights_per_output - self.outputs[0].divisible if self.keeps_products else 0
        return self.widths * (1 + kept)

    @property
    def head_dim(self) -> int:
        """The size of the heads that RoPE rotates, or 0 without it."""
        return max((2 * o.rope[0].shape[-1] for o in self.outputs if o.rope), default=0)

    def with_weights(self, change: Callable[[Any], Any]) -> "Problem":
        outputs = (
            dataclasses.replace(o, weights=tuple(map(change, o.weights))) for o in self.outputs
        )
        return dataclasses.replace(self, outputs=tuple(outputs))
