"""Picks the attention kernels of the target's tier."""

import functools
from typing import Any

import jax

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


def decode(*operands: Any, target: Target, **options: Any) -> tuple[jax.Array, ...]:
    """As `reference.decode`."""
    kernel = sm80_decode.decode if target.portable else sm90_decode.decode
    run = functools.partial(kernel, target=target, **options)

    def written_by_xla(q: Any, k: Any, v: Any, lengths: Any, new: Any) -> tuple[jax.Array, ...]:
        caches = reference.appended((k, v), new, lengths)
        return *run(q, *caches, lengths), *caches

    if not operands[-1]:
        return run(*operands)
    if operands[0].shape[-1] % TMA_ALIGNMENT:  # The kernel sees only a padded copy of the cache.
        return written_by_xla(*operands)
    in_place = jax.custom_batching.custom_vmap(lambda *operands: run(*operands))

    @in_place.def_vmap
    def _(size: int, batched: list[Any], *operands: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda each: 0 if each else None, tuple(batched))
        return jax.vmap(written_by_xla, axes)(*operands), (True,) * 3

    return in_place(*operands)
