"""Chooses each token's experts in one launch, by taking the largest logit k times."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.experts.reference import Rule
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Index, Ref, grid_index
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target

MOST_EXPERTS = 1024
_TAKEN = -(2**31)  # Sorts before every float.


@functools.partial(jax.jit, static_argnames=("rule", "target"))
def choose(
    logits: jax.Array, bias: jax.Array | None, rule: Rule, target: Target
) -> tuple[jax.Array, ...]:
    tokens, experts = logits.shape
    k = rule.k
    lanes = 8 if experts <= 32 or (tokens > 1024 and experts <= 128) else 32
    tile = Registers(lanes, cdiv(experts, lanes), 1, target)

    def body(logits: Ref, bias: Ref | None, chosen: Ref, shares: Ref) -> None:
        top = grid_index("block") * tile.shape[0]
        own = tile.iota(1)
        rows = top + tile.iota(0)
        values = tile.load(logits, rows, own, fill=-jnp.inf)
        logs = scores = values
        if rule.sigmoid:
            logs = jnp.minimum(values, 0) - jnp.log(1 + jnp.exp(-jnp.abs(values)))
            scores = jnp.where(own < experts, 1 / (1 + jnp.exp(-values)), -jnp.inf)
        if bias is not None:
            scores += tile.load(bias, own)
        if rule.kept_groups < rule.groups:
            scores = _in_best_groups(tile, scores, experts // rule.groups, rule)

        def take(rank: Index, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            keys, ranks = state
            first = own == _first_largest(tile, keys)
            return jnp.where(first, _TAKEN, keys), jnp.where(first, rank, ranks)

        _, ranks = lax.fori_loop(0, k, take, (_ordered(scores), tile.full(k, jnp.int32)))
        if rule.normalize:
            logs = jnp.where(ranks < k, logs, -jnp.inf)
        if rule.sigmoid and not rule.normalize:
            weights = jnp.exp(logs)
        else:
            weights = jnp.exp(logs - tile.per_row(logs.max(axis=1)))
            weights /= tile.per_row(weights.sum(axis=1))
        tile.store(chosen, rows, ranks, value=own)  # The rank k is out of bounds.
        tile.store(shares, rows, ranks, value=weights * rule.scale)

    out_type = tuple(jax.ShapeDtypeStruct((tokens, k), t) for t in (jnp.int32, jnp.float32))
    grid = {"block": cdiv(tokens, tile.shape[0])}
    kernel = mosaic.launch(body, target, name="choose_experts", out_type=out_type, grid=grid)
    return kernel(logits, bias)


def _first_largest(tile: Registers, keys: jax.Array) -> jax.Array:
    """Returns the first column that has its row's largest key, all along the row."""
    largest = keys == tile.per_row(keys.max(axis=1))
    return -tile.per_row(jnp.where(largest, -tile.iota(1), _TAKEN).max(axis=1))


def _in_best_groups(tile: Registers, scores: jax.Array, size: int, rule: Rule) -> jax.Array:
    """Hides the scores outside the groups whose two best add up to the most."""
    sizes = tile.full(size, jnp.int32)
    group = lax.div(tile.iota(1), sizes)

    def rate(index: Index, ratings: jax.Array) -> jax.Array:
        members = jnp.where(group == index, scores, -jnp.inf)
        is_best = tile.iota(1) == _first_largest(tile, _ordered(members))
        rating = members.max(axis=1) + jnp.where(is_best, -jnp.inf, members).max(axis=1)
        return jnp.where(group == index, tile.per_row(rating), ratings)

    def keep(_: Index, keys: jax.Array) -> jax.Array:
        return jnp.where(group == lax.div(_first_largest(tile, keys), sizes), _TAKEN, keys)

    ratings = lax.fori_loop(0, rule.groups, rate, tile.full(-jnp.inf))
    is_kept = lax.fori_loop(0, rule.kept_groups, keep, _ordered(ratings)) == _TAKEN
    return jnp.where(is_kept, scores, -jnp.inf)


def _ordered(values: jax.Array) -> jax.Array:
    """Returns integers in the floats' order. NaN is the largest, so that some value always is."""
    bits = lax.bitcast_convert_type(values, jnp.int32)
    return jnp.where(values != values, 0x7F800001, jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits))
