"""Picks the attention kernels of the target's tier."""

import functools
from typing import Any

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
from pallas_kernels.attention.sm90 import backward_fused
from pallas_kernels.attention.sm90 import decode as sm90_decode
from pallas_kernels.attention.sm90 import forward as sm90_forward
from pallas_kernels.attention.sm90 import prefill as sm90_prefill
from pallas_kernels.attention.tiles import backward_launches
from pallas_kernels.gpu.mosaic import TMA_ALIGNMENT
from pallas_kernels.target import Target

_FEW_TOKENS = 8


def attend(*operands: Any, target: Target, **options: Any) -> Any:
    kernel = sm80_forward.attend if target.portable else sm90_forward.attend
    return kernel(*operands, target=target, **options)


def gradients(operands: tuple[Any, ...], deterministic: bool, target: Target) -> list[Any]:
    """Returns `[d_q, d_k, d_v]`."""
    _, k, v, *_, mask, scoring = operands
    may_fuse = not (deterministic or target.portable or scoring.is_crowded)
    if may_fuse and backward_fused.suits(k, v, mask.window):
        return backward_fused.gradients(*operands, target=target)
    kernel = sm80_backward.gradients if target.portable else sm90_backward.gradients
    launches = backward_launches(max(k.shape[3], v.shape[3]))
    return [x for wanted in launches for x in kernel(*operands, wanted=wanted, target=target)]


def decode(
    q: Any,
    k: Any,
    v: Any,
    lengths: Any,
    scoring: Scoring,
    new: tuple[Any, ...],
    *,
    target: Target,
    **options: Any,
) -> Any:
    kernel = sm80_decode.decode if target.portable else sm90_decode.decode
    if new and q.shape[-1] % TMA_ALIGNMENT:  # The kernel sees only a padded copy of the cache.
        k, v = reference.appended((k, v), new, lengths)
        return *kernel(q, k, v, DecodingRows(lengths), scoring, target=target, **options), k, v
    return kernel(q, k, v, DecodingRows(lengths), scoring, new, target=target, **options)


def paged(
    q: Any,
    k: Any,
    v: Any,
    rows: PagedRows,
    scoring: Scoring,
    new: tuple[Any, ...],
    *,
    target: Target,
    cascade: bool,
    **options: Any,
) -> Any:
    """Runs paged attention in two launches: decoding rows and cache writes, and then prompts.

    A few tokens, as in a draft, would leave most SMs idle there. So they are written first, and
    then each decodes as a row of its own, whose keys can be split.
    """
    write: Any = sm80_decode.decode if target.portable else sm90_decode.decode
    decode = write if target.portable else functools.partial(write, cascades=cascade)
    prefill = sm80_prefill.attend if target.portable else sm90_prefill.attend
    if rows.q_lengths is None:
        decoding = DecodingRows(rows.kv_lengths, rows.page_table)
        return decode(q, k, v, decoding, scoring, new, target=target, **options)
    if len(q) <= _FEW_TOKENS:
        if new:
            nobody = jnp.full_like(rows.kv_lengths[:1], -1)
            writing = DecodingRows(nobody, rows.page_table[:1], nobody, rows.places(len(q), k))
            _, k, v = write(q, k, v, writing, scoring, new, target=target, **options)
        each = rows.by_token(len(q))
        decoding = DecodingRows(each.kv_lengths, each.page_table)
        return *decode(q, k, v, decoding, scoring, target=target, **options), *(k, v)[: len(new)]
    places = rows.places(len(q), k, least=2) if new else None
    tokens = jnp.where((rows.q_lengths == 1) & (rows.first_tokens < len(q)), rows.first_tokens, -1)
    decoding = DecodingRows(rows.kv_lengths, rows.page_table, tokens, places)
    out, *caches = decode(q, k, v, decoding, scoring, new, target=target, **options)
    return prefill(out, q, *(caches or (k, v)), rows, scoring, target=target, **options), *caches
