"""A layer of experts as two grouped GEMMs, with its VJP.

The second GEMM's rows are not kept. A share's gradient is a dot product either after that GEMM or
before it, and before it the rows are narrower.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.experts import gate_gradient
from pallas_kernels.experts.combine import combine, spread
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
    halves = keeps * (1 if layer.gate.divides(layer.x.dtype) else 2)
    fused: dict[str, Any] = {"gate": layer.gate, "bias": layer.bias, "keeps": halves}
    kept = solve(Grouped(layer.x, layer.gate_up, *common, order.tokens, **fused), target)
    [rows] = solve(Grouped(kept[0], layer.down, *common), target)
    result = combine(rows, order.places, layer.shares, layer.residual, target)
    return result, (layer, order, kept)


@functools.partial(jax.jit, static_argnames="target")
def backward(saved: _Saved, cotangent: jax.Array, target: Target) -> tuple[Layer]:
    layer, order, kept = saved
    dtype = cotangent.dtype
    ends = order.ends
    d_layer: Any = dict.fromkeys(("chosen", "gate_up", "down", "bias"))

    shares = layer.shares.ravel()[order.choices]

    # The barriers let only one array of wide rows, which has each token k times, exist at a time.
    if not layer.is_packed:
        d_rows = spread(cotangent, order.places, layer.shares, target)
        d_down = weight_gradient(d_rows, kept[0], ends, target)
        d_layer["down"], ends = lax.optimization_barrier((d_down, ends))
    d_hidden = input_gradient(cotangent, layer.down, True, ends, target, rows=order.tokens)
    d_both, d_shares = gate_gradient.pull_back(d_hidden, kept, shares, layer.gate, target)
    d_shares = d_shares.at[order.places].get(mode="fill", fill_value=0)
    d_rows = input_gradient(d_both, layer.gate_up, True, ends, target)
    d_x = combine(d_rows, order.places, None, None, target)
    if not layer.is_packed:
        d_x, places = lax.optimization_barrier((d_x, order.places))
        rows = spread(layer.x, places, None, target)
        d_layer["gate_up"] = weight_gradient(d_both, rows, ends, target)
    if layer.bias is not None:
        sums = weight_gradient(jnp.ones((len(d_both), 8), dtype), d_both, ends, target)
        d_layer["bias"] = sums[:, 0].astype(layer.bias.dtype)
    d_residual = None if layer.residual is None else cotangent
    return (dataclasses.replace(layer, x=d_x, shares=d_shares, residual=d_residual, **d_layer),)
