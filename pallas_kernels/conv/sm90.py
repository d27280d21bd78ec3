"""Convolution on Hopper: the GEMM's kernel, with boxes of pixels as the rows of A.

K runs over the taps and the channels. For each tap the producer copies the same box, shifted, so
the patch matrix exists only in shared memory.

Thread blocks share no weights by multicast, which is slower at 128 channels.
"""

import dataclasses
import functools
import math

import jax
from jax.experimental import pallas as pl

from pallas_kernels.conv import boxes
from pallas_kernels.conv.boxes import Box
from pallas_kernels.conv.window import Window
from pallas_kernels.gpu.mosaic import MMA_ROWS, PANEL, TMA_ALIGNMENT, Index, Ref, Tile, div
from pallas_kernels.matmul.common import operands
from pallas_kernels.matmul.problem import Output, Problem
from pallas_kernels.matmul.sm90 import gemm as sm90
from pallas_kernels.matmul.tiles import Tiles, choose_tiles
from pallas_kernels.shapes import cdiv, round_up
from pallas_kernels.target import Target


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Sliding(Problem):
    """A matmul whose `a` is images by phase, which a window slides over."""

    window: Window = jax.tree.static()
    box: Box = jax.tree.static()

    @property
    def pixels(self) -> tuple[int, ...]:
        """The result's batch, height and width."""
        return self.a.shape[0], *(slide.outputs for slide in self.window)

    @property
    def taps(self) -> int:
        return math.prod(slide.taps for slide in self.window)

    @property
    def panels(self) -> int:
        """How many panels of channels each tap has."""
        return cdiv(self.a.shape[-1], PANEL)

    @property
    def batch(self) -> int:
        return self.outputs[0].weights[0].shape[0] // self.taps

    @property
    def m(self) -> int:
        return math.prod(self.box.counts(self.pixels)) * MMA_ROWS

    @property
    def k(self) -> int:
        return self.taps * self.panels * PANEL


def convolve(
    x: jax.Array,
    output: Output,
    window: Window,
    keeps_products: bool,
    target: Target,
    tiles: Tiles | None = None,
) -> tuple[jax.Array, ...]:
    """Convolves with `[sets, height, width, in, out]`, into `[batch, height, sets, width, out]`.

    A strided convolution's gradient has several sets, each for one phase of the rows.
    """
    [w] = output.weights
    down, across = window
    pixels = len(x), down.outputs, across.outputs
    filters = w.shape[-1]
    shape = len(x), down.outputs, len(w), across.outputs, 1
    residual = jax.tree.map(lambda each: each.reshape(*shape, filters), output.residual)
    output = dataclasses.replace(output, weights=(w.reshape(-1, *w.shape[-2:]),), residual=residual)
    problem = Sliding(
        boxes.by_phase(x, window),
        (output,),
        x.dtype,
        keeps_products=keeps_products,
        window=window,
        box=boxes.choose_box(pixels),
    )
    tiles = tiles or dataclasses.replace(choose_tiles(problem, target.sms, False), cluster=1)
    result = jax.ShapeDtypeStruct((*shape, round_up(filters, TMA_ALIGNMENT)), x.dtype)
    out_type = (result,) * len(problem.result_widths)
    block = functools.partial(_Block, target=target)
    return tuple(
        y[..., 0, :filters] for y in sm90.launch(block, "conv", problem, out_type, tiles, target)
    )


@dataclasses.dataclass(frozen=True)
class _Block(sm90.Block[None]):
    problem: Sliding
    target: Target

    def corner(self, row: Index) -> tuple[Index, Index, Index]:
        return self.problem.box.corner(self.problem.pixels, div(row, MMA_ROWS))

    def fetch(
        self, first_step: Index, batch: Index, first_k: Index, row: Index, index: int, column: Index
    ) -> None:
        problem = self.problem
        down, across = problem.window
        corners = [self.corner(row + i * MMA_ROWS) for i in range(sm90.CONSUMERS)]

        @pl.loop(0, problem.taps)
        def _(tap: jax.Array) -> None:
            tap_y = div(tap, across.taps)
            dy, y_phase = boxes.tap_offset(down, tap_y)
            dx, x_phase = boxes.tap_offset(across, tap - tap_y * across.taps)

            @pl.loop(0, problem.panels)
            def _(panel: jax.Array) -> None:
                slot = self.ring.claim(first_step + tap * problem.panels + panel)
                for i, (image, y, x) in enumerate(corners):
                    start = image, y + dy, y_phase, x + dx, x_phase, panel * PANEL
                    landed = self.ring.full.at[slot]
                    boxes.load(problem.a, start, problem.box, self.a[slot, i], landed, self.target)
                [w] = problem.outputs[0].weights
                matrix = batch * problem.taps + tap
                b = operands.panel_of(w, matrix, column, self.tiles.n, panel, k_last=False)
                self.fetch_shared(b, self.b[slot, 0].tma, slot)

    def load_panel(self, source: Ref, where: sm90.PanelPlace, staging: Tile, landed: Ref) -> None:
        boxes.load(source, self._start(*where), self.problem.box, staging, landed, self.target)

    def store_panel(
        self, value: jax.Array, staging: Tile, result: Ref, where: sm90.PanelPlace
    ) -> None:
        boxes.store(value, staging, result, self._start(*where), self.problem.box, self.target)

    def _start(self, batch: Index, row: Index, column: Index) -> tuple[Index, ...]:
        image, y, x = self.corner(row)
        return image, y, batch, x, 0, column
