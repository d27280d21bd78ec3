"""The operands of a layer of experts, and the layer in plain XLA."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.grouped.gate import Gate
from pallas_kernels.quant.quantized import Quantized
from pallas_kernels.quant.reference import dequantize
from pallas_kernels.sharding import varying_like


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    """The operands of `expert_mlp`. Inside a kernel the arrays are refs."""

    x: Any  # [tokens, width]
    chosen: Any  # [tokens, k]
    shares: Any  # Like `chosen`, in float32.
    gate_up: Any
    down: Any
    bias: Any  # The bias of `gate_up`.
    residual: Any
    gate: Gate = jax.tree.static()

    @property
    def is_packed(self) -> bool:
        return isinstance(self.down, Quantized)

    @property
    def experts(self) -> int:
        return self.down.shape[0]

    @property
    def hidden(self) -> int:
        return self.down.shape[1 if self.is_packed else 2]


@jax.jit
def mix(layer: Layer) -> jax.Array:
    """Runs the layer. Each chosen expert multiplies all tokens, so this suits few of either."""
    x = layer.x
    wide = jnp.promote_types(x.dtype, jnp.float32)

    def times(rows: jax.Array, stack: Any, expert: jax.Array) -> jax.Array:
        w = jax.tree.map(lambda part: part[expert], stack)
        w = lax.stop_gradient(dequantize(w)) if layer.is_packed else w.T
        return jnp.matmul(rows, w, preferred_element_type=wide).astype(x.dtype).astype(wide)

    def add(total: jax.Array, expert: jax.Array) -> jax.Array:
        own = layer.chosen == expert
        is_used = own.any(axis=1, keepdims=True)
        both = times(jnp.where(is_used, x, 0), layer.gate_up, expert)
        both += 0 if layer.bias is None else layer.bias[expert]
        hidden = layer.gate(*jnp.split(both, 2, axis=1), in_kernel=False).astype(x.dtype)
        share = jnp.where(own, layer.shares, 0).sum(axis=1, keepdims=True)
        return total + jnp.where(is_used, share * times(hidden, layer.down, expert), 0)

    @jax.checkpoint
    def step(total: jax.Array, expert: jax.Array) -> tuple[jax.Array, None]:
        return lax.cond((layer.chosen == expert).any(), add, lambda t, _: t, total, expert), None

    start = jnp.zeros_like(x, wide) if layer.residual is None else layer.residual.astype(wide)
    return lax.scan(step, varying_like(start, layer), jnp.arange(layer.experts))[0].astype(x.dtype)


class Rule(NamedTuple):
    """The static options of `choose_experts`."""

    k: int
    normalize: bool
    sigmoid: bool
    groups: int
    kept_groups: int
    scale: float


def choose(logits: jax.Array, bias: jax.Array | None, rule: Rule) -> tuple[jax.Array, jax.Array]:
    keys = jax.nn.sigmoid(logits) if rule.sigmoid else logits
    keys = lax.stop_gradient(keys if bias is None else keys + bias)
    if rule.kept_groups < rule.groups:
        grouped = keys.reshape(len(keys), rule.groups, -1)
        kept = lax.top_k(lax.top_k(grouped, 2)[0].sum(axis=2), rule.kept_groups)[1]
        is_kept = (kept[:, :, None] == jnp.arange(rule.groups)).any(axis=1)
        keys = jnp.where(is_kept[:, :, None], grouped, -jnp.inf).reshape(keys.shape)
    chosen = lax.top_k(keys, rule.k)[1]
    is_chosen = chosen[:, :, None] == jnp.arange(logits.shape[1])
    if rule.sigmoid:
        logs = jax.nn.log_sigmoid(logits)
    else:
        logs = logits if rule.normalize else jax.nn.log_softmax(logits)
    taken = jnp.where(is_chosen, logs[:, None], 0).sum(axis=2)
    return chosen, rule.scale * (jax.nn.softmax(taken) if rule.normalize else jnp.exp(taken))
