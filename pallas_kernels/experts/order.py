"""Puts the tokens' choices in the order of their experts, by counting, with no sort."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.grouped.problem import running_sum, starts_of
from pallas_kernels.shapes import cdiv

_BLOCK = 256  # Choices that are compared with one another.


class Order(NamedTuple):
    """Which row each choice of an expert takes, when the rows are sorted by expert.

    A choice is a flat index into `chosen`. The number of choices stands for no choice.
    """

    places: jax.Array  # [tokens, k]: each choice's row.
    choices: jax.Array  # [tokens * k]: each row's choice.
    ends: jax.Array  # [experts]: where each expert's rows end.

    @property
    def tokens(self) -> jax.Array:
        return self.choices // self.places.shape[1]


def order_of(chosen: jax.Array, experts: int) -> Order:
    """Sorts the choices by expert. The order is stable, so sums over rows are repeatable."""
    count = chosen.size
    flat = chosen.ravel()
    blocks = cdiv(count, _BLOCK)
    size = min(count, _BLOCK)
    ids = jnp.pad(flat, (0, blocks * size - count), constant_values=-1).reshape(blocks, size)
    index = jnp.arange(size, dtype=jnp.int32)
    earlier = (ids[:, :, None] == ids[:, None]) & (index < index[:, None])
    counts = (ids[:, None] == jnp.arange(experts)[:, None]).sum(axis=2, dtype=jnp.int32)
    so_far = running_sum(counts)
    ends = running_sum(so_far[-1])
    firsts = jnp.take_along_axis(starts_of(ends) + so_far - counts, ids, axis=1, mode="clip")
    places = (firsts + earlier.sum(axis=2, dtype=jnp.int32)).ravel()[:count]
    places = jnp.where((flat >= 0) & (flat < experts), places, count)
    choices = jnp.full(count, count, jnp.int32)
    choices = choices.at[places].set(jnp.arange(count, dtype=jnp.int32), mode="drop")
    return Order(places.reshape(chosen.shape), choices, ends)
