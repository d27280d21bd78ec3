"""Picks the attention kernels of the target's tier."""

from typing import Any

from pallas_kernels.attention import (
    sm80_backward,
    sm80_decode,
    sm80_forward,
    sm90_backward,
    sm90_decode,
    sm90_forward,
)
from pallas_kernels.target import Target


def attend(*operands: Any, target: Target, **options: Any) -> Any:
    kernel = sm80_forward.attend if target.portable else sm90_forward.attend
    return kernel(*operands, target=target, **options)


def gradients(*operands: Any, target: Target, **options: Any) -> Any:
    kernel = sm80_backward.gradients if target.portable else sm90_backward.gradients
    return kernel(*operands, target=target, **options)


def decode(*operands: Any, target: Target, **options: Any) -> Any:
    kernel = sm80_decode.decode if target.portable else sm90_decode.decode
    return kernel(*operands, target=target, **options)
