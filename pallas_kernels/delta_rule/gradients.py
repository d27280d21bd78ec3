"""The gradients of q, of k and of the scalars. Given their states, chunks are independent.

A token plays three roles: its query reads the state, its key reads it to find the error, and its
key writes the error. Each role has the same form. It pairs a row x, whose gradient is wanted, with
a row y of the values' width. It meets the chunk's other tokens in such pairs, and one state:

    d_x = sum over others of (decays * (y @ other_y.T)) @ other_x + gate * (y @ state)

A thread block takes one chunk of one key head, and sums over the value heads that share it.
It reads each operand once.
"""

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.delta_rule.chunks import CHUNK, Chunks, Gates, Scaling
from pallas_kernels.delta_rule.tiles import (
    SQUARE,
    Place,
    decays,
    diagonal,
    inverse_lengths,
    off_diagonal,
)
from pallas_kernels.gpu import mosaic, products
from pallas_kernels.gpu.mosaic import Ref, grid_index, spread, unravel
from pallas_kernels.gpu.sm80.fragments import TALL
from pallas_kernels.gpu.sm80.global_memory import GlobalMatrix
from pallas_kernels.gpu.sm80.shared_memory import Shared
from pallas_kernels.target import Target


class Operands(NamedTuple):
    """Arrays, or their refs."""

    q: Any
    k: Any
    errors: Any
    d_out: Any
    d_v: Any
    states: Any  # Those that enter each chunk.
    d_states: Any  # The gradients of those that leave each chunk.


class _Pair(NamedTuple):
    x: str  # The name of an operand.
    y: str


_QUERY = _Pair("q", "d_out")
_PREDICTION = _Pair("k", "d_v")  # An error subtracts it, and it does not see its own token.
_WRITE = _Pair("k", "errors")


class _Sums(NamedTuple):
    """A role's gradients for each token's scalars, `[chunks, heads, CHUNK]`."""

    of_others: Any  # A reader's is that of its log-decay, and a writer's that of its beta.
    of_gate: Any


def of_keys_and_scalars(
    operands: Operands,
    given: Sequence[jax.Array],
    gates: Gates,
    chunks: Chunks,
    scaling: Scaling,
    target: Target,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the gradients of the `given` q and k, before their scaling, and of the scalars."""
    gradient = functools.partial(_gradient, operands, gates, chunks, scaling=scaling, target=target)
    d_q, [query], own_beta = gradient(given[0], wanted="q")
    d_k, [prediction, write], in_all = gradient(given[1], wanted="k")
    states, d_states = (lax.collapse(x, 2) for x in (operands.states, operands.d_states))
    # Fused with what follows, these would take four times as long.
    d_kept = lax.optimization_barrier((states.astype(jnp.float32) * d_states).sum(axis=2))
    d_after = gates.to_state * write.of_gate
    # Where keys repeat and beta is large, its terms cancel. But they add up to `in_all` over beta.
    is_large = jnp.abs(gates.beta) > 0.5
    by_terms = write.of_others + own_beta + gates.to_end * write.of_gate
    d_beta = jnp.where(is_large, in_all / jnp.where(is_large, gates.beta, 1), by_terms)

    d_sums = query.of_others + prediction.of_others - gates.beta * write.of_others
    d_sums += gates.from_state * (query.of_gate + prediction.of_gate).at[..., -1].add(d_kept)
    d_sums, d_after = lax.optimization_barrier((d_sums[..., None], d_after[..., None]))
    step = jnp.arange(CHUNK, dtype=jnp.int32)
    in_own_sum = jnp.where(step >= chunks.openings[..., None], d_sums, 0)
    d_steps = jnp.where(step <= step[:, None], in_own_sum, d_after).sum(axis=2)
    return d_q, d_k, jnp.stack([chunks.flat(each, len(d_q)) for each in (d_steps, d_beta)])


@functools.partial(jax.jit, static_argnames=("wanted", "scaling", "target"))
def _gradient(
    operands: Operands,
    gates: Gates,
    chunks: Chunks,
    given: jax.Array,
    *,
    wanted: Literal["q", "k"],
    scaling: Scaling,
    target: Target,
) -> tuple[jax.Array, list[_Sums], jax.Array]:
    """Returns the gradient of `given`, its roles' sums, and a part of beta's gradient.

    For q, that part is each token's term with itself. For k, it is `errors @ d_v`.
    """
    _, key_heads, dk = operands.k.shape
    count, heads, dv, _ = operands.states.shape
    group = heads // key_heads
    roles = [_QUERY] if wanted == "q" else [_PREDICTION, _WRITE]
    shape = CHUNK, products.padded(dk, target)
    state_rows = products.padded(dv, target)
    copies = products.copies(target)

    def body(
        operands: Operands,
        gates: Gates,
        log_decay: Ref,
        chunks: Chunks,
        given: Ref,
        result: Ref,
        sums: list[_Sums],
        for_beta: Ref,
        buffers: list[Ref],
    ) -> None:
        chunk, key_head = unravel(grid_index("block"), (count, key_heads))
        q, k, errors, cotangent, state = (Shared(ref, copies) for ref in buffers)
        smem = Operands(q, k, errors, cotangent, cotangent, state, state)

        def fetch(place: Place, *names: str) -> None:
            copies.wait()  # All that is about to be overwritten has been read.
            for name in names:
                source = getattr(operands, name)
                whole = GlobalMatrix(source, (chunk, place.head, 0, 0))
                getattr(smem, name).fetch(whole if source.ndim == 4 else place.rows(source))
            copies.commit()
            copies.wait()

        def meet(own: _Pair, other: _Pair, place: Place, d_x: jax.Array) -> Any:
            """Adds the other tokens' terms to `d_x`, and also returns their sums for `of_others`.

            Those come from float32 products, since the readers' and the writers' mostly cancel.
            A token's term with itself has no decay, so it goes to its beta alone.
            """
            x, y, other_x, other_y = (getattr(smem, name) for name in (*own, *other))
            writes = own == _WRITE
            axis = int(writes)  # That of the readers.
            readers = place.scalars(gates.log_decay, SQUARE, axis)
            weights = decays(place.sees(axis), readers, place.scalars(log_decay, SQUARE, 1 - axis))
            mosaic.keep_order(target)  # This and the next two save registers.
            dots = products.product(y, other_y, dv)
            if own == _PREDICTION:
                for_beta[chunk, place.head] = diagonal(dots)
            weights *= dots
            if _PREDICTION in (own, other):
                weights = -off_diagonal(weights)
            mosaic.keep_order(target)
            with_beta = weights * place.scalars(gates.beta, SQUARE, 1 - axis)
            scores = products.product(x, other_x, dk)
            if own == _QUERY:
                for_beta[chunk, place.head] = diagonal(weights * scores)
            terms = off_diagonal((weights if writes else with_beta) * scores)
            return products.add_product(d_x, with_beta, other_x), terms.sum(axis=1)

        def play(role: _Pair, out: _Sums, place: Place, d_x: jax.Array) -> jax.Array:
            writes = role == _WRITE
            x, y = (getattr(smem, name) for name in role)
            if writes:  # It follows the prediction, whose operands are still there.
                d_x, total = meet(role, _PREDICTION, place, d_x)
                fetch(place, "d_out", "d_states")
                d_x, terms = meet(role, _QUERY, place, d_x)
                total += terms
            else:
                fetch(place, role.y, "errors", "states")
                d_x, total = meet(role, _WRITE, place, d_x)
            mosaic.keep_order(target)
            own_y = y.load(TALL.left, (CHUNK, state_rows), 0, 0)
            through_state = products.add_product(TALL.zeros(*shape), own_y, state)
            through_state = -through_state if role == _PREDICTION else through_state
            own_x = x.load(TALL.left, shape, 0, 0).astype(jnp.float32)
            out.of_others[chunk, place.head] = total
            out.of_gate[chunk, place.head] = (own_x * through_state).sum(axis=1)
            gate = gates.to_state if writes else gates.from_state
            return d_x + place.scalars(gate, shape, 0) * through_state

        def add_head(i: jax.Array, d_x: jax.Array) -> jax.Array:
            for role, out in zip(roles, sums, strict=True):
                d_x = play(role, out, Place.of(chunks, chunk, key_head * group + i), d_x)
            return d_x

        keys = Place.of(chunks, chunk, key_head)
        q.fetch(keys.rows(operands.q))
        k.fetch(keys.rows(operands.k))
        d_x = lax.fori_loop(0, group, add_head, TALL.zeros(*shape))
        if scaling.normalizes:
            x = keys.rows(given).load(shape, TALL.sums, target).astype(jnp.float32)
            x *= (factor := inverse_lengths(x))
            d_x = factor * (d_x - x * spread((x * d_x).sum(axis=1), shape, 0))
        keys.rows(result).store(d_x * scaling.scale if wanted == "q" else d_x, TALL.sums, target)

    shapes = *[(CHUNK, dk)] * 2, *[(CHUNK, dv)] * 2, (state_rows, dk)
    scalars = jax.ShapeDtypeStruct(gates.beta.shape, jnp.float32)
    kernel = mosaic.launch(
        body,
        target,
        name=f"delta_rule_d{wanted}",
        out_type=(
            jax.ShapeDtypeStruct(operands.k.shape, operands.k.dtype),
            [_Sums(scalars, scalars)] * len(roles),
            scalars,
        ),
        grid={"block": count * key_heads},
        scratch={"buffers": [products.buffer(1, *s, operands.k.dtype, target) for s in shapes]},
        detect_races=False,
    )
    # Mosaic would merge two loads of the sums from one operand, and find no layout for both.
    return kernel(operands, gates, gates.log_decay, chunks, given)
