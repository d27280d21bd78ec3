"""The weight-only kernel for few rows, where reading and unpacking the weights is all the work.

Every strip has a warpgroup of its own, so that one's unpacking hides another's latencies; or a
warpgroup is `alone`, and shares its SM with others. The split of K and the epilogue are the dense
kernel's.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.mosaic import MMA_ROWS, Index, div, mod
from pallas_kernels.matmul.common import operands
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.quantized import sm90_pipeline
from pallas_kernels.matmul.quantized.tiles import Tiles, decode_candidates, strips
from pallas_kernels.matmul.sm90 import split_k
from pallas_kernels.matmul.tuned import tiles_for
from pallas_kernels.target import Target


@functools.partial(jax.jit, static_argnames=("target", "tiles"))
def solve(problem: Problem, target: Target, tiles: Tiles | None = None) -> tuple[jax.Array, ...]:
    tiles = tiles or tiles_for("quant_decode", decode_candidates, target, problem)
    count = strips(problem, tiles.n)
    team_size = 1 if tiles.alone else count
    consumers = tiles.teams * team_size
    accumulator = plgpu.ACC((MMA_ROWS, tiles.m), jnp.float32)

    def main_loop(
        refs: Problem,
        column_tile: jax.Array,
        split: jax.Array,
        deliver: Callable[..., None],
        **scratch: Any,
    ) -> None:
        pipeline = sm90_pipeline.Pipeline(refs, tiles, target, **scratch)
        fetch = functools.partial(pipeline.fetch, 0, 0, column_tile, split)

        def refill(step: Index) -> None:
            following = step + tiles.stages
            fetch((following, jnp.minimum(following + 1, pipeline.steps)))

        if tiles.alone:
            fetch((0, min(tiles.stages, pipeline.steps)))
            multiply = functools.partial(pipeline.multiply, 0, 0, range(count), after_step=refill)
            sums = pl.run_scoped(multiply, *[accumulator] * count)
            pipeline.drain(1)
            return deliver(jnp.concatenate(sums))
        warpgroup = lax.axis_index("warpgroup")

        @pl.when(warpgroup == consumers)
        def _() -> None:
            fetch()
            pipeline.drain(1)

        @pl.when(warpgroup < consumers)
        def _() -> None:
            team = div(warpgroup, team_size)
            strip = mod(warpgroup, team_size)
            multiply = functools.partial(pipeline.multiply, 0, team, [strip])
            deliver(*pl.run_scoped(multiply, accumulator), warpgroup)

    results = split_k.launch(
        main_loop,
        "quant_decode",
        sm90_pipeline.in_panels(operands.aligned(problem, tiles.m, tiles.n)),
        (tiles.m, tiles.n, tiles.splits, tiles.teams),
        target,
        sm90_pipeline.scratch(problem, tiles, team_size),
        writers=consumers,
        warpgroups=1 if tiles.alone else consumers + 1,
    )
    return operands.trimmed(problem, results)
