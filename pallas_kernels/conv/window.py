"""How a window slides over an image, for convolution and pooling."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

type Pair = int | Sequence[int]
type Padding = str | int | Sequence[int | Sequence[int]]


@dataclasses.dataclass(frozen=True)
class Slide:
    """Along one axis, tap `t` of output `o` reads input `o * stride + t * dilation - before`.

    What lies outside the input's `size` is padding.
    """

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    outputs: int

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def padding(self) -> tuple[int, int]:
        """The padding before and after. It is symmetric where possible, which cuDNN needs."""
        least = (self.outputs - 1) * self.stride + self.reach - self.size - self.before
        return self.before, min(max(self.before, least), least + self.stride - 1)


type Window = tuple[Slide, Slide]  # Down and across.


def checked_window(
    op: str, x: jax.Array, taps: Pair, stride: Pair, padding: Padding, dilation: Pair = 1
) -> Window:
    if x.ndim != 4:
        raise ValueError(f"{op}: x must be [batch, height, width, channels], not {x.shape}")
    named = {"window": taps, "stride": stride, "dilation": dilation}
    pairs = [_pair(op, name, value, least=1) for name, value in named.items()]
    down, across = (
        _slide(op, *axis) for axis in zip(x.shape[1:3], *pairs, _sides(op, padding), strict=True)
    )
    return down, across


def _slide(op: str, size: int, taps: int, stride: int, dilation: int, sides: Any) -> Slide:
    reach = (taps - 1) * dilation + 1
    if isinstance(sides, str):
        [sides] = jax.lax.padtype_to_pads([size], [reach], [stride], sides)
    if (padded := size + sum(sides)) < reach:
        raise ValueError(f"{op}: a window of {reach} does not fit in a padded side of {padded}")
    return Slide(size, taps, stride, dilation, int(sides[0]), int(padded - reach) // stride + 1)


def _sides(op: str, padding: Any) -> list[Any]:
    if isinstance(padding, str) and padding.upper() in ("SAME", "VALID"):
        return [padding.upper()] * 2
    axes = [padding] * 2 if isinstance(padding, int | np.integer) else padding
    if not isinstance(axes, tuple | list) or len(axes) != 2:
        raise ValueError(
            f"{op}: padding must be 'SAME', 'VALID', a number, or for each of the two axes a "
            f"number or a pair (before, after); not {padding!r}"
        )
    return [_pair(op, "padding", sides, least=0) for sides in axes]


def _pair(op: str, name: str, value: Any, least: int) -> list[int]:
    values = list(value) if isinstance(value, tuple | list) else [value] * 2
    if len(values) != 2 or not all(isinstance(n, int | np.integer) and n >= least for n in values):
        raise ValueError(f"{op}: {name} must be one or two integers from {least} up, not {value!r}")
    return [int(n) for n in values]
