"""Chooses each token's experts in one launch, by taking the largest logit k times."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Index, Ref, grid_index
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target

MOST_EXPERTS = 1024
_TAKEN = -(2**31)  # Sorts before every float.


@functools.partial(jax.jit, static_argnames=("k", "normalize", "target"))
def choose(logits: jax.Array, k: int, normalize: bool, target: Target) -> tuple[jax.Array, ...]:
    tokens, experts = logits.shape
    lanes = 8 if experts <= 32 or (tokens > 1024 and experts <= 128) else 32
    tile = Registers(lanes, cdiv(experts, lanes), 1, target)

    def body(logits: Ref, chosen: Ref, shares: Ref) -> None:
        top = grid_index("block") * tile.shape[0]
        own = tile.iota(1)
        rows = top + tile.iota(0)
        values = tile.load(logits, rows, own, fill=-jnp.inf)

        def take(rank: Index, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            keys, ranks = state
            largest = keys == tile.per_row(keys.max(axis=1))
            first = -own == tile.per_row(jnp.where(largest, -own, _TAKEN).max(axis=1))
            return jnp.where(first, _TAKEN, keys), jnp.where(first, rank, ranks)

        _, ranks = lax.fori_loop(0, k, take, (_ordered(values), tile.full(k, jnp.int32)))
        weights = jnp.exp(values - tile.per_row(values.max(axis=1)))
        total = (jnp.where(ranks < k, weights, 0) if normalize else weights).sum(axis=1)
        tile.store(chosen, rows, ranks, value=own)  # The rank k is out of bounds.
        tile.store(shares, rows, ranks, value=weights / tile.per_row(total))

    out_type = tuple(jax.ShapeDtypeStruct((tokens, k), t) for t in (jnp.int32, jnp.float32))
    grid = {"block": cdiv(tokens, tile.shape[0])}
    return mosaic.launch(body, target, name="choose_experts", out_type=out_type, grid=grid)(logits)


def _ordered(values: jax.Array) -> jax.Array:
    """Returns integers in the floats' order. NaN is the largest, so that some value always is."""
    bits = lax.bitcast_convert_type(values, jnp.int32)
    return jnp.where(values != values, 0x7F800001, jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits))
