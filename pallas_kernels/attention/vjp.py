"""Flash attention's custom VJP: what the forward pass saves, and what surrounds the kernels."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.attention import reference, select
from pallas_kernels.attention.common.online_softmax import LOG2_E
from pallas_kernels.attention.mask import Mask
from pallas_kernels.attention.reference import clear_and_rotate, zero_past
from pallas_kernels.attention.scoring import NO_SCORE, Scoring
from pallas_kernels.attention.sm80 import score_gradient
from pallas_kernels.attention.tiles import BLOCK_Q, MAX_SUMS, portable_backward_bytes
from pallas_kernels.fallback import warn_once
from pallas_kernels.rope import Rope
from pallas_kernels.shapes import pad_to_multiple
from pallas_kernels.target import Target

type _Operands = tuple[jax.Array, jax.Array, jax.Array, Mask, Scoring, Rope | None]
type _Saved = tuple[_Operands, jax.Array, jax.Array]


def attend(*operands: Any, return_lse: bool, target: Target) -> Any:
    if return_lse:
        return forward(*operands, return_lse=True, target=target)[0]
    return select.attend(*operands, target=target)[0]


def forward(*operands: Any, return_lse: bool, target: Target) -> tuple[Any, _Saved]:
    out, log_totals = select.attend(*operands, target=target, with_totals=True)
    saved = operands, out, log_totals
    if not return_lse:
        return out, saved
    counts = _is_valid(operands[3], out, log_totals) & (log_totals > NO_SCORE)
    lse = jnp.where(counts, log_totals / LOG2_E, -jnp.inf)
    return (out, lse[..., : out.shape[1]].swapaxes(1, 2)), saved


@functools.partial(jax.jit, static_argnames=("return_lse", "deterministic", "target"))
def backward(
    saved: _Saved, cotangent: Any, *, return_lse: bool, deterministic: bool, target: Target
) -> tuple[Any, ...]:
    """Returns every gradient. Under jit, the launch for an unused bias or slope one is dropped."""
    (q, k, v, mask, scoring, q_rope), out, log_totals = saved
    head_dim = max(k.shape[3], v.shape[3])
    if target.portable and head_dim > MAX_SUMS and portable_backward_bytes(head_dim) > target.smem:
        warn_once(
            f"the gradient of flash_attention runs through XLA: heads of {head_dim} need more than "
            f"this GPU's {target.smem // 1024} KiB of shared memory"
        )
        plain = functools.partial(reference.attend, return_lse=return_lse)
        return jax.vjp(plain, *saved[0])[1](cotangent)
    d_out = cotangent[0] if return_lse else cotangent
    d_lse = jnp.float32(0)
    (q, k, v), restore = jax.vjp(functools.partial(clear_and_rotate, mask), q, k, v, q_rope)
    d_out = zero_past(mask.q_lengths, d_out)

    # For each query: its log-sum-exp, where infinity gives padding no weight; and the weighted mean
    # of its weights' cotangents, which is `d_out · out`, less the log-sum-exp's own.
    means = (d_out.astype(jnp.float32) * out.astype(jnp.float32)).sum(axis=3)
    means = pad_to_multiple(means.swapaxes(1, 2), BLOCK_Q)
    valid = _is_valid(mask, out, log_totals)
    if return_lse:  # The cotangent of a log-sum-exp of -inf is often NaN.
        d_lse = pad_to_multiple(cotangent[1].swapaxes(1, 2), BLOCK_Q)
        d_lse = jnp.where(valid & (log_totals > NO_SCORE), d_lse, 0)
        means -= d_lse
    log_totals = jnp.where(valid, log_totals, jnp.inf)

    operands = q, k, v, d_out, (log_totals, means), mask, scoring
    d_q, d_k, d_v, d_rope = restore(tuple(select.gradients(operands, deterministic, target)))
    d_scoring: dict[str, Any] = dict.fromkeys(("bias", "slopes", "sinks", "dropout"))
    of_sinks = jnp.zeros_like(means)  # Each query's cotangent of its sink's score.
    if scoring.sinks is not None:
        of_sinks = -jnp.exp2(scoring.sinks[:, None] * LOG2_E - log_totals) * means
        d_scoring["sinks"] = of_sinks.sum(axis=(0, 2))
    if scoring.bias is not None:
        d_scoring["bias"] = score_gradient.of_bias(operands, target)
    if scoring.slopes is not None:
        row_sums = (d_lse - of_sinks)[..., : q.shape[1]]
        d_scoring["slopes"] = score_gradient.of_slopes(operands, row_sums, target)
    return d_q, d_k, d_v, None, dataclasses.replace(scoring, **d_scoring), d_rope


def _is_valid(mask: Mask, out: jax.Array, log_totals: jax.Array) -> jax.Array:
    """Says which of the log-sum-exps belong to queries, and not to padding."""
    count = out.shape[1]
    if mask.q_lengths is not None:
        count = jnp.minimum(mask.q_lengths, count)[:, None, None]  # type: ignore[assignment]
    return jnp.arange(log_totals.shape[2]) < count
