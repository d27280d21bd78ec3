"""Picks the attention kernels of the target's tier."""

from typing import Any

from pallas_kernels.attention import (
    reference,
    sm80_backward,
    sm80_decode,
    sm80_forward,
    sm90_backward,
    sm90_decode,
    sm90_forward,
)
from pallas_kernels.mosaic import TMA_ALIGNMENT
from pallas_kernels.target import Target


def attend(*operands: Any, target: Target, **options: Any) -> Any:
    kernel = sm80_forward.attend if target.portable else sm90_forward.attend
    return kernel(*operands, target=target, **options)


def gradients(*operands: Any, target: Target, **options: Any) -> Any:
    kernel = sm80_backward.gradients if target.portable else sm90_backward.gradients
    return kernel(*operands, target=target, **options)


def decode(
    q: Any, k: Any, v: Any, lengths: Any, new: tuple[Any, ...], *, target: Target, **options: Any
) -> Any:
    kernel = sm80_decode.decode if target.portable else sm90_decode.decode
    if new and q.shape[-1] % TMA_ALIGNMENT:  # The kernel sees only a padded copy of the cache.
        k, v = reference.appended((k, v), new, lengths)
        return *kernel(q, k, v, lengths, target=target, **options), k, v
    return kernel(q, k, v, lengths, new, target=target, **options)
