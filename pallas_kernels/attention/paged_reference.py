"""Paged attention in plain XLA.

Loops with an online softmax visit only the keys that exist, a few pages at a time, so the memory
does not grow with the lengths.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention.paging import PagedRows, as_stored
from pallas_kernels.attention.scoring import NO_SCORE, Scoring

# Each turn of the loops takes this many queries, and this many keys.
_QUERIES = 128
_KEYS = 256


@functools.partial(jax.jit, static_argnames=("window", "width"))
def attend(
    q: jax.Array,
    caches: tuple[jax.Array, ...],
    rows: PagedRows,
    scoring: Scoring,
    new: tuple[jax.Array, ...],
    *,
    window: int | None,
    width: int,
) -> tuple[jax.Array, ...]:
    """Returns the result and, if there are `new` entries, the caches that hold them.

    The values are the first `width` elements in the last of the caches.
    """
    k = caches[0]
    zeros = jnp.zeros_like(q[..., :width])
    if not q.size or not rows.page_table.size or not k.size:
        return zeros, *caches[: len(new)]
    if new:
        places = rows.places(len(q), k)
        caches = tuple(_written(pages, places, x) for pages, x in zip(caches, new, strict=True))
    run = functools.partial(
        _attend_rows, k=caches[0], v=caches[-1], scoring=scoring, window=window, width=width
    )

    lengths = (
        rows.kv_lengths
        if rows.q_lengths is None
        else rows.kv_lengths * (rows.q_lengths == 1).astype(jnp.int32)
    )
    lengths = jnp.minimum(lengths, rows.page_table.shape[1] * k.shape[1])
    out = run(q[rows.first_tokens, None], rows.page_table, lengths[:, None] - 1)[:, 0]
    if rows.q_lengths is not None:
        tokens = jnp.where(rows.q_lengths == 1, rows.first_tokens, len(q))
        out = _attend_chunks(run, q, rows, k.shape[1], zeros).at[tokens].set(out, mode="drop")
    return out, *caches[: len(new)]


def _written(pages: jax.Array, places: tuple[jax.Array, jax.Array], new: jax.Array) -> jax.Array:
    return pages.at[places].set(
        as_stored(new, pages.dtype), mode="drop", wrap_negative_indices=False
    )


def _attend_chunks(
    run: functools.partial[jax.Array], q: jax.Array, rows: PagedRows, page_size: int, out: jax.Array
) -> jax.Array:
    size = min(_QUERIES, len(q))
    chunks = rows.chunks(len(q), size, page_size)
    index = jnp.arange(size, dtype=jnp.int32)

    def attend_chunk(i: jax.Array, out: jax.Array) -> jax.Array:
        tokens = chunks.first_token[i] + index
        own = index < chunks.q_len[i]
        positions = jnp.where(own, chunks.kv_len[i] - chunks.q_len[i] + index, -1)
        [result] = run(q[tokens][None], rows.page_table[chunks.row[i]][None], positions[None])
        return out.at[jnp.where(own, tokens, len(q))].set(result, mode="drop")

    return lax.fori_loop(jnp.int32(0), chunks.count[0], attend_chunk, out)


def _attend_rows(
    q: jax.Array,
    page_table: jax.Array,
    positions: jax.Array,
    *,
    k: jax.Array,
    v: jax.Array,
    scoring: Scoring,
    window: int | None,
    width: int,
) -> jax.Array:
    """Attends `q[rows, queries, heads, head_dim]` at `positions`, where -1 sees no key."""
    _, page_size, kv_heads, head_dim = k.shape
    wide = jnp.promote_types(q.dtype, jnp.float32)
    grouped = q.reshape(*q.shape[:2], kv_heads, -1, head_dim).transpose(0, 2, 3, 1, 4)
    pages = min(max(_KEYS // page_size, 1), page_table.shape[1])
    size = pages * page_size
    last = positions[:, None, None, :, None]

    def visit(turn: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        sums, row_max, total = state
        ids = page_table[:, turn * pages + jnp.arange(pages, dtype=jnp.int32)]
        keys, values = (
            x[ids].astype(q.dtype).reshape(len(q), size, kv_heads, head_dim) for x in (k, v)
        )
        key = (turn * size + jnp.arange(size, dtype=jnp.int32)).reshape(1, 1, 1, 1, size)
        visible = key <= last if window is None else (key <= last) & (key > last - window)
        # A weight of zero does not cancel a NaN, so what no query sees is cleared.
        values = jnp.where(visible.any(axis=3).reshape(len(q), size, 1, 1), values[..., :width], 0)

        products = jnp.einsum("bhgqd,bkhd->bhgqk", grouped, keys, preferred_element_type=wide)
        scores = jnp.where(visible, scoring.scores(products, last - key), -jnp.inf)
        new_max = jnp.maximum(row_max, scores.max(axis=4, keepdims=True))
        weights = jnp.exp(scores - new_max)
        rescale = jnp.exp(row_max - new_max)
        added = jnp.einsum(
            "bhgqk,bkhd->bhgqd", weights.astype(q.dtype), values, preferred_element_type=wide
        )
        return sums * rescale + added, new_max, total * rescale + weights.sum(4, keepdims=True)

    first = jnp.int32(0)
    if window is not None:
        earliest = jnp.where(positions < 0, positions.max(), positions).min()
        first = jnp.maximum(earliest - window + 1, 0) // size
    column = jnp.zeros((*grouped.shape[:-1], 1), wide)
    row_max = jnp.maximum(column + NO_SCORE, sinks := scoring.sink_scores(kv_heads))
    state = jnp.zeros((*grouped.shape[:-1], width), wide), row_max, jnp.exp(sinks - row_max)
    sums, _, total = lax.fori_loop(first, positions.max() // size + 1, visit, state)
    out = sums / jnp.maximum(total, 1e-30)
    return out.transpose(0, 3, 1, 2, 4).reshape(*q.shape[:-1], width).astype(q.dtype)
