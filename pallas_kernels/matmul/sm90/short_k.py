"""The Hopper GEMM for a short K, where writing a tile takes a good part of its time.

A consumer rounds its finished tile, keeps it in registers, and writes one panel during each of the
next tile's first steps. That takes all its registers, which makes a long main loop slower.

From K = 2048 on, that costs 2% to 3% on an H100.
"""

import functools

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import MMA_ROWS, PANEL, WGMMA, Ref
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.sm90 import gemm as sm90
from pallas_kernels.matmul.tiles import Tiles

_PANELS = 4


def suits(problem: Problem, tiles: Tiles) -> bool:
    narrow = problem.a.dtype.itemsize == problem.out_dtype.itemsize == 2
    short = _PANELS * tiles.k <= problem.k <= 1024 and tiles.splits == 1
    return problem.is_plain and narrow and short and tiles.n == _PANELS * PANEL


class Block(sm90.Block[None]):
    def consume(self, consumer: jax.Array) -> None:
        plgpu.set_max_registers(232, action="increase")
        [result] = self.results
        turns = self.schedule.turns()

        def send(turn: jax.Array, index: int, panel: jax.Array) -> None:
            batch, row, column_tile = self.locate(turn)
            where = batch, row + consumer * MMA_ROWS, column_tile * self.tiles.n + index * PANEL
            # Wait for the copy that last used this staging panel.
            plgpu.wait_smem_to_gmem(1, wait_read_only=True)
            self.store_panel(panel, self.staging[consumer, index % 2], result, where)

        def take_turn(turn: jax.Array, unsent: list[jax.Array]) -> list[jax.Array]:
            def multiply(accumulator: Ref) -> jax.Array:
                step = functools.partial(self.step, turn * self.k_steps, consumer, [accumulator])
                for k, panel in enumerate(unsent):
                    step(k)
                    pl.when(turn > 0)(functools.partial(send, turn - 1, k, panel))
                pl.loop(_PANELS, self.k_steps)(step)
                return accumulator[...]

            tile = pl.run_scoped(multiply, plgpu.ACC((MMA_ROWS, self.tiles.n), "float32"))
            self.ring.release((turn + 1) * self.k_steps - 1)
            return [
                tile[:, i * PANEL : (i + 1) * PANEL].astype(result.dtype) for i in range(_PANELS)
            ]

        nothing = [mosaic.filled((MMA_ROWS, PANEL), 0, WGMMA, result.dtype)] * _PANELS
        for index, panel in enumerate(lax.fori_loop(0, turns, take_turn, nothing)):
            send(turns - 1, index, panel)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
