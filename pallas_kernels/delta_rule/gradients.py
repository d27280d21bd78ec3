"""The gradients of q, of k and of the gates. Given each chunk's states, chunks are independent.

A token plays three roles: its query reads the state, its key reads it to find the error, and its
key writes the error. Each role has the same form. It pairs a row x, whose gradient is wanted, with
a row y of the values' width. It meets the chunk's other tokens in such pairs, and one state:

    d_x = sum over others of (decays * (y @ other_y.T)) @ other_x + gate * (y @ state)

A thread block takes one chunk of one key head, and sums over the value heads that share it.
It reads each operand once.
"""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.delta_rule.chunks import CHUNK, Chunks, Gates
from pallas_kernels.delta_rule.tiles import SQUARE, Place, off_diagonal
from pallas_kernels.gpu import mosaic, products
from pallas_kernels.gpu.mosaic import Ref, grid_index, unravel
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


def of_keys_and_gates(
    operands: Operands, gates: Gates, chunks: Chunks, target: Target
) -> tuple[jax.Array, jax.Array, Gates]:
    """Returns the gradients of q, of k and of the gates."""
    d_q, [query], [own_beta] = _gradient(operands, gates, chunks, wanted="q", target=target)
    d_k, [prediction, write], _ = _gradient(operands, gates, chunks, wanted="k", target=target)
    d_kept = _dots(*(lax.collapse(x, 2) for x in (operands.states, operands.d_states)))
    # Where keys repeat and beta is large, its terms cancel. But they add up to `errors @ d_v` over
    # beta, less the state's term.
    in_all = chunks.gathered(_dots(operands.errors, operands.d_v))
    is_large = jnp.abs(gates.beta) > 0.5
    at_once = (in_all - gates.to_state * write.of_gate) / jnp.where(is_large, gates.beta, 1)
    d_gates = Gates(
        log_decay=query.of_others + prediction.of_others - gates.beta * write.of_others,
        beta=jnp.where(is_large, at_once, write.of_others + own_beta),
        from_state=(query.of_gate + prediction.of_gate).at[..., -1].add(d_kept),
        to_state=write.of_gate,
    )
    return d_q, d_k, d_gates


def _dots(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns the rows' dot products. Fused with what follows, they take four times as long."""
    return lax.optimization_barrier((a.astype(jnp.float32) * b).sum(axis=-1))


@functools.partial(jax.jit, static_argnames=("wanted", "target"))
def _gradient(
    operands: Operands, gates: Gates, chunks: Chunks, *, wanted: Literal["q", "k"], target: Target
) -> tuple[jax.Array, list[_Sums], list[jax.Array]]:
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
        log_decay: tuple[Ref, Ref],
        chunks: Chunks,
        result: Ref,
        sums: list[_Sums],
        own_betas: list[Ref],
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
            weights = place.decays(log_decay, int(writes))
            mosaic.keep_order(target)  # This and the next two save registers.
            weights *= products.product(y, other_y, dv)
            if _PREDICTION in (own, other):
                weights = -off_diagonal(weights)
            mosaic.keep_order(target)
            with_beta = weights * place.scalars(gates.beta, SQUARE, int(not writes))
            scores = products.product(x, other_x, dk)
            for ref in own_betas:
                terms = weights * scores
                ref[chunk, place.head] = (terms - off_diagonal(terms)).sum(axis=1)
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
        keys.rows(result).store(d_x, TALL.sums, target)

    shapes = *[(CHUNK, dk)] * 2, *[(CHUNK, dv)] * 2, (state_rows, dk)
    scalars = jax.ShapeDtypeStruct(gates.beta.shape, jnp.float32)
    kernel = mosaic.launch(
        body,
        target,
        name=f"delta_rule_d{wanted}",
        out_type=(
            jax.ShapeDtypeStruct(operands.k.shape, operands.k.dtype),
            [_Sums(scalars, scalars)] * len(roles),
            [scalars] * (wanted == "q"),
        ),
        grid={"block": count * key_heads},
        scratch={"buffers": [products.buffer(1, *s, operands.k.dtype, target) for s in shapes]},
        detect_races=False,
    )
    return kernel(operands, gates, (gates.log_decay, gates.log_decay), chunks)
