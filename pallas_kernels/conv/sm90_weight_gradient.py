"""The weights' gradient on Hopper: the GEMM's kernel, on `patches.T @ cotangent`.

Each consumer holds 64 channels of one tap. K runs over the result's pixels, and is split over the
SMs. A wide tile of B can be filled only from a plain matrix, so the pixels come in *strips*: one
position of many images, or a run of one row.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.conv import boxes
from pallas_kernels.conv.boxes import Box
from pallas_kernels.conv.sm90 import Sliding
from pallas_kernels.conv.window import Window
from pallas_kernels.gpu.mosaic import PANEL, TMA_ALIGNMENT, Index, Tile, div, mod, span
from pallas_kernels.matmul.problem import Output
from pallas_kernels.matmul.sm90 import gemm as sm90
from pallas_kernels.matmul.tiles import Tiles, choose_tiles
from pallas_kernels.shapes import pad_to_multiple
from pallas_kernels.target import Target

# A step's time by the length of its strips, since shorter ones take more copies.
_STEP_TIME = {64: 1.0, 32: 1.02, 16: 1.2, 8: 1.8}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class _Correlation(Sliding):
    """The weights' gradient as a matmul. The box is a strip, and B is the result's cotangent."""

    @property
    def batch(self) -> int:
        return 1

    @property
    def m(self) -> int:
        return self.taps * self.panels * PANEL

    @property
    def k(self) -> int:
        return math.prod(self.box.counts(self.pixels)) * math.prod(self.box)


def correlate(
    x: jax.Array, d_y: jax.Array, window: Window, target: Target, tiles: Tiles | None = None
) -> jax.Array:
    """Returns the weights' gradient, as float32 `[height, width, in, out]`."""
    strip = _choose_strip(d_y.shape[:3])
    blocks = [TMA_ALIGNMENT if side > 1 else 1 for side in strip]
    output = Output((pad_to_multiple(d_y, *blocks, PANEL),))
    images = boxes.by_phase(x, window)
    problem = _Correlation(
        images, (output,), jnp.float32, transpose_a=True, window=window, box=strip
    )
    pieces = PANEL // math.prod(strip)
    tiles = tiles or dataclasses.replace(choose_tiles(problem, target.sms), cluster=1)
    tiles = dataclasses.replace(tiles, pieces=pieces)
    block = functools.partial(_Block, target=target)
    [d_w] = sm90.solve_with(block, "conv_weight_gradient", problem, tiles, target)
    d_w = d_w.reshape(*(slide.taps for slide in window), problem.panels * PANEL, -1)
    return d_w[:, :, : x.shape[-1], : d_y.shape[-1]]


def _choose_strip(pixels: tuple[int, ...]) -> Box:
    def time(strip: Box) -> float:
        length = math.prod(strip)
        return math.prod(strip.counts(pixels)) * length * _STEP_TIME[length]

    return min((box for n in _STEP_TIME for box in (Box(1, 1, n), Box(n, 1, 1))), key=time)


@dataclasses.dataclass(frozen=True)
class _Block(sm90.Block[None]):
    problem: _Correlation
    target: Target

    def fetch(
        self, first_step: Index, batch: Index, first_k: Index, row: Index, index: int, column: Index
    ) -> None:
        problem = self.problem
        down, across = problem.window
        strip = problem.box
        [d_y] = problem.outputs[0].weights
        length = math.prod(strip)
        sources = []
        for i in range(sm90.CONSUMERS):  # Past the last tap, the rows are never stored.
            tap, panel = (f(div(row, PANEL) + i, problem.panels) for f in (div, mod))
            dy, y_phase = boxes.tap_offset(down, div(tap, across.taps))
            dx, x_phase = boxes.tap_offset(across, mod(tap, across.taps))
            sources.append((dy, y_phase, dx, x_phase, panel * PANEL))

        @pl.loop(0, self.k_steps)
        def _(step: jax.Array) -> None:
            slot = self.ring.claim(first_step + step)
            for piece in range(self.tiles.pieces):
                number = (first_k + step) * self.tiles.pieces + piece
                image, y, x = strip.corner(problem.pixels, number)
                rows = pl.ds(piece * length, length)
                landed = self.ring.full.at[slot]
                for i, (dy, y_phase, dx, x_phase, channel) in enumerate(sources):
                    start = image, y + dy, y_phase, x + dx, x_phase, channel
                    tile: Tile = self.a[slot, i, rows]
                    boxes.load(problem.a, start, strip, tile, landed, self.target)
                where = (
                    (span(image, length), y, x) if strip.images > 1 else (image, y, span(x, length))
                )
                b = d_y.at[*where, span(column, self.tiles.n)]
                self.fetch_shared(b, self.b[slot, 0, rows].tma, slot)
