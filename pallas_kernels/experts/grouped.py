"""A layer of experts as two grouped GEMMs, with its VJP.

The backward pass keeps only the gate and what it multiplies. A share's gradient is a dot product
either after the second GEMM or before it, and before it the rows are narrower and already there.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.experts.combine import combine
from pallas_kernels.experts.order import Order, order_of
from pallas_kernels.experts.reference import Layer
from pallas_kernels.grouped.problem import Grouped
from pallas_kernels.grouped.select import input_gradient, solve, weight_gradient
from pallas_kernels.target import Target

type _Saved = tuple[Layer, Order, list[jax.Array]]


def run(layer: Layer, target: Target) -> jax.Array:
    return forward(layer, target, keeps=False)[0]


@functools.partial(jax.jit, static_argnames=("target", "keeps"))
def forward(layer: Layer, target: Target, keeps: bool = True) -> tuple[jax.Array, _Saved]:
    order = order_of(layer.chosen, layer.experts)
    common = order.ends, layer.x.dtype, not layer.is_packed
    fused: dict[str, Any] = {"gate": layer.gate, "bias": layer.bias, "keeps": keeps}
    hidden, *kept = solve(Grouped(layer.x, layer.gate_up, *common, order.tokens, **fused), target)
    [rows] = solve(Grouped(hidden, layer.down, *common), target)
    result = combine(rows, order.places, layer.shares, layer.residual, target)
    return result, (layer, order, kept)


@functools.partial(jax.jit, static_argnames="target")
def backward(saved: _Saved, cotangent: jax.Array, target: Target) -> tuple[Layer]:
    (layer, order, kept), dtype = saved, cotangent.dtype
    ends = order.ends
    d_layer: Any = dict.fromkeys(("chosen", "gate_up", "down", "bias"))

    def in_order(x: jax.Array) -> jax.Array:
        return combine(x, order.tokens[:, None], None, None, target)

    d_rows = in_order(cotangent)
    d_hidden = input_gradient(d_rows, layer.down, True, ends, False, target).astype(jnp.float32)
    shares = layer.shares.ravel()[order.choices][:, None]
    gate = functools.partial(layer.gate, in_kernel=False)
    hidden, through_gate = jax.vjp(gate, *(each.astype(jnp.float32) for each in kept))
    d_shares = (d_hidden * hidden).sum(axis=1).at[order.places].get(mode="fill", fill_value=0)
    d_both = jnp.concatenate([each.astype(dtype) for each in through_gate(d_hidden * shares)], 1)

    if not layer.is_packed:
        d_layer["down"] = weight_gradient(d_rows, (hidden * shares).astype(dtype), ends, target)
        d_layer["gate_up"] = weight_gradient(d_both, in_order(layer.x), ends, target)
    if layer.bias is not None:
        sums = weight_gradient(jnp.ones((len(d_both), 8), dtype), d_both, ends, target)
        d_layer["bias"] = sums[:, 0].astype(layer.bias.dtype)
    d_x = input_gradient(d_both, layer.gate_up, True, ends, False, target)
    d_x = combine(d_x, order.places, None, None, target)
    d_residual = None if layer.residual is None else cotangent
    return (dataclasses.replace(layer, x=d_x, shares=d_shares, residual=d_residual, **d_layer),)
