"""The gated delta rule in plain XLA. Operands are as in `passes.py`.

Like the kernels, it rounds each matmul's operands to the inputs' dtype, and sums in float32.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.delta_rule.chunks import (
    CHUNK,
    EPS,
    Chunks,
    Gates,
    Scaling,
    chunks_before_snapshots,
    decodes,
)
from pallas_kernels.sharding import varying_like
from pallas_kernels.state_rows import StateRows, first_tokens, read_slots, write_slots

type QKV = tuple[jax.Array, jax.Array, jax.Array]


@functools.partial(jax.jit, static_argnames="scaling")
def whole(
    qkv: QKV, scalars: jax.Array, states: jax.Array, chunks: Chunks, *, scaling: Scaling
) -> tuple[jax.Array, jax.Array]:
    batch = len(states)
    in_chunks = tuple(map(chunks.gathered, _scaled(qkv, scaling)))
    operands = in_chunks, Gates.of(chunks, scalars), chunks.openings
    by_turn = jax.tree.map(lambda x: x.reshape(batch, -1, *x.shape[1:]).swapaxes(0, 1), operands)
    # The backward pass then keeps one state for each chunk, and nothing else.
    visit = jax.checkpoint(jax.vmap(_chunk), prevent_cse=False)
    states, out = lax.scan(visit, varying_like(states, operands), by_turn)
    return chunks.flat(lax.collapse(out.swapaxes(0, 1), 0, 2), len(qkv[2])), states


@functools.partial(jax.jit, static_argnames="scaling")
def cached(
    qkv: QKV, scalars: jax.Array, states: jax.Array, rows: StateRows, *, scaling: Scaling
) -> tuple[jax.Array, jax.Array]:
    qkv = _scaled(qkv, scaling)
    is_decoding = decodes(rows)
    tokens = jnp.where(is_decoding, first_tokens(rows), -1)
    inputs = (read_slots(x, tokens) for x in (*qkv, *scalars))
    new, results = _token(read_slots(states, jnp.where(is_decoding, rows.sources, -1)), *inputs)
    states = write_slots(states, jnp.where(is_decoding, rows.targets, -1), new)
    out = write_slots(jnp.zeros_like(qkv[2]), tokens, results)
    if rows.lengths is None:
        return out, states

    chunks = Chunks.of_rows(rows, len(out))
    gates = Gates.of(chunks, scalars)
    places = chunks.tokens()
    before_snapshots = chunks_before_snapshots(rows)

    def visit(index: jax.Array, carry: Any) -> Any:
        out, states, state = carry
        row = (chunks.firsts + chunks.counts <= index).sum()
        done = index + 1 - chunks.firsts[row]
        state = jnp.where(done == 1, read_slots(states, rows.sources[row]), state)
        own = jax.tree.map(lambda x: read_slots(x, places[index]).swapaxes(0, 1), qkv)
        own_gates = jax.tree.map(lambda x: x[index], gates)
        state, result = _chunk(state, (own, own_gates, chunks.openings[index]))
        snapshot = jnp.where(done == before_snapshots[row], rows.snapshots[row], -1)
        target = jnp.where(done == chunks.counts[row], rows.targets[row], -1)
        states = write_slots(write_slots(states, snapshot, state), target, state)
        return write_slots(out, places[index], result.swapaxes(0, 1)), states, state

    carry = varying_like((out, states, jnp.zeros_like(states[0])), (qkv, gates))
    return lax.fori_loop(0, chunks.counts.sum(), visit, carry)[:2]


def _scaled(qkv: QKV, scaling: Scaling) -> QKV:
    def times(x: jax.Array, factor: float) -> jax.Array:
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        if scaling.normalizes:
            wide *= lax.rsqrt((wide * wide).sum(axis=-1, keepdims=True) + EPS)
        return (wide * factor).astype(x.dtype)

    q, k, v = qkv
    return times(q, scaling.scale), times(k, 1), v


def _token(
    state: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, log_decay: Any, beta: Any
) -> tuple[jax.Array, jax.Array]:
    q, k = (jnp.repeat(x, v.shape[1] // x.shape[1], axis=1)[:, :, None] for x in (q, k))
    state *= jnp.exp(log_decay)[..., None, None]
    error = v - (state * k).sum(axis=3)
    state += (beta[..., None] * error)[..., None] * k
    return state, (state * q).sum(axis=3).astype(v.dtype)


def _chunk(state: jax.Array, operands: tuple[QKV, Gates, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Takes one chunk, with the heads first, and returns the new state and the result."""
    (q, k, v), gates, openings = operands
    q, k = (jnp.repeat(x, len(v) // len(x), axis=0) for x in (q, k))

    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = (x.astype(v.dtype) for x in (a, b))
        if jax.default_backend() == "cpu":  # There JAX 0.11 lacks some matmuls in bfloat16.
            a, b = (x.astype(state.dtype) for x in (a, b))
        return jnp.matmul(a, b, preferred_element_type=state.dtype)

    between = gates.log_decay[:, :, None] - gates.log_decay[:, None]
    between = jnp.tril(between, -1)  # Or the diagonal's two gradients would drown the others.
    index = jnp.arange(CHUNK, dtype=jnp.int32)
    sees = (index <= index[:, None]) & (index >= openings[..., None])
    decays = jnp.exp(jnp.where(sees, between, -jnp.inf)) * gates.beta[:, None]
    system = jnp.tril(decays * product(k, k.mT), -1)
    identity = varying_like(jnp.broadcast_to(jnp.eye(CHUNK, dtype=state.dtype), system.shape), k)
    inverse = lax.linalg.triangular_solve(
        system, identity, left_side=True, lower=True, unit_diagonal=True
    )
    from_state = gates.from_state[..., None]
    errors = product(inverse, v - from_state * product(k, state.mT))
    out = from_state * product(q, state.mT) + product(decays * product(q, k.mT), errors)
    state = from_state[:, -1:] * state + product((gates.to_state[..., None] * errors).mT, k)
    return state, out.astype(v.dtype)
