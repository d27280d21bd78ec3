"""The public attention ops: contracts, argument checks and dispatch."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_kernels.attention import paged_reference, reference, select, vjp
from pallas_kernels.attention.dropout import Dropout
from pallas_kernels.attention.mask import Mask
from pallas_kernels.attention.paging import Rows
from pallas_kernels.attention.tiles import MAX_DECODE_GROUP, MAX_HEAD_DIM, PAGE_MULTIPLE
from pallas_kernels.dispatch import Implementation, Kernel, bind, dispatch, dtype_obstacle
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.rope import Rope, apply_rope, checked_rope
from pallas_kernels.shapes import check_pair, check_same_float_dtype, check_shape, checked_integers
from pallas_kernels.sharding import over_batch


@standard_promotion()
def flash_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    causal: bool = False,
    scale: float | None = None,
    rope: Rope | None = None,
    segment_ids: jax.Array | tuple[jax.Array, jax.Array] | None = None,
    window: int | None = None,
    *,
    q_lengths: ArrayLike | None = None,
    kv_lengths: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    deterministic: bool = True,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Returns `softmax(scale * q @ k.T) @ v` for each head, in `q`'s shape and dtype.

    The queries stand at the last `q_len` key positions. A query that sees no key gives zeros.
    The kernel takes bfloat16 or float16 and head sizes up to 256, accumulates in float32,
    and skips the blocks of keys outside the span that a block of queries can see.

    Args:
      q: `[batch, q_len, heads, head_dim]`.
      k, v: `[batch, kv_len, kv_heads, head_dim]`, where `kv_heads` divides `heads`.
      causal: a query sees no key after its own position.
      scale: a Python number; `head_dim ** -0.5` by default.
      rope: from `rope_tables`, for the keys' positions, `[kv_len]` or `[batch, kv_len]`.
        On Hopper queries are rotated inside the kernel; the rest by `apply_rope` before it.
      segment_ids: integers `[batch, kv_len]`, or a pair of them for queries and keys. A
        query sees only keys with its own id.
      window: a query sees only keys fewer than `window` positions away.
      q_lengths, kv_lengths: integers `[batch]`. What lies past them is padding and may hold
        anything, even NaN; padded queries give zeros. They move no position.
      dropout_rate, dropout_key: a Python number in [0, 1), and a JAX random key. That fraction of
        the weights are zeroed, and the rest scaled up. The mask depends only on the key and the
        shapes, whatever the implementation, and is never stored.
      deterministic: if False, q's gradient may be summed in any order. On Hopper that is
        faster for heads up to 64 and at least 4096 keys, without dropout.
    """
    op = "flash_attention"
    _check_heads(op, q, k, v)
    (batch, q_len, _, head_dim), kv_len = q.shape, k.shape[1]
    scale, window = _scale(scale, head_dim), _window(op, window, max(q_len, kv_len))
    if q_len > kv_len and (rope is not None or not isinstance(segment_ids, tuple | list | None)):
        raise ValueError(
            f"{op}: rope and a single segment_ids describe the keys, "
            f"so they cannot cover {q_len} queries with {kv_len} keys"
        )

    ids = None
    if isinstance(segment_ids, tuple | list):
        q_ids, kv_ids = segment_ids
        q_ids = checked_integers(op, "the queries' segment_ids", q_ids, (batch, q_len))
        ids = q_ids, checked_integers(op, "the keys' segment_ids", kv_ids, (batch, kv_len))
    elif segment_ids is not None:
        kv_ids = checked_integers(op, "segment_ids", segment_ids, (batch, kv_len))
        ids = kv_ids[:, kv_len - q_len :], kv_ids
    q_valid, kv_valid = (
        None if x is None else checked_integers(op, name, x, (batch,))
        for name, x in (("q_lengths", q_lengths), ("kv_lengths", kv_lengths))
    )
    mask = Mask(q_valid, kv_valid, ids, bool(causal), window)
    dropout = _dropout(op, dropout_rate, dropout_key, q, kv_len)
    if rope is not None:
        rope = checked_rope(op, rope, (batch, kv_len), head_dim)

    run, forward, backward, plain = (
        functools.partial(function, scale=scale)
        for function in (select.attend, vjp.forward, vjp.backward, reference.attend)
    )
    kernel = Kernel(
        run,
        "persistent flash attention",
        _obstacle(q, scale),
        portable_design="mma flash attention",
        simulator_since=(0, 12),
        vjp=(forward, functools.partial(backward, deterministic=bool(deterministic))),
    )

    def attend(
        q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, rope: Any, dropout: Any
    ) -> Any:
        q_rope = None
        if rope is not None:
            k = apply_rope(k, rope)
            q_rope = jax.tree.map(lambda table: table[..., kv_len - q_len :, :], rope)
            if head_dim % 16:  # Registers hold 8 columns together, and cannot be cut finer.
                q, q_rope = apply_rope(q, q_rope), None
        operands = q, k, v, mask, q_rope, dropout
        return dispatch(op, implementation, kernel, plain, operands, {"q": q, "k": k})

    batched = True, True, True, True, rope is not None and rope[0].ndim == 3, True
    return over_batch(attend, q, k, v, mask, rope, dropout, batched=batched)


@standard_promotion()
def decode_attention(
    q: jax.Array,
    k_cache: jax.Array,
    v_cache: jax.Array,
    lengths: ArrayLike,
    *,
    scale: float | None = None,
    window: int | None = None,
    new: tuple[jax.Array, jax.Array] | None = None,
    implementation: Implementation = "auto",
) -> Any:
    """Attends one query per head to the valid part of a cache; returns `q`'s shape and dtype.

    Dtypes, precision and head sizes are as in `flash_attention`. The kernel takes up to 64
    query heads for each K/V head.

    Args:
      q: `[batch, heads, head_dim]` or `[batch, 1, heads, head_dim]`.
      k_cache, v_cache: `[batch, capacity, kv_heads, head_dim]`.
      lengths: integers `[batch]`, the valid entries of each row, the query's own included.
        The rest may hold anything, even NaN. A row of length 0 gives zeros.
      scale: a Python number; `head_dim ** -0.5` by default.
      window: the query sees only the last `window` valid entries.
      new: the query's own key and value, shaped like `q` but with `kv_heads`. The same kernel
        first writes them at `lengths - 1`, unless that is outside the cache, and the result is
        `(out, k_cache, v_cache)`. Donate the caches to `jax.jit`, and they are not copied.
    """
    op = "decode_attention"
    if q.ndim != 3 and (q.ndim != 4 or q.shape[1] != 1):
        raise ValueError(f"{op}: q must be [batch, heads, head_dim], one a row, not {q.shape}")
    _check_heads(op, q[:, None] if q.ndim == 3 else q, k_cache, v_cache)
    batch, head_dim = len(q), q.shape[-1]
    scale, window = _scale(scale, head_dim), _window(op, window, k_cache.shape[1])
    lengths = checked_integers(op, "lengths", lengths, (batch,))
    _check_new(op, new, q, k_cache)

    obstacle = _decode_obstacle(q, k_cache, scale)
    run = functools.partial(select.decode, scale=scale, window=window)
    kernel = Kernel(run, "split along the cache", obstacle, simulator_since=(0, 12))
    decode = functools.partial(reference.decode, scale=scale, window=window)

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array, new: Any) -> Any:
        rows, new = jax.tree.map(lambda x: x if x.ndim == 3 else x[:, 0], (q, new))
        operands, main = (rows, k, v, lengths, new), {"q": q, "k_cache": k}
        out, *caches = dispatch(op, implementation, kernel, decode, operands, main)
        return (out.reshape(q.shape), *caches) if new else out.reshape(q.shape)

    return over_batch(attend, q, k_cache, v_cache, lengths, tuple(new or ()), batched=[True] * 5)


@standard_promotion()
def paged_attention(
    q: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    page_table: ArrayLike,
    kv_lengths: ArrayLike,
    q_lengths: ArrayLike | None = None,
    *,
    scale: float | None = None,
    window: int | None = None,
    new: tuple[jax.Array, jax.Array] | None = None,
    implementation: Implementation = "auto",
) -> Any:
    """Causal attention over a paged cache, for any mix of prompts, their chunks and decoding rows.

    A row's queries are its last positions. The result has `q`'s shape and dtype, with zeros for
    padding. All lengths are data, so they cause no compilation. There is no gradient.

    Dtypes and precision are as in `flash_attention`. The kernel takes pages of a multiple of 64,
    head sizes that are multiples of 8 up to 256, and up to 64 query heads for each K/V head.

    Args:
      q: `[tokens, heads, head_dim]`: the rows' queries end to end, perhaps with padding after them.
      k_pages, v_pages: `[count, page_size, kv_heads, head_dim]`. Unused pages, and the rest of a
        row's last page, may hold anything, even NaN.
      page_table: integers `[rows, most_pages]`, each row's pages in the order of its positions.
        Entries past a row's length are ignored.
      kv_lengths: integers `[rows]`, the keys of each row, those of its queries included.
      q_lengths: integers `[rows]`, which add up to `tokens` at most. None means one query for each
        row, and saves the launch for prompts; a row with no keys then gives zeros.
      scale: a Python number; `head_dim ** -0.5` by default.
      window: a query sees only keys fewer than `window` positions away.
      new: the queries' own keys and values, each `[tokens, kv_heads, head_dim]`. They are first
        written to their pages, which no other row may share, and the result is
        `(out, k_pages, v_pages)`. Donate the pages to `jax.jit`, and they are not copied.
    """
    op = "paged_attention"
    if q.ndim != 3 or k_pages.ndim != 4 or q.shape[2] != k_pages.shape[3]:
        raise ValueError(
            f"{op}: q must be [tokens, heads, head_dim] and the pages [count, page_size, kv_heads, "
            f"head_dim], not {q.shape} and {k_pages.shape}"
        )
    check_same_float_dtype(op, q=q, k_pages=k_pages, v_pages=v_pages)
    _check_groups(op, q, k_pages, v_pages)
    table = jnp.asarray(page_table)
    if table.ndim != 2 or (q_lengths is None and len(table) != len(q)):
        count = "rows" if q_lengths is not None else f"{len(q)} rows, one for each query"
        raise ValueError(f"{op}: page_table must be [{count}, most_pages], not {table.shape}")
    rows = Rows(
        checked_integers(op, "page_table", table, table.shape),
        checked_integers(op, "kv_lengths", kv_lengths, table.shape[:1]),
        None if q_lengths is None else checked_integers(op, "q_lengths", q_lengths, (len(table),)),
    )
    _check_new(op, new, q, k_pages)
    page_size, head_dim = k_pages.shape[1], q.shape[2]
    scale, window = _scale(scale, head_dim), _window(op, window, table.shape[1] * page_size)

    obstacle = _decode_obstacle(q, k_pages, scale)
    if page_size % PAGE_MULTIPLE:
        obstacle = f"the kernel takes pages of a multiple of {PAGE_MULTIPLE}, not {page_size}"
    if head_dim % 8:
        obstacle = f"the kernel takes head sizes that are multiples of 8, not {head_dim}"
    run, plain = bind({"scale": scale, "window": window}, select.paged, paged_reference.attend)
    design = "split-KV decoding" + " and flash attention for prompts" * (q_lengths is not None)
    kernel = Kernel(run, design, obstacle, simulator_since=(0, 12))

    def attend(*operands: Any) -> Any:
        main = {"q": q, "k_pages": k_pages, "page_table": table}
        return dispatch(op, implementation, kernel, plain, operands, main)

    operands = q, k_pages, v_pages, rows, tuple(new or ())
    results = over_batch(attend, *operands, batched=[False] * 5)
    return tuple(results) if new else results[0]


def _check_new(op: str, new: Any, q: jax.Array, cache: jax.Array) -> None:
    if new is not None:
        check_pair(op, "new", new, "(k, v)")
        check_same_float_dtype(op, q=q, new_k=new[0], new_v=new[1])
        for entry in new:
            check_shape(op, "each of new", entry, (*q.shape[:-2], *cache.shape[2:]))


def _check_heads(op: str, q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    check_same_float_dtype(op, q=q, k=k, v=v)
    if q.ndim != 4 or k.ndim != 4 or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        raise ValueError(
            f"{op}: q and k must be [batch, seq, heads, head_dim] with equal batch and "
            f"head_dim, not {q.shape} and {k.shape}"
        )
    _check_groups(op, q, k, v)


def _check_groups(op: str, q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    check_shape(op, "v", v, k.shape)
    if k.shape[2] == 0 or q.shape[-2] % k.shape[2]:
        raise ValueError(f"{op}: {q.shape[-2]} heads are no multiple of {k.shape[2]} K/V heads")


def _decode_obstacle(q: jax.Array, cache: jax.Array, scale: float) -> str | None:
    if (group := q.shape[-2] // cache.shape[2]) > MAX_DECODE_GROUP:
        return f"the kernel takes up to {MAX_DECODE_GROUP} heads per K/V head, not {group}"
    return _obstacle(q, scale)


def _obstacle(q: jax.Array, scale: float) -> str | None:
    if q.shape[-1] > MAX_HEAD_DIM:
        return f"the kernel takes head sizes up to {MAX_HEAD_DIM}, not {q.shape[-1]}"
    if scale <= 0:
        return f"the kernel takes a positive scale, not {scale}"
    return dtype_obstacle(q.dtype)


def _scale(scale: float | None, head_dim: int) -> float:
    return max(head_dim, 1) ** -0.5 if scale is None else float(scale)


def _dropout(
    op: str, rate: float, key: jax.Array | None, q: jax.Array, kv_len: int
) -> Dropout | None:
    if not 0 <= rate < 1:
        raise ValueError(f"{op}: dropout_rate must be at least 0 and below 1, not {rate}")
    if rate == 0:
        return None
    if key is None:
        raise ValueError(f"{op}: a dropout_rate needs a dropout_key")
    return Dropout.draw(key, float(rate), q, kv_len)


def _window(op: str, window: int | None, length: int) -> int | None:
    """The window, or None if it is too wide to hide anything."""
    if window is None:
        return None
    if operator.index(window) < 1:
        raise ValueError(f"{op}: window must be at least 1, not {window}")
    return int(window) if window < length else None
