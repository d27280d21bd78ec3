"""What feeds the Hopper kernels on packed weights, which compute `weights.T @ x.T`.

Only wgmma's left operand can come from registers, so the weights go there and the matmul is
transposed. A *producer* warpgroup fills two rings by TMA: one with packed weights and their
scales, one with activations. Each *consumer* warpgroup unpacks its own strips of the weights.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import (
    MMA_ROWS,
    PANEL,
    PER_ROW,
    WGMMA,
    Index,
    Ref,
    Tile,
    TileType,
    div,
    mod,
    span,
    spread,
)
from pallas_kernels.gpu.ring import Ring
from pallas_kernels.matmul.common import operands
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.quantized.tiles import Tiles, groups_per_step, step_size
from pallas_kernels.matmul.quantized.unpack import codes_per_word, dequantize, tables
from pallas_kernels.quant.quantized import Quantized, width_of
from pallas_kernels.shapes import cdiv, pad_to_multiple
from pallas_kernels.target import Target


def scratch(problem: Problem, tiles: Tiles, readers: int) -> dict[str, Any]:
    """Returns the scratch of a `Pipeline` in which this many consumers read each step."""
    w = problem.outputs[0].weights[0]
    count = problem.weights_per_output
    slots = tiles.stages, count
    dtype = w._words.dtype
    panel = mosaic.panel_width(problem.a.dtype)
    buffers = [plgpu.SMEM((*slots, groups_per_step(w), tiles.n), w.dtype)] * len(tables(w))
    return {
        "x": TileType((tiles.x_stages, tiles.x_panels, tiles.m, panel), problem.a.dtype),
        "words": TileType((*slots, tiles.n, mosaic.panel_width(dtype)), dtype),
        "tables": buffers,
        "x_barriers": Ring.barriers(tiles.x_stages, 1, readers),
        "w_barriers": Ring.barriers(tiles.stages, count * (1 + len(buffers)), readers),
    }


def in_panels(problem: Problem) -> Problem:
    """Reshapes the activations to `[1, M, panels, width]`, so one copy can fill several panels.

    There are two at least. Mosaic GPU drops an axis of size 1 from a copy, which then gives the
    first panel again in place of the zeros past the end.
    """
    width = mosaic.panel_width(problem.a.dtype)
    a = pad_to_multiple(problem.a, width if problem.k > width else 2 * width)
    return dataclasses.replace(problem, a=a.reshape(1, problem.m, -1, width))


@dataclasses.dataclass(frozen=True)
class Strip:
    """64 columns of a weight by one step of K, still packed, in a warpgroup's registers."""

    w: Quantized
    words: jax.Array
    tables: list[list[jax.Array]]  # Each group's scales, and any zero points.

    @classmethod
    def load(cls, w: Quantized, words: Ref, *tables: Ref) -> "Strip":
        def groups(ref: Ref) -> list[jax.Array]:
            return [plgpu.load(ref.at[group], layout=PER_ROW) for group in range(ref.shape[0])]

        return cls(w, plgpu.load(words, layout=_packed_layout(w)), list(map(groups, tables)))

    def scales(self, group: int) -> jax.Array:
        return self.tables[0][group].astype(jnp.float32)

    def panel(self, index: int, scaled: bool, target: Target) -> jax.Array:
        """Dequantizes 64 values of K. Unless `scaled`, the caller must scale their sums."""
        w = self.w
        count = PANEL // codes_per_word(w)

        def by_group(values: list[jax.Array]) -> jax.Array:
            width = min(w.group_size or PANEL, PANEL)
            starts = range(index * PANEL, (index + 1) * PANEL, width)
            rows = [values[start // w.group_size if w.group_size else 0] for start in starts]
            return jnp.concatenate([spread(row, (MMA_ROWS, width), 0) for row in rows], axis=1)

        words = self.words[:, index * count : (index + 1) * count]
        layouts = _packed_layout(w), WGMMA
        return dequantize(w, words, list(map(by_group, self.tables)), layouts, target, scaled)


def _packed_layout(w: Quantized) -> Any:
    return WGMMA if width_of(w.bits) == 4 else plgpu.Layout.WGMMA_8BIT


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """One thread block's rings. `turn` counts the tiles that it has done before."""

    problem: Problem
    tiles: Tiles
    target: Target
    _: dataclasses.KW_ONLY
    x: Tile
    words: Tile
    tables: list[Ref]
    x_barriers: tuple[Ref, Ref]
    w_barriers: tuple[Ref, Ref]

    @property
    def x_ring(self) -> Ring:
        return Ring(*self.x_barriers)

    @property
    def w_ring(self) -> Ring:
        return Ring(*self.w_barriers)

    @property
    def scheme(self) -> Quantized:
        """One of the weights, which are all packed alike."""
        return self.problem.outputs[0].weights[0]

    @property
    def steps(self) -> int:
        """Steps in this thread block's share of K. Past the end of K, TMA supplies zeros."""
        teams = self.tiles.teams
        return teams * cdiv(self.scheme._k, step_size(self.scheme) * self.tiles.splits * teams)

    @property
    def x_steps_per_step(self) -> int:
        return step_size(self.scheme) // (self.x.mma.shape[-1] * self.tiles.x_panels)

    def fetch(
        self,
        turn: Index,
        row: Index,
        column_tile: jax.Array,
        split: Index = 0,
        steps: tuple[Index, Index] | None = None,
    ) -> None:
        """Copies, in the producer, the operands of one tile or of this range of its `steps`."""

        def from_output(index: int, column: jax.Array) -> None:
            @pl.loop(*steps or (0, self.steps))
            def _(i: jax.Array) -> None:
                step = turn * self.steps + i
                k_step = split * self.steps + i
                self._fetch_weights(step, self.problem.outputs[index].weights, column, k_step)
                for part in range(parts := self.x_steps_per_step):
                    self._fetch_x(step * parts + part, row, k_step * parts + part)

        operands.with_output(self.problem, self.tiles.n, column_tile, from_output)

    def _fetch_weights(
        self, step: Index, weights: Sequence[Quantized], column: Index, k_step: Index
    ) -> None:
        slot = self.w_ring.claim(step)
        width = self.words.mma.shape[-1]
        landed = self.w_ring.full.at[slot]
        groups = groups_per_step(self.scheme)
        along = span(k_step * groups if self.scheme.group_size else 0, groups)
        across = span(column, self.tiles.n)
        for i, w in enumerate(weights):
            source = w._words.at[across, span(k_step * width, width)]
            plgpu.copy_gmem_to_smem(source, self.words[slot, i].tma, landed)
            for table, buffer in zip(tables(w), self.tables, strict=True):
                plgpu.copy_gmem_to_smem(table.at[along, across], buffer.at[slot, i], landed)

    def _fetch_x(self, x_step: Index, row: Index, k_step: Index) -> None:
        slot = self.x_ring.claim(x_step)
        panels = self.tiles.x_panels
        source = self.problem.a.at[0, span(row, self.tiles.m), span(k_step * panels, panels)]
        stage = self.x[slot].tma.transpose((1, 0, 2))
        plgpu.copy_gmem_to_smem(source, stage, self.x_ring.full.at[slot])

    def drain(self, turns: Index) -> None:
        self.w_ring.drain(turns * self.steps)
        self.x_ring.drain(turns * self.steps * self.x_steps_per_step)

    def release_strips(self, step: Index) -> None:
        """Gives a step's weights back. Call it after their use, since loads may be under way."""
        mosaic.finish_reading(self.target)
        self.w_ring.release(step)

    def take_strips(self, step: Index, own: Sequence[Index]) -> list[Strip]:
        slot = self.w_ring.wait(step)
        each = self.tiles.n // MMA_ROWS

        def load(strip: Index) -> Strip:
            place = slot, div(strip, each)
            columns = pl.ds(mod(strip, each) * MMA_ROWS, MMA_ROWS)
            tables = (buffer.at[*place, :, columns] for buffer in self.tables)
            return Strip.load(self.scheme, self.words.mma.at[*place, columns], *tables)

        return list(map(load, own))
