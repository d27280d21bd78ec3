"""Picks the attention kernels of the target's tier."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp

from pallas_kernels.attention import reference
from pallas_kernels.attention.common.cache import DecodingRows
from pallas_kernels.attention.paging import PagedRows
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.attention.sm80 import backward as sm80_backward
from pallas_kernels.attention.sm80 import decode as sm80_decode
from pallas_kernels.attention.sm80 import forward as sm80_forward
from pallas_kernels.attention.sm80 import prefill as sm80_prefill
from pallas_kernels.attention.sm90 import backward as sm90_backward
from pallas_kernels.attention.sm90 import backward_fused, wide_backward, wide_decode, wide_forward
from pallas_kernels.attention.sm90 import decode as sm90_decode
from pallas_kernels.attention.sm90 import forward as sm90_forward
from pallas_kernels.attention.sm90 import prefill as sm90_prefill
from pallas_kernels.attention.tiles import MAX_SUMS, backward_launches, column_ranges
from pallas_kernels.dispatch import bind
from pallas_kernels.gpu.mosaic import TMA_ALIGNMENT
from pallas_kernels.target import Target

_FEW_TOKENS = 8


def attend(q: Any, k: Any, v: Any, *others: Any, target: Target, **options: Any) -> Any:
    if not target.portable:
        kernel = wide_forward.attend if _is_wide(k, v) else sm90_forward.attend
        return kernel(q, k, v, *others, target=target, **options)
    parts = [
        sm80_forward.attend(q, k, v[..., each.start : each.stop], *others, target=target, **options)
        for each in column_ranges(v.shape[3])
    ]
    return _side_by_side(part[0] for part in parts), *parts[0][1:]


def gradients(operands: tuple[Any, ...], deterministic: bool, target: Target) -> list[Any]:
    """Returns `[d_q, d_k, d_v]`."""
    q, k, v, *_, mask, scoring = operands
    may_fuse = not (deterministic or target.portable or scoring.is_crowded)
    if may_fuse and backward_fused.suits(k, v, mask.window):
        return backward_fused.gradients(*operands, target=target)
    launches = backward_launches(max(k.shape[3], v.shape[3]))
    kernel: Any = sm80_backward.gradients
    if not target.portable:
        kernel = wide_backward.gradients if _is_wide(k, v) else sm90_backward.gradients
    run = functools.partial(kernel, *operands, target=target)
    if target.portable and _is_wide(k, v):
        return [
            _side_by_side(run(wanted=wanted, columns=each)[0] for each in column_ranges(x.shape[3]))
            for wanted, x in zip(launches, (q, k, v), strict=True)
        ]
    return [x for wanted in launches for x in run(wanted=wanted)]


def decode(
    q: Any,
    k: Any,
    v: Any,
    lengths: Any,
    scoring: Scoring,
    new: tuple[Any, ...],
    *,
    target: Target,
    window: int | None,
) -> Any:
    rows = DecodingRows(lengths)

    def run(kernels: _Kernels, caches: Any, new: Any) -> Any:
        return kernels.decode(q, caches, rows, scoring, new, target=target, window=window)

    if new and q.shape[-1] % TMA_ALIGNMENT:  # The kernel sees only a padded copy of the cache.
        caches = tuple(reference.appended((k, v), new, lengths))
        return _by_columns(run, caches, (), q.shape[-1], target)[0], *caches
    return _by_columns(run, (k, v), new, q.shape[-1], target)


def paged(
    q: Any,
    caches: tuple[Any, ...],
    rows: PagedRows,
    scoring: Scoring,
    new: tuple[Any, ...],
    *,
    target: Target,
    cascade: bool,
    window: int | None,
    width: int,
) -> Any:
    """Runs paged attention in two launches: decoding rows and cache writes, and then prompts.

    A few tokens, as in a draft, would leave most SMs idle there. So they are written first, and
    then each decodes as a row of its own, whose keys can be split.
    """
    options: dict[str, Any] = {"target": target, "window": window}
    k = caches[0]

    def run(kernels: _Kernels, caches: Any, new: Any) -> Any:
        write = functools.partial(kernels.decode, **options)
        decode = write if target.portable else functools.partial(write, cascades=cascade)
        if rows.q_lengths is None:
            return decode(q, caches, DecodingRows(rows.kv_lengths, rows.page_table), scoring, new)
        if len(q) <= _FEW_TOKENS:
            if new:
                nobody = jnp.full_like(rows.kv_lengths[:1], -1)
                writing = DecodingRows(nobody, rows.page_table[:1], nobody, rows.places(len(q), k))
                caches = write(q, caches, writing, scoring, new)[1:]
            each = rows.by_token(len(q))
            decoding = DecodingRows(each.kv_lengths, each.page_table)
            return *decode(q, caches, decoding, scoring), *caches[: len(new)]
        places = rows.places(len(q), k, least=2) if new else None
        decodes = (rows.q_lengths == 1) & (rows.first_tokens < len(q))
        tokens = jnp.where(decodes, rows.first_tokens, -1)
        decoding = DecodingRows(rows.kv_lengths, rows.page_table, tokens, places)
        out, *written = decode(q, caches, decoding, scoring, new)
        caches = written or caches
        return kernels.prefill(out, q, caches[0], caches[-1], rows, scoring, **options), *written

    return _by_columns(run, caches, new, width, target)


class _Kernels(NamedTuple):
    """The kernels for some columns of the values in a cache."""

    decode: Callable[..., Any]
    prefill: Callable[..., Any]


def _by_columns(
    run: Callable[[_Kernels, Any, Any], Any], caches: Any, new: Any, width: int, target: Target
) -> tuple[Any, ...]:
    """Calls `run(kernels, caches, new)` as often as the tier needs for a result of this width.

    Only the first call writes the new entries.
    """
    if target.portable:
        kernels = sm80_decode.decode, sm80_prefill.attend
        pairs = (bind({"columns": each}, *kernels) for each in column_ranges(width))
        launches = [_Kernels(decode, prefill) for decode, prefill in pairs]
    elif (is_latent := len(caches) == 1) or _is_wide(*caches):
        prefill = functools.partial(wide_forward.prefill, is_latent=is_latent)
        launches = [_Kernels(functools.partial(wide_decode.decode, width=width), prefill)]
    else:
        launches = [_Kernels(sm90_decode.decode, sm90_prefill.attend)]
    out, *written = run(launches[0], caches, new)
    others = (run(each, tuple(written) or caches, ())[0] for each in launches[1:])
    return _side_by_side([out, *others]), *written


def _is_wide(k: Any, v: Any) -> bool:
    return max(k.shape[3], v.shape[3]) > MAX_SUMS


def _side_by_side(parts: Iterable[Any]) -> Any:
    return jnp.concatenate(list(parts), axis=-1)
