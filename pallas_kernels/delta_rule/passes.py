"""The kernels' launches for whole sequences, with their custom VJP, and for a step of rows.

q and k are `[tokens, key_heads, dk]`, with the scale already in q. v is `[tokens, heads, dv]`, and
the states are `[slots, heads, dv, dk]`. Both widths are multiples of 8.
"""

from typing import Any

import jax

from pallas_kernels.delta_rule import decode, gradients, scan, within
from pallas_kernels.delta_rule.chunks import Chunks, Gates
from pallas_kernels.delta_rule.reference import QKV
from pallas_kernels.state_rows import StateRows
from pallas_kernels.target import Target


def whole(
    qkv: QKV, gates: Gates, states: jax.Array, chunks: Chunks, *, target: Target
) -> tuple[jax.Array, jax.Array]:
    last, [out], _ = scan.whole(
        _for_scan(qkv, gates, chunks, target), states, chunks, target=target
    )
    return out, last


def whole_and_save(
    qkv: QKV, gates: Gates, states: jax.Array, chunks: Chunks, *, target: Target
) -> tuple[tuple[jax.Array, jax.Array], Any]:
    operands = _for_scan(qkv, gates, chunks, target)
    last, [out, errors], entering = scan.whole(operands, states, chunks, target=target, saves=True)
    return (out, last), (operands._replace(values=None), errors, entering, gates, chunks)


def pulled_back(saved: Any, cotangents: tuple[jax.Array, jax.Array], *, target: Target) -> Any:
    operands, errors, entering, gates, chunks = saved
    d_out, d_last = cotangents
    d_first, [d_v], d_leaving = scan.whole(
        operands._replace(values=d_out), d_last, chunks, target=target, backwards=True, saves=True
    )
    known = gradients.Operands(operands.q, operands.k, errors, d_out, d_v, entering, d_leaving)
    d_q, d_k, d_gates = gradients.of_keys_and_gates(known, gates, chunks, target)
    return (d_q, d_k, d_v), d_gates, d_first, None


def cached(
    qkv: QKV,
    log_decay: jax.Array,
    beta: jax.Array,
    states: jax.Array,
    rows: StateRows,
    *,
    target: Target,
) -> tuple[jax.Array, jax.Array]:
    out, states = decode.step(qkv, log_decay, beta, states, rows, target=target)
    if rows.lengths is None:
        return out, states
    chunks = Chunks.of_rows(rows, len(out))
    operands = _for_scan(qkv, Gates.of(chunks, log_decay, beta), chunks, target)
    return scan.cached(operands, out, states, chunks, rows, target=target)


def _for_scan(qkv: QKV, gates: Gates, chunks: Chunks, target: Target) -> scan.Operands:
    inverse, scores = within.matrices(*qkv[:2], gates, chunks, target=target)
    return scan.Operands(*qkv, inverse, scores, gates.from_state, gates.to_state)
