"""The weight-only kernel for few rows, where reading and unpacking the weights is all the work.

Every strip has a warpgroup of its own, so that one's unpacking hides another's latencies; or a
warpgroup is `alone`, and shares its SM with others. The split of K and the epilogue are the dense
kernel's.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.mosaic import MMA_ROWS, WGMMA, Index, Ref, div, filled, mod, spread
from pallas_kernels.matmul.common import operands
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.quantized import sm90_pipeline
from pallas_kernels.matmul.quantized.sm90_pipeline import Pipeline, Strip
from pallas_kernels.matmul.quantized.tiles import Tiles, decode_candidates, groups_per_step, strips
from pallas_kernels.matmul.sm90 import split_k
from pallas_kernels.matmul.tuned import tiles_for
from pallas_kernels.target import Target

_MOST_SUMS = 32  # Rows times groups in a step, up to which a group's sums are scaled.


@functools.partial(jax.jit, static_argnames=("target", "tiles"))
def solve(problem: Problem, target: Target, tiles: Tiles | None = None) -> tuple[jax.Array, ...]:
    tiles = tiles or tiles_for("quant_decode", decode_candidates, target, problem)
    count = strips(problem, tiles.n)
    team_size = 1 if tiles.alone else count
    consumers = tiles.teams * team_size

    def main_loop(
        refs: Problem,
        column_tile: jax.Array,
        split: jax.Array,
        deliver: Callable[..., None],
        **scratch: Any,
    ) -> None:
        pipeline = Pipeline(refs, tiles, target, **scratch)
        fetch = functools.partial(pipeline.fetch, 0, 0, column_tile, split)

        def refill(step: Index) -> None:
            following = step + tiles.stages
            fetch((following, jnp.minimum(following + 1, pipeline.steps)))

        if tiles.alone:
            fetch((0, min(tiles.stages, pipeline.steps)))
            sums = _products(pipeline, 0, range(count), after_step=refill)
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
            deliver(*_products(pipeline, team, [strip]), warpgroup)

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


def _products(
    pipeline: Pipeline,
    team: Index,
    own: Sequence[Index],
    after_step: Callable[[Index], None] = lambda step: None,
) -> list[jax.Array]:
    """Returns a consumer's sums `[64, m]` of its `own` strips, over its team's steps.

    With very few rows a group has far fewer sums than weights, so the sums are scaled instead.
    """
    tiles = pipeline.tiles
    shape = MMA_ROWS, tiles.m
    zeros = filled(shape, 0, WGMMA)
    groups = groups_per_step(pipeline.scheme)
    scales_sums = groups <= tiles.x_panels and groups * tiles.m <= _MOST_SUMS
    # With more panels in flight, ptxas lacks the registers, and waits after every instruction.
    in_flight = 1 if tiles.teams * strips(pipeline.problem, tiles.n) <= 4 else 0

    def multiply(x: Ref, packed: list[Strip], accumulators: list[list[Ref]]) -> None:
        for panel in range(tiles.x_panels):
            for strip, parts in zip(packed, accumulators, strict=True):
                weights = strip.panel(panel, not scales_sums, pipeline.target)
                plgpu.wgmma(parts[panel * len(parts) // tiles.x_panels], weights, x.at[panel].T)
                plgpu.wgmma_wait(in_flight)

    def summed(total: jax.Array, strip: Strip, parts: list[jax.Array]) -> jax.Array:
        if not scales_sums:
            return parts[0]
        return sum((y * spread(strip.scales(i), shape, 0) for i, y in enumerate(parts)), total)

    def take_step(i: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
        step = i * tiles.teams + team
        packed = pipeline.take_strips(step, own)
        x = pipeline.x[pipeline.x_ring.wait(step)].mma
        starts = [[zeros] * groups if scales_sums else [total] for total in totals]
        add_products = pl.run_state(functools.partial(multiply, x, packed))
        sums = add_products(jax.tree.map(plgpu.ACC.init, starts))
        totals = list(map(summed, totals, packed, sums))
        pipeline.x_ring.release(step)
        pipeline.release_strips(step)
        after_step(step)
        return totals

    return lax.fori_loop(0, pipeline.steps // tiles.teams, take_step, [zeros] * len(own))
