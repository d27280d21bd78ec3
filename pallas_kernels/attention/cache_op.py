"""`decode_attention` and `paged_attention`: their contracts, argument checks and dispatch."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_kernels.attention import arguments, paged_reference, reference, select
from pallas_kernels.attention.paging import PagedRows
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.attention.tiles import MAX_SUMS, PAGE_MULTIPLE
from pallas_kernels.dispatch import Implementation, Kernel, bind, dispatch
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.shapes import check_pair, check_same_float_dtype, check_shape, checked_integers


@standard_promotion()
def decode_attention(
    q: jax.Array,
    k_cache: jax.Array,
    v_cache: jax.Array,
    lengths: ArrayLike,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    new: tuple[jax.Array, jax.Array] | None = None,
    implementation: Implementation = "auto",
) -> Any:
    """Attends one query per head to the valid part of a cache; returns `q`'s shape and dtype.

    Dtypes, precision and head sizes are as in `flash_attention`.

    Args:
      q: `[batch, heads, head_dim]` or `[batch, 1, heads, head_dim]`.
      k_cache, v_cache: `[batch, capacity, kv_heads, head_dim]`.
      lengths: integers `[batch]`, the valid entries of each row, the query's own included.
        The rest may hold anything, even NaN. A row of length 0 gives zeros.
      scale: a Python number; `head_dim ** -0.5` by default.
      window: the query sees only the last `window` valid entries.
      softcap, alibi_slopes, sinks: as in `flash_attention`.
      new: the query's own key and value, shaped like `q` but with `kv_heads`. The same kernel
        first writes them at `lengths - 1`, unless that is outside the cache, and the result is
        `(out, k_cache, v_cache)`. Donate the caches to `jax.jit`, and they are not copied.
    """
    op = "decode_attention"
    if q.ndim != 3 and (q.ndim != 4 or q.shape[1] != 1):
        raise ValueError(f"{op}: q must be [batch, heads, head_dim], one a row, not {q.shape}")
    arguments.check_heads(op, q[:, None] if q.ndim == 3 else q, k_cache, v_cache)
    check_shape(op, "v", v_cache, k_cache.shape)
    scoring = arguments.checked_scoring(op, q, scale, softcap, alibi_slopes, sinks)
    window = arguments.checked_window(op, window, k_cache.shape[1])
    lengths = checked_integers(op, "lengths", lengths, (len(q),))
    new_entries = _checked_new(op, new, q, k_cache)

    def attend(q: jax.Array, caches: Any, lengths: jax.Array, scoring: Scoring, new: Any) -> Any:
        run, plain = bind({"window": window}, select.decode, reference.decode)
        obstacle = arguments.obstacle(q, q.shape[-1], scoring.scale)
        kernel = Kernel(run, "split along the cache", obstacle, simulator_since=(0, 12))
        rows, new = jax.tree.map(lambda x: x if x.ndim == 3 else x[:, 0], (q, new))
        operands = rows, *caches, lengths, scoring, new
        main = {"q": q, "k_cache": caches[0]}
        out, *caches = dispatch(op, implementation, kernel, plain, operands, main)
        return (out.reshape(q.shape), *caches) if new else out.reshape(q.shape)

    heads, kv_heads = _head_letters(q, k_cache, scoring)
    row = "b." if q.ndim == 4 else "b"
    layouts = {"q": row + heads, "caches": f"b.{kv_heads}", "lengths": "b", "scoring": heads}
    layouts["new"] = row + kv_heads
    operands = q, (k_cache, v_cache), lengths, scoring, new_entries
    results = (layouts["q"], *[layouts["caches"]] * 2) if new else layouts["q"]
    named = dict(zip(layouts, operands, strict=True))
    return arguments.on_each_device(op, attend, named, layouts, results)


@standard_promotion()
def paged_attention(
    q: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array | None,
    page_table: ArrayLike,
    kv_lengths: ArrayLike,
    q_lengths: ArrayLike | None = None,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    new: tuple[jax.Array, jax.Array | None] | None = None,
    cascade: bool = False,
    value_dim: int | None = None,
    implementation: Implementation = "auto",
) -> Any:
    """Causal attention over a paged cache, for any mix of prompts, their chunks and decoding rows.

    A row's queries are its last positions. The result has `q`'s shape and dtype, with zeros for
    padding. All lengths are data, so they cause no compilation. There is no gradient.

    Dtypes and precision are as in `flash_attention`. The kernel takes pages of a multiple of 64,
    and head sizes that are multiples of 8 up to 512, or 576 with `value_dim`.

    Args:
      q: `[tokens, heads, head_dim]`: the rows' queries end to end, perhaps with padding after them.
      k_pages, v_pages: `[count, page_size, kv_heads, head_dim]`. Unused pages, and the rest of a
        row's last page, may hold anything, even NaN. Both may be float8_e4m3fn, with no scales:
        `new` entries then saturate at ±448, and the kernel needs Hopper, heads of a multiple
        of 16 up to 256, and no `value_dim`.
      page_table: integers `[rows, most_pages]`, each row's pages in the order of its positions.
        Entries past a row's length are ignored.
      kv_lengths: integers `[rows]`, the keys of each row, those of its queries included.
      q_lengths: integers `[rows]`, which add up to `tokens` at most. None means one query for each
        row, and saves the launch for prompts; a row with no keys then gives zeros.
      scale: a Python number; `head_dim ** -0.5` by default.
      window: a query sees only keys fewer than `window` positions away.
      softcap, alibi_slopes, sinks: as in `flash_attention`.
      new: the queries' own keys and values, each `[tokens, kv_heads, head_dim]`. They are first
        written to their pages, which no other row may share, and the result is
        `(out, k_pages, v_pages)`. Donate the pages to `jax.jit`, and they are not copied.
      cascade: neighbouring decoding rows read the pages that they start with in common only once,
        and a long row is spread over the GPU. Finding those takes about 20 small launches, which
        calls with the same tables and lengths share. It has an effect on Hopper, with no window or
        ALiBi. Heads up to 256 need at most 8 query heads for each K/V head. Wider heads and latent
        pages only spread long rows.
      value_dim: for latent attention, in which the values are the first `value_dim` elements of the
        keys, and the result is as wide. None then stands for the values in `v_pages`, in `new` and
        in what is returned.
    """
    op = "paged_attention"
    if q.ndim != 3 or k_pages.ndim != 4 or q.shape[2] != k_pages.shape[3]:
        raise ValueError(
            f"{op}: q must be [tokens, heads, head_dim] and the pages [count, page_size, kv_heads, "
            f"head_dim], not {q.shape} and {k_pages.shape}"
        )
    if (is_latent := v_pages is None) == (value_dim is None):
        raise ValueError(f"{op}: give either v_pages or value_dim, and None for the other")
    width = q.shape[2] if value_dim is None else operator.index(value_dim)
    if is_latent and not 0 < width <= q.shape[2]:
        raise ValueError(f"{op}: value_dim must be 1 to the keys' {q.shape[2]}, not {value_dim}")
    caches = {"k_pages": k_pages} | ({} if v_pages is None else {"v_pages": v_pages})
    in_fp8 = all(each.dtype == jnp.float8_e4m3fn != q.dtype for each in caches.values())
    check_same_float_dtype(op, q=q, **{} if in_fp8 else caches)
    check_shape(op, "v", v_pages, k_pages.shape)
    arguments.check_groups(op, q, k_pages, k_pages)
    table = jnp.asarray(page_table)
    if table.ndim != 2 or (q_lengths is None and len(table) != len(q)):
        count = "rows" if q_lengths is not None else f"{len(q)} rows, one for each query"
        raise ValueError(f"{op}: page_table must be [{count}, most_pages], not {table.shape}")
    rows = PagedRows(
        checked_integers(op, "page_table", table, table.shape),
        checked_integers(op, "kv_lengths", kv_lengths, table.shape[:1]),
        None if q_lengths is None else checked_integers(op, "q_lengths", q_lengths, (len(table),)),
    )
    new_entries = _checked_new(op, new, q, k_pages, is_latent)
    page_size = k_pages.shape[1]
    head_dim = q.shape[2]
    scoring = arguments.checked_scoring(op, q, scale, softcap, alibi_slopes, sinks)
    window = arguments.checked_window(op, window, table.shape[1] * page_size)

    def attend(q: jax.Array, pages: Any, rows: PagedRows, scoring: Scoring, new: Any) -> Any:
        obstacle = arguments.obstacle(q, width, scoring.scale, is_latent)
        if in_fp8 and (is_latent or head_dim > MAX_SUMS):
            obstacle = f"the kernel takes fp8 pages with v_pages and head sizes up to {MAX_SUMS}"
        if page_size % PAGE_MULTIPLE:
            obstacle = f"the kernel takes pages of a multiple of {PAGE_MULTIPLE}, not {page_size}"
        whole = 16 if in_fp8 else 8
        if odd := [size for size in (head_dim, width) if size % whole]:
            obstacle = f"the kernel takes head sizes that are multiples of {whole}, not {odd[0]}"
        run, plain = bind({"window": window, "width": width}, select.paged, paged_reference.attend)
        run = functools.partial(run, cascade=bool(cascade))
        design = "split-KV decoding" + " and flash attention for prompts" * (q_lengths is not None)
        kernel = Kernel(run, design, obstacle, hopper_only=in_fp8, simulator_since=(0, 12))
        main = {"q": q, "k_pages": pages[0], "page_table": table}
        results = dispatch(op, implementation, kernel, plain, (q, pages, rows, scoring, new), main)
        return tuple(results) if new else results[0]

    heads, kv_heads = _head_letters(q, k_pages, scoring)
    layouts = {"q": f".{heads}", "pages": f"..{kv_heads}", "rows": "", "scoring": heads}
    layouts["new"] = f".{kv_heads}"
    operands = q, tuple(caches.values()), rows, scoring, new_entries
    results = (layouts["q"], *[layouts["pages"]] * len(caches)) if new else layouts["q"]
    named = dict(zip(layouts, operands, strict=True))
    result = arguments.on_each_device(op, attend, named, layouts, results)
    return (*result, None) if new and is_latent else result


def _checked_new(
    op: str, new: Any, q: jax.Array, cache: jax.Array, is_latent: bool = False
) -> tuple[jax.Array, ...]:
    """Returns the new entries of each cache, or none."""
    if new is None:
        return ()
    check_pair(op, "new", new, "(k, None)" if is_latent else "(k, v)")
    if (new[1] is None) != is_latent:
        raise ValueError(f"{op}: new has None for its values exactly if value_dim is given")
    entries = tuple(new[: 1 if is_latent else 2])
    check_same_float_dtype(op, q=q, **dict(zip(("new_k", "new_v"), entries, strict=False)))
    for entry in entries:
        check_shape(op, "each of new", entry, (*q.shape[:-2], *cache.shape[2:]))
    return entries


def _head_letters(q: jax.Array, cache: jax.Array, scoring: Scoring) -> tuple[str, str]:
    """Returns the head letter of the queries' layout and of the cache's.

    A single K/V head is copied to every device.
    """
    shares = arguments.head_shares((q, -2), (cache, 2), (scoring.slopes, 0), (scoring.sinks, 0))
    if cache.shape[2] == 1:
        return "h", "."
    return (".", ".") if cache.shape[2] % shares else ("h", "h")
