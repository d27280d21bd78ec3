"""A mixture of experts, in the place of a layer's MLP."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_kernels as pk
from models.nn.branch import Branch
from models.nn.dropout import NO_DROPOUT
from models.nn.layers import Init, Matrix, RMSNorm, named, summed_over_devices
from models.nn.linear import Linear
from models.nn.mlp import MLPSpec
from models.nn.split import AxisRun, TensorSplit

type _FusedNorm = tuple[jax.Array, float] | None


class Selection(NamedTuple):
    """DeepSeek-V3's routing, with sigmoids and a stored bias. See `pk.choose_experts`."""

    groups: int
    kept_groups: int
    scale: float


@dataclasses.dataclass(frozen=True)
class ExpertsSpec:
    count: int
    chosen: int  # How many experts each token goes to.
    width: int  # The number of hidden units in each expert.
    activation: pk.Activation = "silu"
    normalize: bool = True  # Whether the chosen experts' shares add up to 1.
    bias: bool = False
    swiglu_limit: float | None = None
    shared: MLPSpec | None = None  # An expert that every token goes to.
    gates_shared: bool = True  # Whether that has a gate of its own.
    selection: Selection | None = None  # Without it, the shares are a softmax.

    @property
    def hidden(self) -> AxisRun:
        return AxisRun("hidden", self.width)

    def build(self, width: int, init: Init) -> "Mixture":
        return Mixture(self, width, init)

    def share(self, devices: int) -> "ExpertsSpec":
        """Returns the spec of one device's share, which has a part of every expert."""
        shared = self.shared and self.shared.share(devices)
        return dataclasses.replace(self, width=self.hidden.share(devices).size, shared=shared)

    def floats_per_token(self, width: int) -> int:
        """Returns a bound on a step's temporaries, in float32s."""
        return self.chosen * (3 * self.width + width)


class Routing(NamedTuple):
    """How a layer shared out its tokens. Each field is `[experts]`, and adds up to 1."""

    load: jax.Array  # The share of all choices.
    preference: jax.Array  # The router's mean probability.

    @property
    def imbalance(self) -> jax.Array:
        """Switch Transformer's balancing loss, which is 1 for even loads."""
        return len(self.load) * (self.load * self.preference).sum()


class Stack(Matrix):
    """One matmul's weights for all experts, laid out as a `Linear`'s, after a first axis."""

    def __init__(
        self, count: int, inputs: int, outputs: int, init: Init, bias: bool, split: TensorSplit
    ) -> None:
        self.count = count
        self.inputs = inputs
        self.outputs = outputs
        self.split = split
        self.weight = init.normal(count, outputs, inputs)
        self.bias = nnx.Param(jnp.zeros((count, outputs), init.dtype)) if bias else None

    def make_dense(self) -> None:
        if self.is_quantized:
            self.weight.set_value(pk.dequantize(self.matrix).mT)


class Router(nnx.Module):
    """Gives each token a logit for each expert. Unlike a `Linear`, it is never quantized."""

    def __init__(self, spec: ExpertsSpec, width: int, init: Init) -> None:
        self.weight = init.normal(spec.count, width)
        self.bias = init.full(spec.count, 0) if spec.bias else None
        if spec.selection:  # It only steers the choice, so it has no gradient.
            self.e_score_correction_bias = nnx.Param(jnp.zeros(spec.count, jnp.float32))

    def __call__(self, x: jax.Array, norm: _FusedNorm) -> jax.Array:
        bias = None if self.bias is None else self.bias[...]
        return pk.matmul(
            x, self.weight[...], bias, transpose_b=True, out_dtype="float32", norm=norm
        )


class Mixture(nnx.Module):
    def __init__(self, spec: ExpertsSpec, width: int, init: Init) -> None:
        first = TensorSplit.outputs(spec.hidden, spec.hidden)
        self.spec = spec
        self.router = Router(spec, width, init)
        self.gate_up = Stack(spec.count, width, first.size, init, spec.bias, first)
        self.down = Stack(
            spec.count, spec.width, width, init, spec.bias, TensorSplit.inputs(spec.hidden)
        )
        if spec.shared:
            self.shared_expert = spec.shared.build(width, init)
        if spec.shared and spec.gates_shared:
            self.shared_expert_gate = Linear(width, 1, init, stays_dense=True)

    def __call__(self, x: jax.Array, branch: Branch) -> tuple[jax.Array, Routing]:
        """Returns the new residual stream, and how the tokens were shared out."""
        assert branch.input_norm and not branch.output_norm
        # Each kernel normalises one token sooner than a launch would.
        if x.size == x.shape[-1] and not (self.spec.shared and self.spec.gates_shared):
            rows = x
            norm = branch.input_norm
        else:
            rows = branch.input_norm(x)
            norm = None
        fused = norm.fused if norm else None
        chosen, shares, routing = self.route(rows, fused)
        residual = None if branch.dropout.rate else x
        skip = self._with_shared(rows, norm, residual) if self.spec.shared else residual
        result = self.mix(rows, chosen, shares, fused, skip)
        return x + branch.dropout(result) if residual is None else result, routing

    def route(self, x: jax.Array, norm: _FusedNorm) -> tuple[jax.Array, jax.Array, Routing]:
        """Returns each token's experts and their shares."""
        spec = self.spec
        logits = self.router(x, norm)
        options: dict[str, Any] = {"normalize": spec.normalize}
        preferences = logits
        if selection := spec.selection:
            groups = selection.groups, selection.kept_groups
            bias = self.router.e_score_correction_bias[...].astype(jnp.float32)
            options |= {"sigmoid": True, "bias": bias, "groups": groups, "scale": selection.scale}
            preferences = jax.nn.log_sigmoid(logits)
        chosen, shares = pk.choose_experts(logits, spec.chosen, **options)
        is_chosen = chosen[..., None] == jnp.arange(spec.count)[None, None, None]
        load = is_chosen.mean(axis=(0, 1, 2), dtype=jnp.float32)
        return chosen, shares, Routing(load, jax.nn.softmax(preferences).mean(axis=(0, 1)))

    def mix(
        self,
        x: jax.Array,
        chosen: jax.Array,
        shares: jax.Array,
        norm: _FusedNorm,
        skip: jax.Array | None = None,
    ) -> jax.Array:
        """Returns the sum of the chosen experts' results, and of any `skip`."""
        stacks = self.gate_up, self.down
        biases: Any = tuple(each.bias[...] for each in stacks if each.bias is not None)
        result = pk.expert_mlp(
            x,
            chosen,
            shares,
            self.gate_up.matrix,
            self.down.matrix,
            self.spec.activation,
            biases=biases or None,
            swiglu_limit=self.spec.swiglu_limit,
            residual=None if self.down.is_partial else skip,
            norm=norm,
        )
        return summed_over_devices(result, skip) if self.down.is_partial else result

    def _with_shared(
        self, x: jax.Array, norm: RMSNorm | None, residual: jax.Array | None
    ) -> jax.Array:
        """Adds the shared expert. Any gate scales the hidden units, which saves a pass."""
        hidden, _ = self.shared_expert.hidden_units(x, Branch(norm, None, NO_DROPOUT))
        if self.spec.gates_shared:
            hidden *= jax.nn.sigmoid(self.shared_expert_gate(x))
        return self.shared_expert.down_proj(hidden, residual=residual)


def stacks(module: nnx.Module) -> dict[str, Stack]:
    return named(module, Stack)
