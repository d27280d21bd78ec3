"""Chooses each token's experts in one launch: every logit counts those that are ahead of it."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import THREADS, Index, Ref, grid_index
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target

MOST_EXPERTS = 1024
_AT_ONCE = 32  # Loads in flight.


@functools.partial(jax.jit, static_argnames=("k", "normalize", "target"))
def choose(logits: jax.Array, k: int, normalize: bool, target: Target) -> tuple[jax.Array, ...]:
    tokens, experts = logits.shape
    lanes = THREADS if tokens < 4 * target.sms else 8 if experts <= 32 else 32
    lanes = min(lanes, 32) if experts <= 32 else lanes
    tile = Registers(lanes, cdiv(experts, lanes), 1, target)
    one, unrolled = Registers(lanes, 1, 1, target), min(experts, _AT_ONCE)

    def body(logits: Ref, chosen: Ref, shares: Ref) -> None:
        top, own = grid_index("block") * tile.shape[0], tile.iota(1)
        rows = top + tile.iota(0)
        values = tile.load(logits, rows, own, fill=-jnp.inf)
        keys = _ordered(values)

        def count(turn: Index, ranks: jax.Array) -> jax.Array:
            for other in (turn * unrolled + i for i in range(unrolled)):
                theirs = _ordered(one.load(logits, top + one.iota(0), other, fill=-jnp.inf))
                theirs = jnp.concatenate([theirs] * tile.vectors, axis=1)
                # Of equal logits the first wins.
                ranks += jnp.where(theirs + jnp.where(own > other, 1, 0) > keys, 1, 0)
            return ranks

        ranks = lax.fori_loop(0, cdiv(experts, unrolled), count, tile.full(0, jnp.int32))
        weights = jnp.exp(values - tile.per_row(values.max(axis=1)))
        total = (jnp.where(ranks < k, weights, 0) if normalize else weights).sum(axis=1)
        tile.store(chosen, rows, ranks, value=own)  # Ranks from k on are out of bounds.
        tile.store(shares, rows, ranks, value=weights / tile.per_row(total))

    out_type = tuple(jax.ShapeDtypeStruct((tokens, k), t) for t in (jnp.int32, jnp.float32))
    grid = {"block": cdiv(tokens, tile.shape[0])}
    return mosaic.launch(body, target, name="choose_experts", out_type=out_type, grid=grid)(logits)


def _ordered(values: jax.Array) -> jax.Array:
    """Integers in the floats' order. NaN is first, so that every rank is taken exactly once."""
    bits = lax.bitcast_convert_type(values, jnp.int32)
    return jnp.where(values != values, 0x7F800001, jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits))
