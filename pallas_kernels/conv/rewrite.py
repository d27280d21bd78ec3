"""Restates a convolution with few channels as an equal one that fills the tensor cores' tiles.

*Grouping* takes neighbouring pixels of the result for one pixel with more channels, whose weights
are shifted copies. *Folding* moves the phases of the strides into the input's channels, which
costs one copy of the input. A stem of 3 channels gets both.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.conv.window import Slide, Window
from pallas_kernels.gpu.mosaic import PANEL
from pallas_kernels.matmul.tiles import row_time
from pallas_kernels.shapes import cdiv, pad_to_multiple


@dataclasses.dataclass(frozen=True)
class Rewrite:
    original: Window
    group: int
    folds: bool

    @classmethod
    def choose(cls, window: Window, channels: int, filters: int) -> "Rewrite":
        across = window[1]
        dense = all(slide.dilation == 1 for slide in window)
        folds = dense and channels <= PANEL // 2

        def fits(group: int) -> bool:
            in_place = folds or across.size % (group * across.stride) == 0
            return dense and in_place and across.outputs % group == 0 and group * filters <= 1024

        def time(rewrite: Rewrite) -> float:
            phases = math.prod(slide.stride for slide in rewrite._grouped) if folds else 1
            steps = math.prod(slide.taps for slide in rewrite.window) * cdiv(
                channels * phases, PANEL
            )
            return row_time(steps, rewrite.group * filters) / rewrite.group

        groups = [1, *filter(fits, range(2, 17))]
        return min((cls(window, group, folds) for group in groups), key=time)

    @property
    def _grouped(self) -> Window:
        down, across = self.original
        return down, dataclasses.replace(
            across,
            taps=across.taps + (self.group - 1) * across.stride,
            stride=self.group * across.stride,
            outputs=across.outputs // self.group,
        )

    @property
    def window(self) -> Window:
        down, across = map(_folded, self._grouped) if self.folds else self._grouped
        return down, across

    def input(self, x: jax.Array) -> jax.Array:
        if not self.folds:
            return x
        sides = [
            (s.before, _folded(s).size * s.stride - s.size - s.before, 0) for s in self._grouped
        ]
        return self._fold(lax.pad(x, x.dtype.type(0), [(0, 0, 0), *sides, (0, 0, 0)])[..., None])[
            ..., 0
        ]

    def weights(self, w: jax.Array) -> jax.Array:
        """Rewrites weights of the shape `[sets, height, width, in, out]`."""
        step = self.original[1].stride
        last = self.group - 1
        shifts = ((i * step, (last - i) * step) for i in range(self.group))
        w = jnp.concatenate([jnp.pad(w, [(0, 0), (0, 0), s, (0, 0), (0, 0)]) for s in shifts], -1)
        if not self.folds:
            return w
        return self._fold(pad_to_multiple(w, *(slide.stride for slide in self._grouped), 1, 1))

    def bias(self, bias: jax.Array) -> jax.Array:
        return jnp.tile(bias, self.group)

    def result(self, y: jax.Array) -> jax.Array:
        return y.reshape(*y.shape[:2], self.window[1].outputs, -1)

    def _fold(self, x: jax.Array) -> jax.Array:
        count, height, width, _, last = x.shape
        down, across = self._grouped
        height = height // down.stride
        width = width // across.stride
        phases = x.reshape(count, height, down.stride, width, -1, last).swapaxes(2, 3)
        return phases.reshape(count, height, width, -1, last)


def _folded(slide: Slide) -> Slide:
    taps = cdiv(slide.taps, slide.stride)
    return Slide(slide.outputs + taps - 1, taps, 1, 1, 0, slide.outputs)


def transposed(w: jax.Array, window: Window) -> tuple[jax.Array, Window]:
    """Returns the convolution of the cotangent that gives the input's gradient, with stride 1.

    Each phase of the rows has a set of weights, and the phases of the columns are channels. So
    the weights are `[row phases, height, width, out, column phases * in]`.
    """
    slides = []
    for axis, slide in ((1, window[1]), (0, window[0])):
        stride = slide.stride
        ahead = slide.reach - 1 - slide.before
        gaps, dilation = (slide.dilation - 1, 1) if stride > 1 else (0, slide.dilation)
        spread = slide.taps + (slide.taps - 1) * gaps
        lead = stride - 1 - ahead % stride
        taps = cdiv(lead + spread, stride)
        sides = [(0, 0, 0)] * w.ndim
        sides[axis] = lead, taps * stride - lead - spread, gaps
        w = lax.pad(jnp.flip(w, axis), w.dtype.type(0), sides)
        w = jnp.flip(w.reshape(*w.shape[:axis], taps, stride, *w.shape[axis + 1 :]), axis + 1)
        slides.append(
            Slide(slide.outputs, taps, 1, dilation, ahead // stride, cdiv(slide.size, stride))
        )
    w = w.transpose(1, 0, 2, 5, 3, 4)
    return w.reshape(*w.shape[:4], -1), (slides[1], slides[0])
