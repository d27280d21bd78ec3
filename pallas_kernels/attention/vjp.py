"""Flash attention's custom VJP: what the forward pass saves, and what surrounds the kernels."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.attention import select
from pallas_kernels.attention.common.online_softmax import LOG2_E
from pallas_kernels.attention.mask import Mask
from pallas_kernels.attention.reference import clear_and_rotate, zero_past
from pallas_kernels.attention.scoring import NO_SCORE, Scoring
from pallas_kernels.attention.sm80 import score_gradient
from pallas_kernels.attention.tiles import BLOCK_Q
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
    """Under jit, the launch for a bias or for slopes is dropped if their gradient is not used."""
    (q, k, v, mask, scoring, q_rope), out, log_totals = saved
    d_out, d_lse = cotangent if return_lse else (cotangent, None)
    (q, k, v), restore = jax.vjp(functools.partial(clear_and_rotate, mask), q, k, v, q_rope)
    d_out = zero_past(mask.q_lengths, d_out)

    # For each query: its log-sum-exp, where infinity gives padding no weight; and the weighted mean
    # of its weights' cotangents, which is `d_out · out`, less the log-sum-exp's own.
    means = (d_out.astype(jnp.float32) * out.astype(jnp.float32)).sum(axis=3)
    means = pad_to_multiple((means if d_lse is None else means - d_lse).swapaxes(1, 2), BLOCK_Q)
    if d_lse is not None:  # The cotangent of a log-sum-exp of -inf is often NaN.
        means = jnp.where(_is_valid(mask, out, log_totals) & (log_totals > NO_SCORE), means, 0)
    log_totals = jnp.where(_is_valid(mask, out, log_totals), log_totals, jnp.inf)

    operands = q, k, v, d_out, (log_totals, means), mask, scoring
    d_q, d_k, d_v, d_rope = restore(tuple(select.gradients(operands, deterministic, target)))
    d_bias, d_slopes = (
        None if x is None else score_gradient.gradient(*operands, of_slopes=of, target=target)
        for x, of in ((scoring.bias, False), (scoring.slopes, True))
    )
    d_sinks = None
    if scoring.sinks is not None:
        d_sinks = -(jnp.exp2(scoring.sinks[:, None] * LOG2_E - log_totals) * means).sum(axis=(0, 2))
    gradients: dict[str, Any] = {
        "bias": d_bias,
        "slopes": d_slopes,
        "sinks": d_sinks,
        "dropout": None,
    }
    return d_q, d_k, d_v, None, dataclasses.replace(scoring, **gradients), d_rope


def _is_valid(mask: Mask, out: jax.Array, log_totals: jax.Array) -> jax.Array:
    """Which of the log-sum-exps belong to queries, and not to padding."""
    count = out.shape[1]
    if mask.q_lengths is not None:
        count = jnp.minimum(mask.q_lengths, count)[:, None, None]  # type: ignore[assignment]
    return jnp.arange(log_totals.shape[2]) < count
