"""Moves boxes of pixels between images and shared memory, where they are rows of a matrix.

TMA fills what lies outside the images with zeros, which is the convolution's padding. It is given
no strides, so images are viewed as `[batch, height / s, s, width / t, t, channels]`, and a box
reads one *phase* of each stride.
"""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.conv.window import Slide, Window
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import (
    MMA_ROWS,
    PANEL,
    TMA_ALIGNMENT,
    Index,
    Ref,
    Tile,
    div,
    mod,
    span,
)
from pallas_kernels.shapes import cdiv, pad_to_multiple
from pallas_kernels.target import Target


class Box(NamedTuple):
    images: int
    height: int
    width: int

    def counts(self, pixels: tuple[int, ...]) -> tuple[int, ...]:
        """Returns how many boxes cover each axis of `[batch, height, width]`."""
        return tuple(map(cdiv, pixels, self))

    def corner(self, pixels: tuple[int, ...], index: Index) -> tuple[Index, Index, Index]:
        """Returns a box's first pixel.

        Boxes are numbered in storage order, on past the last image.
        """
        _, down, across = self.counts(pixels)
        row = div(index, across)
        return (
            div(row, down) * self.images,
            mod(row, down) * self.height,
            mod(index, across) * self.width,
        )


def choose_box(pixels: tuple[int, ...]) -> Box:
    """Returns the box of 64 pixels that wastes least at the edges, and of those the widest."""
    sides = [MMA_ROWS >> shift for shift in range(7)]
    options = (Box(*box[::-1]) for box in itertools.product(sides, repeat=3))
    full = (box for box in options if math.prod(box) == MMA_ROWS)
    return min(full, key=lambda box: math.prod(box.counts(pixels)))


def by_phase(x: jax.Array, window: Window) -> jax.Array:
    """Returns the images with an axis for the phase of each stride.

    That copies nothing, unless a stride does not divide its side or 8 the channels.
    """
    down, across = (slide.stride for slide in window)
    x = pad_to_multiple(x, down, across, TMA_ALIGNMENT)
    return x.reshape(len(x), x.shape[1] // down, down, x.shape[2] // across, across, x.shape[3])


def tap_offset(slide: Slide, tap: Index) -> tuple[Index, Index]:
    """Returns what a tap adds to an output's position, in strides, and the phase that it reads."""
    strides_before = cdiv(max(slide.before, 0), slide.stride)  # `div` takes nothing negative.
    position = tap * slide.dilation + (strides_before * slide.stride - slide.before)
    return div(position, slide.stride) - strides_before, mod(position, slide.stride)


def load(
    images: Ref, start: tuple[Index, ...], box: Box, tile: Tile, landed: Ref, target: Target
) -> None:
    """Starts copying a panel of channels of the box at `start`, which has all six indices."""
    if not target.interpret:
        source = _window(images, start, box)
        return plgpu.copy_gmem_to_smem(source, tile.tma.reshape(*box, PANEL), landed)
    # The simulator can neither reshape a ref nor start before an array.
    sizes = box.images, box.height, 1, box.width, 1, PANEL
    indices = jnp.ix_(*(first + jnp.arange(n) for first, n in zip(start, sizes, strict=True)))
    tile.mma[...] = mosaic.take(images[...], indices).reshape(tile.mma.shape)
    plgpu.commit_smem()
    plgpu.barrier_arrive(landed)


def store(
    value: jax.Array, staging: Tile, images: Ref, start: tuple[Index, ...], box: Box, target: Target
) -> None:
    """Starts copying a panel of channels from registers to the box at `start`."""
    if not target.interpret:
        shaped = Tile(staging.tma.reshape(*box, PANEL), staging.mma)
        return mosaic.store_panel(value, shaped, _window(images, start, box))
    image, y, y_phase, x, x_phase, channel = start
    staging.mma[...] = value.astype(images.dtype)
    plgpu.commit_smem()

    @pl.loop(0, box.images * box.height)
    def _(i: jax.Array) -> None:
        row = images.at[image + div(i, box.height), y + mod(i, box.height), y_phase]
        run = row.at[span(x, box.width), x_phase, span(channel, PANEL)]
        plgpu.copy_smem_to_gmem(staging[pl.ds(i * box.width, box.width)].tma, run)


def _window(images: Ref, start: tuple[Index, ...], box: Box) -> Any:
    image, y, y_phase, x, x_phase, channel = start
    # Mosaic drops an axis on which both the array and the box have size 1, and its bounds with it.
    for first, size, side in zip(
        (image, y, x), (images.shape[i] for i in (0, 1, 3)), box, strict=True
    ):
        if size == side == 1:
            channel = jnp.where(first == 0, channel, images.shape[-1])
    rows = span(y, box.height)
    columns = span(x, box.width)
    return images.at[span(image, box.images), rows, y_phase, columns, x_phase, span(channel, PANEL)]
