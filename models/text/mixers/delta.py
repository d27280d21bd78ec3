"""Gated DeltaNet: a short convolution, the gated delta rule, and a gated norm for each head."""

import dataclasses
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_kernels as pk
from models.nn.branch import Branch
from models.nn.layers import Init, RMSNorm
from models.nn.linear import Linear, fusable
from models.nn.split import AxisRun, TensorSplit, shared_heads
from models.text.layouts import QKV, PagedLayout, WholeLayout
from models.text.state import PerSlot, State
from models.text.step import Step

_FEW_TOKENS = 256  # With more, the gates' narrow tiles could cost their matmul another wave.


@dataclasses.dataclass(frozen=True)
class DeltaSpec:
    heads: int  # Each has values and a state of its own.
    key_heads: int
    key_dim: int
    value_dim: int
    taps: int = 4
    activation: pk.Activation = "silu"  # It follows the convolution.
    eps: float = 1e-6

    name: ClassVar[str] = "linear_attn"
    rope: ClassVar[None] = None

    @property
    def state(self) -> PerSlot:
        last_inputs = self.taps - 1, sum(run.size for run in self.runs)
        return PerSlot((last_inputs, (self.heads, self.value_dim, self.key_dim)), (None, "float32"))

    @property
    def runs(self) -> tuple[AxisRun, AxisRun, AxisRun]:
        """The channels of q, k and v."""
        keys = AxisRun("kv_heads", self.key_heads, self.key_dim)
        return keys, keys, AxisRun("heads", self.heads, self.value_dim)

    def build(self, width: int, init: Init) -> "DeltaNet":
        return DeltaNet(self, width, init)

    def share(self, devices: int) -> "DeltaSpec":
        heads, key_heads = shared_heads(self.heads, self.key_heads, devices)
        return dataclasses.replace(self, heads=heads, key_heads=key_heads)

    def flops_per_token(self, context: int) -> int:
        """Counts the state's three products: with the key, with the query, and its update."""
        return 6 * self.heads * self.key_dim * self.value_dim


class _Filters(nnx.Module):
    """A filter for each channel, as PyTorch's Conv1d stores them: `[channels, 1, taps]`."""

    def __init__(self, spec: DeltaSpec, init: Init) -> None:
        shape = sum(run.size for run in spec.runs), 1, spec.taps
        limit = spec.taps**-0.5
        self.weight = nnx.Param(init.rngs.uniform(shape, init.dtype, -limit, limit), runs=spec.runs)


class DeltaNet(nnx.Module):
    def __init__(self, spec: DeltaSpec, width: int, init: Init) -> None:
        def projection(*runs: AxisRun, stays_dense: bool = False) -> Linear:
            split = TensorSplit.outputs(*runs)
            return Linear(width, split.size, init, split=split, stays_dense=stays_dense)

        def per_head(low: float, high: float) -> nnx.Param:
            values = init.rngs.uniform((spec.heads,), jnp.float32, math.log(low), math.log(high))
            return nnx.Param(values, runs=(heads,))

        self.spec = spec
        heads = AxisRun("heads", spec.heads)
        values = spec.runs[2]
        self.in_proj_qkv = projection(*spec.runs)
        self.in_proj_z = projection(values)
        self.in_proj_b = projection(heads, stays_dense=True)
        self.in_proj_a = projection(heads, stays_dense=True)
        self.conv1d = _Filters(spec, init)
        # A new model's heads remember for 1 to 1,000 tokens. Both stay in float32.
        self.A_log = per_head(1, 16)
        self.dt_bias = per_head(0.001, 0.1)
        self.norm = RMSNorm(spec.value_dim, spec.eps, init)
        self.out_proj = Linear(values.size, width, init, split=TensorSplit.inputs(values))

    def __call__(
        self, x: jax.Array, branch: Branch, step: Step, state: State
    ) -> tuple[jax.Array, State]:
        rows, skip = branch.normalized(x)
        channels = self.in_proj_qkv(rows)
        gate, log_decay, beta = self._gates(rows)
        filters = self.conv1d.weight[...][:, 0].T
        activation = self.spec.activation
        match step.layout:
            case WholeLayout(segment_ids=ids):
                qkv = self._heads(
                    pk.causal_conv1d(channels, filters, None, activation, segment_ids=ids)
                )
                out = pk.gated_delta_rule(*qkv, log_decay, beta, normalize_qk=True, segment_ids=ids)
            case PagedLayout(slots=pk.StateRows() as slots):
                channels, log_decay, beta = (
                    jax.lax.collapse(each, 0, 2) for each in (channels, log_decay, beta)
                )
                channels, inputs = pk.cached_causal_conv1d(
                    channels, filters, state[0], slots, activation=activation
                )
                out, matrices = pk.cached_gated_delta_rule(
                    *self._heads(channels), log_decay, beta, state[1], slots, normalize_qk=True
                )
                state = inputs, matrices
            case _:
                raise TypeError(f"a recurrent layer cannot run in a {type(step.layout).__name__}")
        hidden = pk.swiglu(gate, self.norm(out).reshape(gate.shape))
        return branch.end(self.out_proj, hidden, skip), state

    def _gates(self, rows: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the gate of each token's result, and in float32 its log-decay and beta."""
        layers = self.in_proj_z, self.in_proj_a, self.in_proj_b
        if rows[..., 0].size <= _FEW_TOKENS and fusable(*layers) and not self.in_proj_z.fp8:
            weights = [layer.matrix for layer in layers]
            parts = pk.qkv_projection(rows, weights, self.spec.heads, **layers[0].fusion(rows))
            gate, a, b = (jax.lax.collapse(part, 2) for part in parts)
        else:
            gate, a, b = (layer(rows) for layer in layers)
        rate, bias = (p[...].astype(jnp.float32)[None, None] for p in (self.A_log, self.dt_bias))
        steps = jax.nn.softplus(a.astype(jnp.float32) + bias)
        return gate, -jnp.exp(rate) * steps, jax.nn.sigmoid(b.astype(jnp.float32))

    def _heads(self, channels: jax.Array) -> QKV:
        parts = jnp.split(channels, self.in_proj_qkv.run_ends, axis=-1)
        q, k, v = (
            part.reshape(*part.shape[:-1], run.units, run.unit_size)
            for part, run in zip(parts, self.spec.runs, strict=True)
        )
        return q, k, v
