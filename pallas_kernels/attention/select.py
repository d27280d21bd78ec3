"""Picks the attention kernels of the target's tier."""

import functools
from typing import Any

import jax.numpy as jnp

from pallas_kernels.attention import reference
from pallas_kernels.attention.common.cache import DecodingRows
from pallas_kernels.attention.paging import Rows
from pallas_kernels.attention.sm80 import backward as sm80_backward
from pallas_kernels.attention.sm80 import decode as sm80_decode
from pallas_kernels.attention.sm80 import forward as sm80_forward
from pallas_kernels.attention.sm80 import prefill as sm80_prefill
from pallas_kernels.attention.sm90 import backward as sm90_backward
from pallas_kernels.attention.sm90 import backward_fused
from pallas_kernels.attention.sm90 import decode as sm90_decode
from pallas_kernels.attention.sm90 import forward as sm90_forward
from pallas_kernels.attention.sm90 import prefill as sm90_prefill
from pallas_kernels.gpu.mosaic import TMA_ALIGNMENT
from pallas_kernels.target import Target


def attend(*operands: Any, target: Target, **options: Any) -> Any:
    kernel = sm80_forward.attend if target.portable else sm90_forward.attend
    return kernel(*operands, target=target, **options)


def gradients(
    operands: tuple[Any, ...], scale: float, deterministic: bool, target: Target
) -> list[Any]:
    """Returns `[d_q, d_k, d_v]`."""
    q, k, *_, mask, dropout = operands
    if not (deterministic or target.portable or dropout) and backward_fused.suits(
        q, k, mask.window
    ):
        return backward_fused.gradients(*operands, scale=scale, target=target)
    kernel = sm80_backward.gradients if target.portable else sm90_backward.gradients
    run = functools.partial(kernel, *operands, scale=scale, target=target)
    return [*run(of_keys=False), *run(of_keys=True)]


def decode(
    q: Any, k: Any, v: Any, lengths: Any, new: tuple[Any, ...], *, target: Target, **options: Any
) -> Any:
    kernel = sm80_decode.decode if target.portable else sm90_decode.decode
    if new and q.shape[-1] % TMA_ALIGNMENT:  # The kernel sees only a padded copy of the cache.
        k, v = reference.appended((k, v), new, lengths)
        return *kernel(q, k, v, DecodingRows(lengths), target=target, **options), k, v
    return kernel(q, k, v, DecodingRows(lengths), new, target=target, **options)


def paged(
    q: Any, k: Any, v: Any, rows: Rows, new: tuple[Any, ...], *, target: Target, **options: Any
) -> Any:
    """One launch serves the decoding rows and writes the cache, and a second serves prompts."""
    decode = sm80_decode.decode if target.portable else sm90_decode.decode
    prefill = sm80_prefill.attend if target.portable else sm90_prefill.attend
    if rows.q_lengths is None:
        decoding = DecodingRows(rows.kv_lengths, rows.page_table)
        return decode(q, k, v, decoding, new, target=target, **options)
    places = rows.places(len(q), k, least=2) if new else None
    tokens = jnp.where((rows.q_lengths == 1) & (rows.first_tokens < len(q)), rows.first_tokens, -1)
    decoding = DecodingRows(rows.kv_lengths, rows.page_table, tokens, places)
    out, *caches = decode(q, k, v, decoding, new, target=target, **options)
    return prefill(out, q, *(caches or (k, v)), rows, target=target, **options), *caches
