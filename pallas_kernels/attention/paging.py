"""The rows of a paged attention call: where their queries, keys and values lie."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


def as_stored(entries: jax.Array, dtype: Any) -> jax.Array:
    """Converts keys or values for pages of this dtype. fp8 has no scales, and saturates."""
    if entries.dtype == dtype:
        return entries
    largest = float(jnp.finfo(dtype).max)
    return jnp.clip(entries.astype(jnp.float32), -largest, largest).astype(dtype)


class Chunks(NamedTuple):
    """Runs of one row's queries, each of which stands at the last positions of its `kv_len` keys.

    Only the first `count` are in use. Those with the most keys come first, so that a kernel can
    deal them out evenly. Inside a kernel the arrays are refs.
    """

    count: Any  # [1]
    row: Any
    first_token: Any
    q_len: Any
    kv_len: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedRows:
    page_table: jax.Array  # [rows, most_pages]
    kv_lengths: jax.Array  # [rows]
    q_lengths: jax.Array | None  # [rows]; None if row i has the one query i.

    @property
    def first_tokens(self) -> jax.Array:
        if self.q_lengths is None:
            return jnp.arange(len(self.kv_lengths), dtype=jnp.int32)
        return jnp.cumsum(self.q_lengths, dtype=jnp.int32) - self.q_lengths

    def places(self, tokens: int, pages: jax.Array, least: int = 1) -> tuple[jax.Array, jax.Array]:
        """Returns the page of each token's key, and its offset there.

        The page is out of bounds for padding, and in a row with fewer than `least` queries.
        """
        count, page_size = pages.shape[:2]
        row, position, is_used = self._locate(tokens)
        column = position // page_size
        stored = is_used & (self._query_counts[row] >= least)
        stored &= (column >= 0) & (column < self.page_table.shape[1])
        return jnp.where(stored, self.page_table[row, column], count), position % page_size

    def by_token(self, tokens: int) -> "PagedRows":
        """Returns a row for each token, which ends with its key. Padding's rows have no keys."""
        row, position, is_used = self._locate(tokens)
        return PagedRows(self.page_table[row], jnp.where(is_used, position + 1, 0), None)

    @property
    def _query_counts(self) -> jax.Array:
        return jnp.ones_like(self.kv_lengths) if self.q_lengths is None else self.q_lengths

    def _locate(self, tokens: int) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns each token's row, its position there, and False if it is padding."""
        ends = self.first_tokens + self._query_counts
        token = jnp.arange(tokens, dtype=jnp.int32)
        row = _owners(ends, tokens)
        return row, self.kv_lengths[row] - (ends[row] - token), token < ends[-1]

    def chunks(self, tokens: int, size: int, page_size: int) -> Chunks:
        """Cuts the rows with several queries at the positions that are multiples of `size`.

        So the causal diagonal crosses only one block of this many keys. The padding after the last
        row gives chunks too. They have no keys, and so result in zeros.
        """
        assert self.q_lengths is not None
        rows = len(self.q_lengths)
        capacity = self.page_table.shape[1] * page_size
        used = self.q_lengths.sum(dtype=jnp.int32)
        firsts = jnp.append(self.first_tokens, used)
        q_lengths = jnp.append(jnp.where(self.q_lengths > 1, self.q_lengths, 0), tokens - used)
        q_lengths = jnp.clip(q_lengths, 0, jnp.maximum(tokens - firsts, 0))
        kv_lengths = jnp.append(jnp.minimum(self.kv_lengths, capacity), jnp.int32(0))
        starts = kv_lengths - q_lengths
        counts = jnp.where(q_lengths > 0, (kv_lengths - 1) // size - starts // size + 1, 0)
        ends = jnp.cumsum(counts, dtype=jnp.int32)

        index = jnp.arange(tokens // size + 2 * min(rows, tokens // 2) + 2, dtype=jnp.int32)
        row = _owners(ends, len(index))
        edge = (starts[row] // size + index - (ends - counts)[row]) * size
        start = jnp.maximum(edge, starts[row])
        end = jnp.minimum(edge + size, kv_lengths[row])
        kv_len = jnp.maximum(end, 0)
        fields = jnp.minimum(row, rows - 1), firsts[row] + start - starts[row], end - start, kv_len
        order = jnp.argsort(jnp.where(index < ends[-1], -kv_len, 1))
        return Chunks(ends[-1:], *(field[order] for field in fields))


def _owners(ends: jax.Array, count: int) -> jax.Array:
    """Returns the run that holds each of `count` indices, or the last run if none does."""
    index = jnp.arange(count, dtype=jnp.int32)
    found = jnp.searchsorted(ends, index, side="right", method="scan_unrolled")
    return jnp.minimum(found, len(ends) - 1).astype(jnp.int32)
