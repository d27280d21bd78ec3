"""`choose_experts` and `expert_mlp`: their contracts, argument checks and dispatch."""

import dataclasses
import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_kernels.activation.reference import Activation, check_activation
from pallas_kernels.dispatch import Implementation, Kernel, bind, dispatch, dtype_obstacle
from pallas_kernels.experts import gemv, grouped, reference, router
from pallas_kernels.experts.reference import Layer
from pallas_kernels.grouped.gate import Gate
from pallas_kernels.norm.op import rms_norm
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.quant.quantized import Quantized
from pallas_kernels.shapes import check_pair, check_same_float_dtype, check_shape, checked_integers
from pallas_kernels.sharding import over_batch
from pallas_kernels.target import Target


@standard_promotion()
def choose_experts(
    logits: jax.Array,
    k: int,
    *,
    normalize: bool = True,
    sigmoid: bool = False,
    bias: jax.Array | None = None,
    groups: tuple[int, int] = (1, 1),
    scale: float = 1.0,
    implementation: Implementation = "auto",
) -> tuple[jax.Array, jax.Array]:
    """Returns each token's `k` best experts in order, int32 `[..., k]`, and their float32 shares.

    Of equal scores the first wins. Nothing is sorted. The kernel takes up to 1024 experts.

    Args:
      logits: `[..., experts]`, from the router.
      normalize: the chosen experts' shares add up to `scale`. Otherwise a softmax is over all.
      sigmoid: an expert's score and its share are the sigmoid of its logit, as in DeepSeek-V3.
        Otherwise its score is its logit, and the shares are a softmax.
      bias: `[experts]`, added to the scores. It steers the choice alone, and has no gradient.
      groups: `(count, kept)`. The experts form `count` equal runs, and are chosen from the `kept`
        ones whose two best scores add up to the most.
      scale: a Python number, which multiplies the shares.
    """
    op = "choose_experts"
    check_same_float_dtype(op, logits=logits)
    if not logits.ndim or not 0 < (k := operator.index(k)) <= logits.shape[-1]:
        raise ValueError(f"{op}: k must be 1 to the number of experts, not {k} of {logits.shape}")
    experts = logits.shape[-1]
    check_shape(op, "bias", bias, (experts,))
    check_pair(op, "groups", groups, "(count, kept)")
    count, kept = map(operator.index, groups)
    size = experts // max(count, 1)
    if not 0 < kept <= count or experts % count or kept * size < k or size < 1 + (kept < count):
        raise ValueError(
            f"{op}: {kept} of {count} equal groups of {experts} cannot give {k} experts"
        )
    rule = reference.Rule(k, bool(normalize), bool(sigmoid), count, kept, float(scale))
    run, plain = bind({"rule": rule}, router.choose, reference.choose)

    def forward(logits: jax.Array, bias: Any, target: Target) -> Any:
        chosen, shares = run(logits, bias, target=target)
        return (chosen, shares), (logits, chosen, shares)

    def backward(saved: Any, cotangents: Any, target: Target) -> Any:
        logits, chosen, shares = saved
        columns = jnp.arange(experts)
        parts = cotangents[1] * shares  # The cotangents of the shares' logarithms.
        total = parts.sum(axis=1, keepdims=True)
        own = parts - total * shares / scale if normalize else parts
        d_logs = sum(jnp.where(chosen[:, j, None] == columns, own[:, j, None], 0) for j in range(k))
        if sigmoid:
            return d_logs * jax.nn.sigmoid(-logits), None
        return d_logs if normalize else d_logs - total * jax.nn.softmax(logits), None

    def choose(logits: jax.Array, bias: Any) -> Any:
        many = experts > router.MOST_EXPERTS
        obstacle = f"the kernel takes up to {router.MOST_EXPERTS} experts" if many else None
        kernel = Kernel(run, "rows in registers", obstacle, vjp=(forward, backward))
        operands = jax.tree.map(
            lambda x: x.astype(jnp.float32), (logits.reshape(-1, experts), bias)
        )
        results = dispatch(op, implementation, kernel, plain, operands, {"logits": logits})
        return tuple(each.reshape(*logits.shape[:-1], k) for each in results)

    return over_batch(op, choose, logits, bias, batched=(logits.ndim > 1, False))


@standard_promotion()
def expert_mlp(
    x: jax.Array,
    chosen: ArrayLike,
    shares: jax.Array,
    gate_up: jax.Array | Quantized,
    down: jax.Array | Quantized,
    activation: Activation = "silu",
    *,
    biases: tuple[jax.Array, jax.Array] | None = None,
    swiglu_limit: float | None = None,
    residual: jax.Array | None = None,
    norm: tuple[jax.Array, float] | None = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Sums each token's chosen gated MLPs, weighted by their shares; returns an array like `x`.

    No token is dropped, and the result and gradients are the same on every run. Sums are in
    float32. The kernel takes bfloat16 and float16, and widths that are multiples of 8.

    Args:
      x: `[..., width]`.
      chosen, shares: `[..., k]`, as `choose_experts` gives them. An id out of range adds nothing.
      gate_up: `[experts, 2 * hidden, width]`, with the gate's rows first, as transformers has it.
      down: `[experts, width, hidden]`. Both may be `Quantized` instead, with their last two axes
        the other way round, and then have no gradient.
      biases: `[experts, 2 * hidden]` and `[experts, width]`.
      swiglu_limit: gives gpt-oss's gate, `g * sigmoid(1.702 * g) * (u + 1)`, where `g` is clamped
        from above at this limit, and `u` from both sides.
      residual: like `x`, and added to the result.
      norm: `(scale, eps)`, for the experts to take `rms_norm(x, scale, eps)`.
    """
    op = "expert_mlp"
    shares = jnp.asarray(shares)
    check_activation(op, activation)
    if swiglu_limit is not None and not (activation == "silu" and 0 < swiglu_limit < math.inf):
        raise ValueError(f"{op}: swiglu_limit must be positive and go with silu")
    experts, hidden = _checked_weights(op, x, gate_up, down)
    if shares.ndim != x.ndim or shares.shape[:-1] != x.shape[:-1]:
        raise ValueError(f"{op}: shares must be [..., k] for x {x.shape}, not {shares.shape}")
    chosen = checked_integers(op, "chosen", chosen, shares.shape)
    check_shape(op, "residual", residual, x.shape)
    check_same_float_dtype(op, x=x, residual=x if residual is None else residual)
    if norm is not None:
        check_pair(op, "norm", norm, "(scale, eps)")
        check_shape(op, "norm's scale", norm[0], x.shape[-1:])
    if biases is not None:
        check_pair(op, "biases", biases, "(of gate_up, of down)")
        for bias, size in zip(biases, (2 * hidden, x.shape[-1]), strict=True):
            check_shape(op, "each of biases", bias, (experts, size))
    gate = Gate(activation, swiglu_limit)
    scale, eps = norm or (None, 0)

    def mix(tokens: Any, gate_up: Any, down: Any, biases: Any, scale: Any) -> jax.Array:
        shape = tokens[0].shape
        count = math.prod(tokens[0].shape[:-1])
        x, chosen, shares, residual = jax.tree.map(lambda t: t.reshape(count, t.shape[-1]), tokens)
        shares = shares.astype(jnp.float32)
        bias = None
        if biases:
            bias = biases[0]
            residual = _with_bias(residual, chosen, shares, biases[1], x.dtype)
        layer = Layer(x, chosen, shares, gate_up, down, bias, residual, gate)
        return _dispatched(op, implementation, layer, scale, eps).reshape(shape)

    operands = (x, chosen, shares, residual), gate_up, down, biases, scale
    return over_batch(op, mix, *operands, batched=(x.ndim > 1, False, False, False, False))


def _checked_weights(op: str, x: jax.Array, gate_up: Any, down: Any) -> tuple[int, int]:
    """Returns the number of experts, and their hidden width."""
    check_same_float_dtype(op, x=x, gate_up=gate_up, down=down)
    axes = {w.axis if isinstance(w, Quantized) else None for w in (gate_up, down)}
    if axes not in ({None}, {-2}):
        raise TypeError(f"{op}: gate_up and down must both be dense, or quantized with axis=-2")
    if not x.ndim or down.ndim != 3 or not down.size:
        raise ValueError(f"{op}: x must be [..., width], and down a stack, not {down.shape}")
    is_dense = None in axes
    width = x.shape[-1]
    experts = down.shape[0]
    hidden = down.shape[2 if is_dense else 1]
    for name, w, k, n in ("down", down, hidden, width), ("gate_up", gate_up, width, 2 * hidden):
        check_shape(op, name, w, (experts, n, k) if is_dense else (experts, k, n))
    return experts, hidden


def _with_bias(residual: Any, chosen: jax.Array, shares: jax.Array, bias: Any, dtype: Any) -> Any:
    """Adds the second matmul's biases, weighted by their shares, to the residual."""
    is_chosen = chosen[:, :, None] == jnp.arange(len(bias))
    every_share = jnp.where(is_chosen, shares[:, :, None], 0).sum(axis=1)
    total = (every_share[:, :, None] * bias).sum(axis=1)
    return (total if residual is None else total + residual).astype(dtype)


def _dispatched(
    op: str, implementation: Implementation, layer: Layer, scale: Any, eps: float
) -> jax.Array:
    named = {"x": layer.x, "chosen": layer.chosen, "down": layer.down}
    obstacle = dtype_obstacle(layer.x.dtype)
    if layer.hidden % 8 or layer.x.shape[1] % 8:
        obstacle = f"the kernel takes widths that are multiples of 8, not {layer.down.shape[1:]}"

    def normalized(layer: Layer, scale: Any, implementation: Implementation) -> Layer:
        if scale is None:
            return layer
        rows = rms_norm(layer.x, scale, eps, implementation=implementation)
        return dataclasses.replace(layer, x=rows)

    def by_groups(layer: Layer, scale: Any, implementation: Implementation) -> jax.Array:
        design = "grouped weight-only mma GEMMs" if layer.is_packed else "grouped GEMMs"
        kernel = Kernel(grouped.run, design, obstacle, vjp=(grouped.forward, grouped.backward))
        operands = (normalized(layer, scale, implementation),)
        return dispatch(op, implementation, kernel, reference.mix, operands, named)

    if obstacle or not gemv.suits(layer):
        return by_groups(layer, scale, implementation)

    def run(layer: Layer, scale: Any, target: Target) -> jax.Array:
        return gemv.solve(layer, *jax.tree.leaves(scale), eps=eps, target=target)

    def forward(layer: Layer, scale: Any, target: Target) -> Any:
        kernels: Implementation = "interpret" if target.interpret else "pallas"
        return jax.vjp(functools.partial(by_groups, implementation=kernels), layer, scale)

    def plain(layer: Layer, scale: Any) -> jax.Array:
        return reference.mix(normalized(layer, scale, "xla"))

    vjp = forward, lambda pull_back, cotangent, target: pull_back(cotangent)
    kernel = Kernel(run, "GEMVs of the chosen experts", vjp=vjp)
    return dispatch(op, implementation, kernel, plain, (layer, scale), named)
