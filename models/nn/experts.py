"""A mixture of experts, in the place of a layer's MLP."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_kernels as pk
from models.nn.layers import Init, Matrix, RMSNorm, named, summed_over_devices


@dataclasses.dataclass(frozen=True)
class ExpertsConfig:
    count: int
    chosen: int  # For each token.
    width: int  # Of each one's MLP.
    normalize: bool = True  # The chosen ones' shares add up to 1.
    bias: bool = False
    swiglu_limit: float | None = None
    dense_layers: tuple[int, ...] = ()  # These have a plain MLP.


class Routing(NamedTuple):
    """Each is `[experts]`, and adds up to 1."""

    load: jax.Array  # The share of all choices.
    preference: jax.Array  # The router's mean probability.

    @property
    def imbalance(self) -> jax.Array:
        """Switch Transformer's balancing loss, which is 1 for even loads."""
        return len(self.load) * (self.load * self.preference).sum()


class Stack(Matrix):
    """One matmul's weights for all experts, laid out as a `Linear`'s, after a first axis."""

    def __init__(self, count: int, inputs: int, outputs: int, init: Init, bias: bool) -> None:
        self.count, self.inputs, self.outputs = count, inputs, outputs
        self.weight = init.normal(count, outputs, inputs)
        self.bias = nnx.Param(jnp.zeros((count, outputs), init.dtype)) if bias else None

    def make_dense(self) -> None:
        if self.is_quantized:
            self.weight.set_value(pk.dequantize(self.matrix).mT)


class Router(nnx.Module):
    """It is no `Linear`, since it is never quantized or adapted."""

    def __init__(self, width: int, config: ExpertsConfig, init: Init) -> None:
        self.weight = init.normal(config.count, width)
        self.bias = init.full(config.count, 0) if config.bias else None

    def __call__(self, x: jax.Array, norm: Any) -> jax.Array:
        bias = None if self.bias is None else self.bias[...]
        return pk.matmul(
            x, self.weight[...], bias, transpose_b=True, out_dtype="float32", norm=norm
        )


class Mixture(nnx.Module):
    def __init__(
        self, width: int, config: ExpertsConfig, activation: pk.Activation, init: Init
    ) -> None:
        self.config, self.activation = config, activation
        self.router = Router(width, config, init)
        self.gate_up = Stack(config.count, width, 2 * config.width, init, config.bias)
        self.down = Stack(config.count, config.width, width, init, config.bias)
        self.is_partial = False  # Other devices have the rest of each expert's width.

    def __call__(
        self, x: jax.Array, norm: RMSNorm, residual: jax.Array | None
    ) -> tuple[jax.Array, Routing]:
        config, stacks = self.config, (self.gate_up, self.down)
        # For one token, each kernel normalises it sooner than a launch of the norm would.
        rows, fused = (x, norm.fused) if x.size == x.shape[-1] else (norm(x), None)
        logits = self.router(rows, fused)
        chosen, shares = pk.choose_experts(logits, config.chosen, normalize=config.normalize)
        biases: Any = tuple(each.bias[...] for each in stacks if each.bias is not None)
        result = pk.expert_mlp(
            rows,
            chosen,
            shares,
            self.gate_up.matrix,
            self.down.matrix,
            self.activation,
            biases=biases or None,
            swiglu_limit=config.swiglu_limit,
            residual=None if self.is_partial else residual,
            norm=fused,
        )
        if self.is_partial:
            result = summed_over_devices(result, residual)
        is_chosen = chosen[..., None] == jnp.arange(config.count)[None, None, None]
        load = is_chosen.mean(axis=(0, 1, 2), dtype=jnp.float32)
        return result, Routing(load, jax.nn.softmax(logits).mean(axis=(0, 1)))


def stacks(module: nnx.Module) -> dict[str, Stack]:
    return named(module, Stack)
