"""The gated MLP."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_kernels as pk
from models.nn.branch import Branch
from models.nn.layers import Init
from models.nn.linear import ACTIVATE, Linear, Weight, fusable
from models.nn.split import AxisRun, TensorSplit


@dataclasses.dataclass(frozen=True)
class MLPSpec:
    width: int  # The number of hidden units.
    activation: pk.Activation = "silu"
    bias: bool = False
    joined: bool = False  # Whether the gate and up projections are one weight.

    @property
    def hidden(self) -> AxisRun:
        return AxisRun("hidden", self.width)

    def build(self, width: int, init: Init) -> "MLP":
        return MLP(self, width, init)

    def share(self, devices: int) -> "MLPSpec":
        """Returns the spec of one device's share."""
        return dataclasses.replace(self, width=self.hidden.share(devices).size)

    def floats_per_token(self, width: int) -> int:
        """Returns a bound on a step's temporaries, in float32s."""
        return 3 * self.width + width


class MLP(nnx.Module):
    def __init__(self, spec: MLPSpec, width: int, init: Init) -> None:
        def projection(*runs: AxisRun) -> Linear:
            split = TensorSplit.outputs(*runs)
            return Linear(width, split.size, init, spec.bias, split=split)

        self.spec = spec
        if spec.joined:
            self.gate_up_proj = projection(spec.hidden, spec.hidden)
        else:
            self.gate_proj = projection(spec.hidden)
            self.up_proj = projection(spec.hidden)
        self.down_proj = Linear(
            spec.width, width, init, spec.bias, split=TensorSplit.inputs(spec.hidden)
        )

    def __call__(self, x: jax.Array, branch: Branch) -> tuple[jax.Array, Any]:
        """Returns the new residual stream, and None where a mixture returns its routing."""
        hidden, skip = self.hidden_units(x, branch)
        return branch.end(self.down_proj, hidden, skip), None

    def hidden_units(self, x: jax.Array, branch: Branch) -> tuple[jax.Array, jax.Array]:
        """Returns the hidden units, and `x` for the skip connection."""
        spec = self.spec

        def fused(layer: Linear, gate: Weight, up: Weight) -> tuple[jax.Array, jax.Array]:
            return pk.gated_matmul(
                x, gate, up, spec.activation, norm=branch.fused_norm, keep=True, **layer.fusion(x)
            )

        if not spec.joined:
            if fusable(self.gate_proj, self.up_proj) and not spec.bias:
                return fused(self.gate_proj, self.gate_proj.matrix, self.up_proj.matrix)
            rows, skip = branch.normalized(x)
            return self.gate_proj(rows, spec.activation) * self.up_proj(rows), skip
        if self.gate_up_proj.separates_cheaply(x) and not spec.bias:
            weights, _ = self.gate_up_proj.separated()
            return fused(self.gate_up_proj, *weights)
        both = self.gate_up_proj(x, norm=branch.input_norm)
        if spec.activation == "silu":
            return pk.swiglu(both), x
        gate, up = jnp.split(both, 2, axis=2)
        return ACTIVATE[spec.activation](gate) * up, x
