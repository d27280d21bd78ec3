"""Gated DeltaNet: a short convolution, the gated delta rule, and a gated norm for each head."""

import dataclasses
import math
from collections.abc import Sequence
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
        channels, gate, a, b, skip = self._project(x, branch)
        rate, bias = (p[...].astype(jnp.float32)[None, None] for p in (self.A_log, self.dt_bias))
        log_decay = -jnp.exp(rate) * jax.nn.softplus(a.astype(jnp.float32) + bias)
        beta = jax.nn.sigmoid(b.astype(jnp.float32))
        filters = self.conv1d.weight[...][:, 0].T
        activation = self.spec.activation
        ends = self.in_proj_qkv.run_ends
        match step.layout:
            case WholeLayout(segment_ids=ids):
                channels = pk.causal_conv1d(channels, filters, None, activation, segment_ids=ids)
                qkv = self._heads(jnp.split(channels, ends, axis=2))
                out = pk.gated_delta_rule(*qkv, log_decay, beta, normalize_qk=True, segment_ids=ids)
            case PagedLayout(slots=pk.StateRows() as slots):
                channels, log_decay, beta = (
                    jax.lax.collapse(each, 0, 2) for each in (channels, log_decay, beta)
                )
                runs, inputs = pk.cached_causal_conv1d(
                    channels, filters, state[0], slots, activation=activation, splits=ends
                )
                out, matrices = pk.cached_gated_delta_rule(
                    *self._heads(runs), log_decay, beta, state[1], slots, normalize_qk=True
                )
                state = inputs, matrices
            case _:
                raise TypeError(f"a recurrent layer cannot run in a {type(step.layout).__name__}")
        return branch.end(self.out_proj, self._gated(out, gate), skip), state

    def _project(self, x: jax.Array, branch: Branch) -> Sequence[jax.Array]:
        """Returns the four projections, and `x` for the skip connection."""
        layers = self.in_proj_qkv, self.in_proj_z, self.in_proj_a, self.in_proj_b
        if not fusable(*layers) or self.in_proj_z.fp8:
            rows, skip = branch.normalized(x)
            return *(layer(rows) for layer in layers), skip
        options = {"norm": branch.fused_norm, "keep": True, **layers[0].fusion(x)}
        *results, skip = pk.qkv_projection(x, [layer.matrix for layer in layers], 1, **options)
        return *(each[..., 0] for each in results), skip

    def _gated(self, heads: jax.Array, gate: jax.Array) -> jax.Array:
        """Normalizes each head and gates it. XLA does both in one pass, where our ops take two."""
        scale, eps = self.norm.fused
        x, z = (each.reshape(*gate.shape[:2], self.spec.heads, -1) for each in (heads, gate))
        x, z, scale = (each.astype(jnp.float32) for each in (x, z, scale[None, None, None]))
        x *= jax.lax.rsqrt((x * x).mean(axis=3, keepdims=True) + eps)
        return (x * scale * jax.nn.silu(z)).astype(gate.dtype).reshape(gate.shape)

    def _heads(self, runs: Sequence[jax.Array]) -> QKV:
        q, k, v = (
            each.reshape(*each.shape[:-1], run.units, run.unit_size)
            for each, run in zip(runs, self.spec.runs, strict=True)
        )
        return q, k, v
