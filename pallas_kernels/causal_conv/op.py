"""The public causal convolution: its contracts, argument checks and dispatch."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels.activation.reference import Activation, check_activation
from pallas_kernels.causal_conv import kernel, reference
from pallas_kernels.dispatch import Implementation, Kernel, bind, dispatch, dtype_obstacle
from pallas_kernels.fallback import warn_once
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.shapes import check_same_float_dtype, check_shape, checked_integers
from pallas_kernels.sharding import over_batch, over_named_axes
from pallas_kernels.state_rows import StateRows, checked_rows


@standard_promotion()
def causal_conv1d(
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None = None,
    activation: Activation | None = None,
    *,
    segment_ids: ArrayLike | None = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Convolves each channel with its own filter, over each token and those just before it.

    `out[t] = activation(bias + w[-1] * x[t] + w[-2] * x[t - 1] + ...)`, with zeros before the
    start, in `x`'s dtype. The kernel takes bfloat16, float16 or float32, any sizes and up to 8
    taps, and computes in float32.

    Args:
      x: `[batch, seq, channels]`.
      w: `[taps, channels]`.
      bias: `[channels]`.
      activation: as in `matmul`.
      segment_ids: integers `[batch, seq]`. Each run of equal ids is a sequence of its own.
    """
    op = "causal_conv1d"
    _check(op, "batch, seq", x, w, bias, activation)
    if segment_ids is not None:
        segment_ids = checked_integers(op, "segment_ids", segment_ids, x.shape[:2])
    functions = kernel.convolve, kernel.convolve_and_save, kernel.gradients, reference.convolve
    convolve, save, gradients, plain = bind({"activation": activation}, *functions)
    chosen = Kernel(convolve, "one pass", _obstacle(x, w), vjp=(save, gradients))

    def run(x: jax.Array, w: jax.Array, bias: Any, segment_ids: Any) -> jax.Array:
        positions = lax.broadcasted_iota(jnp.int32, x.shape[:2], 1)
        if segment_ids is not None and x.size:
            opens = jnp.pad(segment_ids[:, 1:] != segment_ids[:, :-1], ((0, 0), (1, 0)))
            positions -= lax.cummax(jnp.where(opens, positions, 0), axis=1)
        operands = lax.collapse(x, 0, 2), w, bias, positions.ravel(), None
        [out] = dispatch(op, implementation, chosen, plain, operands, {"x": x, "w": w})
        return out.reshape(x.shape)

    def warn(operand: str) -> None:
        if operand in ("x", "segment_ids"):  # FSDP gathers the weights by design.
            warn_once(f"{op} gathers {operand} from all devices. It cannot split a sequence")

    layouts = {"x": "b.c", "w": ".c", "bias": "c", "segment_ids": "b"}
    named = {"x": x, "w": w, "bias": bias, "segment_ids": segment_ids}
    return over_named_axes(run, named, layouts, "b.c", warn)


@standard_promotion()
def cached_causal_conv1d(
    x: jax.Array,
    w: jax.Array,
    states: jax.Array,
    rows: StateRows,
    bias: jax.Array | None = None,
    activation: Activation | None = None,
    *,
    splits: Sequence[int] | None = None,
    implementation: Implementation = "auto",
) -> tuple[Any, jax.Array]:
    """`causal_conv1d` from stored inputs, for any mix of prompts' chunks and decoding rows.

    Returns the result and the new states. Donate the states to `jax.jit`, and
    they are updated in place. There is no gradient.

    Args:
      x: `[tokens, channels]`.
      states: `[slots, taps - 1, channels]` in `x`'s dtype: a sequence's last inputs, the oldest
        first. Slots that no row starts from may hold anything, even NaN.
      rows: each row's tokens and slots.
      splits: the result is then a tuple, split at these channels as by `jnp.split`, with no copy.
    """
    op = "cached_causal_conv1d"
    _check(op, "tokens", x, w, bias, activation)
    check_same_float_dtype(op, x=x, states=states)
    kept = len(w) - 1
    check_shape(op, "states", states, (*states.shape[:1], kept, x.shape[1]))
    rows = checked_rows(op, rows, len(x), len(states))
    ends = tuple(map(operator.index, splits or ()))
    if ends and not all(a < b for a, b in itertools.pairwise([0, *ends, x.shape[1]])):
        raise ValueError(f"{op}: splits must increase from 1 to {x.shape[1] - 1}, not {ends}")
    cached, plain = bind(
        {"activation": activation, "splits": ends}, kernel.cached, reference.cached
    )
    chosen = Kernel(cached, "one pass, with the states in place", _obstacle(x, w))

    def run(x: jax.Array, w: jax.Array, *others: Any) -> Any:
        main = {"x": x, "w": w}
        runs, states = dispatch(op, implementation, chosen, plain, (x, w, *others), main)
        return runs[0] if splits is None else runs, states

    return over_batch(op, run, x, w, bias, states, rows, batched=[False] * 5)


def _check(op: str, leading: str, x: Any, w: Any, bias: Any, activation: Activation | None) -> None:
    check_same_float_dtype(op, x=x)
    check_same_float_dtype(op, w=w, **{} if bias is None else {"bias": bias})
    if x.ndim != leading.count(",") + 2 or w.shape[1:] != x.shape[-1:] or not len(w):
        raise ValueError(
            f"{op}: x must be [{leading}, channels] and w [taps, channels], with at least one tap, "
            f"not {x.shape} and {w.shape}"
        )
    check_shape(op, "bias", bias, x.shape[-1:])
    check_activation(op, activation, None)


def _obstacle(x: jax.Array, w: jax.Array) -> str | None:
    if len(w) > kernel.MAX_TAPS:
        return f"the kernel takes up to {kernel.MAX_TAPS} taps, not {len(w)}"
    return dtype_obstacle(x.dtype, jnp.float32) or dtype_obstacle(w.dtype, jnp.float32)
