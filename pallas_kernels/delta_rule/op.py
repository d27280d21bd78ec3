"""The public gated delta rule: its contracts, argument checks and dispatch."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_kernels.delta_rule import passes, reference
from pallas_kernels.delta_rule.chunks import Chunks, Scaling
from pallas_kernels.delta_rule.reference import QKV
from pallas_kernels.delta_rule.tiles import MAX_HEAD_DIM
from pallas_kernels.dispatch import Implementation, Kernel, bind, dispatch, dtype_obstacle
from pallas_kernels.fallback import warn_once
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.shapes import (
    check_same_float_dtype,
    check_shape,
    checked_integers,
    pad_to_multiple,
)
from pallas_kernels.sharding import devices, over_batch, over_named_axes
from pallas_kernels.state_rows import StateRows, checked_rows

# Its exponential is 0 in float32. Anything lower would only cost the sums their precision.
_LEAST_LOG_DECAY = -128.0
_ALIGNMENT = 8  # The kernels copy 16 bytes at a time.


@standard_promotion()
def gated_delta_rule(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    log_decay: jax.Array,
    beta: jax.Array,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    segment_ids: ArrayLike | None = None,
    initial_state: jax.Array | None = None,
    return_state: bool = False,
    implementation: Implementation = "auto",
) -> Any:
    """The linear attention of Gated DeltaNet. The result has `v`'s shape and dtype.

    Each head has a float32 state S of `[dk, dv]`, and for each token in turn it computes

        S *= exp(log_decay);  S += outer(k, beta * (v - k @ S));  out = scale * q @ S

    Time and memory are linear in the length, and every array has a gradient. The kernels take
    bfloat16 or float16, any length, and head sizes up to 128. Their matmuls round the state to that
    dtype, and sum in float32.

    Args:
      q, k: `[batch, seq, key_heads, dk]`. A key head serves consecutive value heads. The rule is
        stable only while `beta` times a key's squared length is at most 2.
      v: `[batch, seq, value_heads, dv]`.
      log_decay, beta: `[batch, seq, value_heads]`, in any floating-point dtype.
      scale: a Python number; `dk ** -0.5` by default.
      normalize_qk: first divides each query and key by `sqrt(its squared length + 1e-6)`.
      segment_ids: integers `[batch, seq]`. The state starts from zeros wherever the id changes.
      initial_state: `[batch, value_heads, dk, dv]`, for the first segment. By default zeros.
      return_state: the result is then `(out, S)`, with the state after the last token.
    """
    op = "gated_delta_rule"
    _check(op, "batch, seq", q, k, v, log_decay, beta)
    batch, seq, heads, dv = v.shape
    dk = k.shape[3]
    check_shape(op, "initial_state", initial_state, (batch, heads, dk, dv))
    if segment_ids is not None:
        segment_ids = checked_integers(op, "segment_ids", segment_ids, (batch, seq))
    wide = jnp.promote_types(v.dtype, jnp.float32)
    functions = passes.whole, passes.whole_and_save, passes.pulled_back, reference.whole
    whole, save, pull_back, plain = bind({"scaling": _scaling(k, scale, normalize_qk)}, *functions)

    def run(qkv: QKV, gates: tuple[jax.Array, ...], segment_ids: Any, initial_state: Any) -> Any:
        q, k, v = qkv
        batch, _, heads, _ = v.shape
        first = jnp.zeros((batch, heads, dk, dv), wide) if initial_state is None else initial_state
        first = first.astype(wide)
        if not v.size:
            return v, first
        flat = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), (qkv, gates))
        operands = (
            tuple(pad_to_multiple(x, _ALIGNMENT) for x in flat[0]),
            _scalars(flat[1][0], flat[1][1], wide),
            pad_to_multiple(first.mT, _ALIGNMENT, _ALIGNMENT),
            Chunks.of_batch(batch, seq, segment_ids),
        )
        kernel = Kernel(whole, "chunks of 64 tokens", _obstacle(k, v), vjp=(save, pull_back))
        main = {"q": q, "k": k, "v": v}
        out, last = dispatch(op, implementation, kernel, plain, operands, main)
        return out[..., :dv].reshape(v.shape), last[..., :dv, :dk].mT

    def warn(operand: str) -> None:
        warn_once(f"{op} gathers {operand} from all devices. It splits only a batch and key heads")

    head = "." if k.shape[2] % _head_shares(q, k, v, log_decay, beta) else "h"
    layouts = {"qkv": f"b.{head}", "gates": f"b.{head}", "segment_ids": "b"}
    layouts["initial_state"] = f"b{head}"
    operands = (q, k, v), (log_decay, beta), segment_ids, initial_state
    named = dict(zip(layouts, operands, strict=True))
    out, last = over_named_axes(run, named, layouts, (f"b.{head}", f"b{head}"), warn)
    return (out, last) if return_state else out


@standard_promotion()
def cached_gated_delta_rule(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    log_decay: jax.Array,
    beta: jax.Array,
    states: jax.Array,
    rows: StateRows,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    implementation: Implementation = "auto",
) -> tuple[jax.Array, jax.Array]:
    """`gated_delta_rule` from stored states, for any mix of prompts' chunks and decoding rows.

    Returns the result, with zeros for padding, and the new states. Donate the states to `jax.jit`,
    and they are updated in place. All that `rows` holds is data, so it causes no compilation. There
    is no gradient. The kernels take head sizes that are multiples of 8, up to 128.

    Args:
      q, k, v, log_decay, beta: as in `gated_delta_rule`, with one axis of tokens for the first two.
      states: float32 `[slots, value_heads, dv, dk]`, each the transpose of that op's state. Slots
        that no row starts from may hold anything, even NaN.
      rows: each row's tokens and slots.
    """
    op = "cached_gated_delta_rule"
    _check(op, "tokens", q, k, v, log_decay, beta)
    check_shape(op, "states", states, (*states.shape[:1], *v.shape[1:], k.shape[2]))
    if states.dtype != jnp.float32:
        raise TypeError(f"{op}: states must be float32, not {states.dtype}")
    rows = checked_rows(op, rows, len(q), len(states))
    if not (v.size and rows.sources.size):
        return jnp.zeros_like(v), states
    if not len(states):
        raise ValueError(f"{op}: states must have at least one slot")
    obstacle = _obstacle(k, v)
    if odd := [size for size in states.shape[2:] if size % _ALIGNMENT]:
        obstacle = f"the kernel takes head sizes that are multiples of 8, not {odd[0]}"
    design = "one pass over each state" + " and chunks for prompts" * (rows.lengths is not None)
    options = {"scaling": _scaling(k, scale, normalize_qk)}
    cached, plain = bind(options, passes.cached, reference.cached)
    kernel = Kernel(cached, design, obstacle)

    def run(qkv: QKV, log_decay: jax.Array, beta: jax.Array, states: jax.Array, rows: Any) -> Any:
        operands = qkv, _scalars(log_decay, beta, jnp.float32), states, rows
        main = {"q": qkv[0], "states": states}
        return tuple(dispatch(op, implementation, kernel, plain, operands, main))

    return over_batch(op, run, (q, k, v), log_decay, beta, states, rows, batched=[False] * 5)


def _check(op: str, leading: str, q: Any, k: Any, v: Any, log_decay: Any, beta: Any) -> None:
    check_same_float_dtype(op, q=q, k=k, v=v)
    check_same_float_dtype(op, log_decay=log_decay)
    check_same_float_dtype(op, beta=beta)
    if q.ndim != leading.count(",") + 3 or v.shape[:-2] != q.shape[:-2]:
        raise ValueError(
            f"{op}: q must be [{leading}, key_heads, dk] and v [{leading}, value_heads, dv], "
            f"not {q.shape} and {v.shape}"
        )
    check_shape(op, "k", k, q.shape)
    check_shape(op, "log_decay", log_decay, v.shape[:-1])
    check_shape(op, "beta", beta, v.shape[:-1])
    if 0 in k.shape[-2:]:
        raise ValueError(f"{op}: q and k need a head and a size, but are {k.shape}")
    if v.shape[-2] % k.shape[-2]:
        raise ValueError(f"{op}: {v.shape[-2]} value heads are no multiple of {k.shape[-2]}")


def _scaling(k: jax.Array, scale: float | None, normalizes: bool) -> Scaling:
    return Scaling(bool(normalizes), k.shape[-1] ** -0.5 if scale is None else float(scale))


def _scalars(log_decay: jax.Array, beta: jax.Array, dtype: Any) -> jax.Array:
    """Stacks the two, so that XLA computes both in one launch."""
    return jnp.stack([jnp.maximum(log_decay.astype(dtype), _LEAST_LOG_DECAY), beta.astype(dtype)])


def _obstacle(k: jax.Array, v: jax.Array) -> str | None:
    if (size := max(k.shape[-1], v.shape[-1])) > MAX_HEAD_DIM:
        return f"the kernel takes head sizes up to {MAX_HEAD_DIM}, not {size}"
    return dtype_obstacle(v.dtype)


def _head_shares(*arrays: jax.Array) -> int:
    """Returns how many devices share the heads, going by the first array that splits them."""
    shardings = [jax.typeof(x).sharding for x in arrays]
    return next((devices(each.mesh, each.spec[2]) for each in shardings if each.spec[2]), 1)
