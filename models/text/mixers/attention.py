"""Causal softmax attention, with grouped KV heads."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_kernels as pk
from models.nn.branch import Branch
from models.nn.layers import Init, RMSNorm
from models.nn.linear import Linear, Weight, fusable
from models.nn.split import AxisRun, TensorSplit, shared_heads
from models.text.layouts import QKV
from models.text.rope import RopeConfig
from models.text.state import Paged, SharedWith, State
from models.text.step import Step


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeConfig | None = None
    window: int | None = None
    scale: float | None = None  # Multiplies the scores. The default is `head_dim ** -0.5`.
    softcap: float | None = None
    sinks: bool = False
    qk_norm: Literal["head", "token"] | None = None  # What one norm covers.
    qk_norm_eps: float = 1e-6
    qkv_bias: bool = False
    output_bias: bool = False
    joined: bool = False  # Whether the q, k and v projections are one weight.
    gated: bool = False  # Whether each query is followed by a gate for its head's result.
    # An fp8 cache holds the keys and the values divided by these powers of two.
    cache_scales: tuple[float, float] | None = None
    value_norm: bool = False  # Whether each head's values get an RMSNorm, which has no scale.
    values_from_keys: bool = False  # Whether the keys' projection gives the values too.
    shared_with: int | None = None  # An earlier layer, whose keys and values this one reads.
    # With `(beta, length)`, a query is multiplied by `1 + beta * log(1 + position // length)`.
    query_growth: tuple[float, int] | None = None

    name: ClassVar[str] = "self_attn"

    @property
    def state(self) -> Paged | SharedWith:
        return self.paged if self.shared_with is None else SharedWith(self.shared_with)

    @property
    def paged(self) -> Paged:
        """The state that it reads, whichever layer stores it."""
        return Paged(((self.kv_heads, self.head_dim),) * 2, self.window)

    @property
    def runs(self) -> tuple[AxisRun, AxisRun, AxisRun]:
        """The outputs of the q, k and v projections."""
        keys = AxisRun("kv_heads", self.kv_heads, self.head_dim)
        return AxisRun("heads", self.heads, self.head_dim * (1 + self.gated)), keys, keys

    def build(self, width: int, init: Init) -> "Attention":
        return Attention(self, width, init)

    def share(self, devices: int) -> "AttentionSpec":
        heads, kv_heads = shared_heads(self.heads, self.kv_heads, devices)
        if self.qk_norm == "token":
            raise ValueError("tensor_parallel cannot split a QK-norm that covers all heads")
        return dataclasses.replace(self, heads=heads, kv_heads=kv_heads)

    def flops_per_token(self, context: int) -> int:
        """Counts both matmuls without their mask, as is usual for MFU."""
        return 4 * context * self.heads * self.head_dim

    def attend(
        self, qkv: QKV, step: Step, state: State, sinks: jax.Array | None = None
    ) -> tuple[jax.Array, State]:
        """Returns the heads side by side, `[batch, seq, heads * head_dim]`, and the new state."""
        scale = self.scale or self.head_dim**-0.5
        scales = self.cache_scales if state and state[0].dtype.itemsize == 1 else None
        if scales:
            q, k, v = qkv
            qkv = qkv if k is None else (q, k / scales[0], v / scales[1])
            scale *= scales[0]
        out, state = step.layout.attend(
            qkv, self.paged, state, step.dropout, scale=scale, softcap=self.softcap, sinks=sinks
        )
        out = out * scales[1] if scales else out
        return out.reshape(
            *out.shape[:2], self.heads * self.head_dim
        ), state if self.shared_with is None else ()


class Attention(nnx.Module):
    def __init__(self, spec: AttentionSpec, width: int, init: Init) -> None:
        def projection(*runs: AxisRun) -> Linear:
            split = TensorSplit.outputs(*runs)
            return Linear(width, split.size, init, spec.qkv_bias, split=split)

        self.spec = spec
        queries, keys, values = spec.runs
        if spec.joined:
            self.qkv_proj = projection(queries, keys, values)
        else:
            self.q_proj = projection(queries)
            if spec.shared_with is None:
                self.k_proj = projection(keys)
                self.v_proj = None if spec.values_from_keys else projection(values)
        heads = queries._replace(unit_size=spec.head_dim)
        self.o_proj = Linear(
            heads.size, width, init, spec.output_bias, split=TensorSplit.inputs(heads)
        )
        self.sinks = init.vector(AxisRun("heads", spec.heads), 0) if spec.sinks else None
        if spec.qk_norm:
            per_head = spec.qk_norm == "head"
            self.q_norm = RMSNorm(spec.head_dim if per_head else heads.size, spec.qk_norm_eps, init)
            if spec.shared_with is None:
                self.k_norm = RMSNorm(
                    spec.head_dim if per_head else keys.size, spec.qk_norm_eps, init
                )

    def __call__(
        self, x: jax.Array, branch: Branch, step: Step, state: State
    ) -> tuple[jax.Array, State]:
        spec = self.spec
        rope = step.ropes[spec.rope] if spec.rope else None
        if spec.shared_with is not None:
            q = self.q_proj(x, norm=branch.input_norm).reshape(*x.shape[:2], spec.heads, -1)
            q = pk.rms_norm(q, *self.q_norm.fused, rope=rope)
            heads, state = spec.attend((q, None, None), step, state)
            return branch.end(self.o_proj, heads, x), state
        q, k, v, skip = self._project(x, branch, None if spec.qk_norm else rope)
        if spec.gated:
            assert spec.qk_norm  # Or the projection would have rotated the gates too.
            q, gate = jnp.unstack(q.reshape(*q.shape[:2], spec.heads, 2, spec.head_dim), axis=3)
        if spec.qk_norm:
            assert rope  # One kernel applies both.
            norm = self.q_norm.weight[...], self.k_norm.weight[...], spec.qk_norm_eps
            q, k = pk.rotate_qk(q, k, rope, norm=norm)
        if spec.value_norm:
            v = pk.rms_norm(v, None, spec.qk_norm_eps)
        if spec.query_growth:
            beta, length = spec.query_growth
            growth = 1 + beta * jnp.log1p((jnp.atleast_2d(step.positions) // length).astype(float))
            q *= growth[:, :, None, None].astype(q.dtype)
        sinks = None if self.sinks is None else self.sinks[...]
        heads, state = spec.attend((q, k, v), step, state, sinks)
        if spec.gated:
            heads *= jax.nn.sigmoid(gate).reshape(heads.shape)
        return branch.end(self.o_proj, heads, skip), state

    def _project(self, x: jax.Array, branch: Branch, rope: pk.Rope | None) -> tuple[jax.Array, ...]:
        """Returns q, k and v, and `x` for the skip connection."""
        head_dim = self.spec.head_dim

        def fused(
            layer: Linear, weights: Sequence[Weight], biases: Sequence[jax.Array | None]
        ) -> tuple[jax.Array, ...]:
            norm = branch.fused_norm
            return pk.qkv_projection(
                x, weights, head_dim, biases, rope, norm=norm, keep=True, **layer.fusion(x)
            )

        if not self.spec.joined:
            layers = self.q_proj, self.k_proj, self.v_proj or self.k_proj
            if fusable(*layers):
                weights = [layer.matrix for layer in layers]
                return fused(self.q_proj, weights, [layer.bias_or_none for layer in layers])
            rows, x = branch.normalized(x)
            results = [layer(rows) for layer in layers]
        elif self.qkv_proj.separates_cheaply(x):
            return fused(self.qkv_proj, *self.qkv_proj.separated())
        else:
            joined = self.qkv_proj(x, norm=branch.input_norm)
            results = jnp.split(joined, self.qkv_proj.run_ends, axis=2)
        q, k, v = (y.reshape(*y.shape[:2], y.shape[2] // head_dim, head_dim) for y in results)
        return *(pk.rotate_qk(q, k, rope) if rope else (q, k)), v, x
