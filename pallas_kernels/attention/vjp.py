"""Flash attention's custom VJP: what the forward pass saves, and what surrounds the kernels."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.attention import select
from pallas_kernels.attention.dropout import Dropout
from pallas_kernels.attention.mask import Mask
from pallas_kernels.attention.reference import clear_and_rotate, zero_past
from pallas_kernels.attention.tiles import BLOCK_Q
from pallas_kernels.rope import Rope
from pallas_kernels.shapes import pad_to_multiple
from pallas_kernels.target import Target

type _Operands = tuple[jax.Array, jax.Array, jax.Array, Mask, Rope | None, Dropout | None]
type _Saved = tuple[_Operands, jax.Array, jax.Array]


def forward(*operands: Any, scale: float, target: Target) -> tuple[jax.Array, _Saved]:
    out, log_totals = select.attend(*operands, scale=scale, target=target, for_gradient=True)
    return out, (operands, out, log_totals)


@functools.partial(jax.jit, static_argnames=("scale", "deterministic", "target"))
def backward(
    saved: _Saved, d_out: jax.Array, *, scale: float, deterministic: bool, target: Target
) -> tuple[Any, ...]:
    (q, k, v, mask, q_rope, dropout), out, log_totals = saved
    (q, k, v), restore = jax.vjp(functools.partial(clear_and_rotate, mask), q, k, v, q_rope)
    d_out = zero_past(mask.q_lengths, d_out)

    # For each query: its log-sum-exp, where infinity gives padding no
    # weight; and the weighted mean of its weights' cotangents, which is `d_out · out`.
    valid = q.shape[1] if mask.q_lengths is None else mask.q_lengths[:, None, None]
    log_totals = jnp.where(jnp.arange(log_totals.shape[2]) < valid, log_totals, jnp.inf)
    means = (d_out.astype(jnp.float32) * out.astype(jnp.float32)).sum(axis=3).swapaxes(1, 2)
    statistics = log_totals, pad_to_multiple(means, BLOCK_Q)

    operands = q, k, v, d_out, statistics, mask, dropout
    gradients = select.gradients(operands, scale, deterministic, target)
    d_q, d_k, d_v, d_rope = restore(tuple(gradients))
    return d_q, d_k, d_v, None, d_rope, None
