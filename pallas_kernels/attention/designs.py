"""Picks the attention kernels of the target's tier."""

import functools
from typing import Any

from pallas_kernels.attention import (
    reference,
    sm80_backward,
    sm80_decode,
    sm80_forward,
    sm90_backward,
    sm90_decode,
    sm90_forward,
    sm90_one_pass,
)
from pallas_kernels.mosaic import TMA_ALIGNMENT
from pallas_kernels.target import Target


def attend(*operands: Any, target: Target, **options: Any) -> Any:
    kernel = sm80_forward.attend if target.portable else sm90_forward.attend
    return kernel(*operands, target=target, **options)


def gradients(
    operands: tuple[Any, ...], scale: float, deterministic: bool, target: Target
) -> list[Any]:
    """Returns `[d_q, d_k, d_v]`."""
    q, k, *_, mask, dropout = operands
    if not (deterministic or target.portable or dropout) and sm90_one_pass.suits(q, k, mask.window):
        return sm90_one_pass.gradients(*operands, scale=scale, target=target)
    kernel = sm80_backward.gradients if target.portable else sm90_backward.gradients
    run = functools.partial(kernel, *operands, scale=scale, target=target)
    return [*run(of_keys=False), *run(of_keys=True)]


def decode(
    q: Any, k: Any, v: Any, lengths: Any, new: tuple[Any, ...], *, target: Target, **options: Any
) -> Any:
    kernel = sm80_decode.decode if target.portable else sm90_decode.decode
    if new and q.shape[-1] % TMA_ALIGNMENT:  # The kernel sees only a padded copy of the cache.
        k, v = reference.appended((k, v), new, lengths)
        return *kernel(q, k, v, lengths, target=target, **options), k, v
    return kernel(q, k, v, lengths, new, target=target, **options)
