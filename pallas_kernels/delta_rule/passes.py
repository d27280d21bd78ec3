"""The kernels' launches for whole sequences, with their custom VJP, and for a step of rows.

q and k are `[tokens, key_heads, dk]`, and v is `[tokens, heads, dv]`. Both widths are multiples of
8. The scalars are log-decays and betas, `[2, tokens, heads]`, and the states are
`[slots, heads, dv, dk]`.
"""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.delta_rule import decode, gradients, scan, within
from pallas_kernels.delta_rule.chunks import Chunks, Gates, Scaling
from pallas_kernels.delta_rule.reference import QKV
from pallas_kernels.state_rows import StateRows
from pallas_kernels.target import Target


def whole(
    qkv: QKV,
    scalars: jax.Array,
    states: jax.Array,
    chunks: Chunks,
    *,
    scaling: Scaling,
    target: Target,
) -> tuple[jax.Array, jax.Array]:
    operands, _ = _for_scan(qkv, scalars, chunks, scaling, target)
    last, [out], _ = scan.whole(operands, states, chunks, target=target)
    return out, last


def whole_and_save(
    qkv: QKV,
    scalars: jax.Array,
    states: jax.Array,
    chunks: Chunks,
    *,
    scaling: Scaling,
    target: Target,
) -> tuple[tuple[jax.Array, jax.Array], Any]:
    operands, gates = _for_scan(qkv, scalars, chunks, scaling, target)
    last, [out, errors], entering = scan.whole(operands, states, chunks, target=target, saves=True)
    return (out, last), (qkv[:2], operands._replace(values=None), errors, entering, gates, chunks)


def pulled_back(
    saved: Any, cotangents: tuple[jax.Array, jax.Array], *, scaling: Scaling, target: Target
) -> Any:
    given, operands, errors, entering, gates, chunks = saved
    d_out, d_last = cotangents
    d_first, [d_v], d_leaving = scan.whole(
        operands._replace(values=d_out), d_last, chunks, target=target, backwards=True, saves=True
    )
    known = gradients.Operands(operands.q, operands.k, errors, d_out, d_v, entering, d_leaving)
    *d_qk, d_scalars = gradients.of_keys_and_scalars(known, given, gates, chunks, scaling, target)
    return (*d_qk, d_v), d_scalars, d_first, None


def cached(
    qkv: QKV,
    scalars: jax.Array,
    states: jax.Array,
    rows: StateRows,
    *,
    scaling: Scaling,
    target: Target,
) -> tuple[jax.Array, jax.Array]:
    out, states = decode.step(qkv, scalars, states, rows, scaling=scaling, target=target)
    if rows.lengths is None:
        return out, states
    chunks = Chunks.of_rows(rows, len(out))
    operands, _ = _for_scan(qkv, scalars, chunks, scaling, target)
    out, states = scan.cached(operands, out, states, chunks, rows, target=target)
    is_written = jnp.arange(len(out))[:, None, None] < rows.lengths.sum()
    return jnp.where(is_written, out, 0), states


def _for_scan(
    qkv: QKV, scalars: jax.Array, chunks: Chunks, scaling: Scaling, target: Target
) -> tuple[scan.Operands, Gates]:
    prepared = within.prepared(qkv[:2], scalars, chunks, scaling=scaling, target=target)
    (q, k), (inverse, scores), gates = prepared
    return scan.Operands(q, k, qkv[2], inverse, scores, gates.from_state, gates.to_state), gates
