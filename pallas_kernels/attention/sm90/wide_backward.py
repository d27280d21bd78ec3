"""Flash attention's backward pass on Hopper for wide heads, with a launch for each gradient.

It has the work of the narrow kernel, and the main loop in `wide`. Values or cotangents are streamed
before the queries or keys, which stay until the summers have read them.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.common.block_mask import BlockMask
from pallas_kernels.attention.common.block_scoring import BlockScoring
from pallas_kernels.attention.mask import Mask
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.attention.sm90 import blocks, wide
from pallas_kernels.attention.sm90.backward import Work
from pallas_kernels.attention.sm90.schedule import Schedule
from pallas_kernels.attention.tiles import BLOCK_Q, Wanted
from pallas_kernels.gpu.mosaic import (
    MMA_ROWS,
    PER_COLUMN,
    PER_ROW,
    TMA_ALIGNMENT,
    Index,
    Ref,
    div,
    load_global,
)
from pallas_kernels.gpu.sm80.global_memory import GlobalMatrix
from pallas_kernels.shapes import pad_to_multiple
from pallas_kernels.target import Target


@functools.partial(jax.jit, static_argnames=("wanted", "target"))
def gradients(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    d_out: jax.Array,
    statistics: tuple[jax.Array, jax.Array],
    mask: Mask,
    scoring: Scoring,
    *,
    wanted: Wanted,
    target: Target,
) -> list[jax.Array]:
    """Returns one gradient, with the contract of `backward.gradients`."""
    width = (q, k, v)["qkv".index(wanted)].shape[3]
    of_keys = wanted != "q"
    group = q.shape[2] // k.shape[2]
    q, k, v, d_out = (pad_to_multiple(x, TMA_ALIGNMENT) for x in (q, k, v, d_out))
    held, streamed, result = {
        "q": ([d_out, q], [v, k], q),
        "k": ([v, k], [d_out, q], k),
        "v": ([k], [q, d_out], v),
    }[wanted]
    tiles = wide.Tiles.of([x.shape[3] for x in held], width, has_values=wanted == "v")
    batches, rows, heads, _ = result.shape
    columns = streamed[0].shape[1]
    streamed_heads = group if of_keys else 1
    bytes_per_head = 2 * columns * (k.shape[3] + v.shape[3]) * streamed[0].shape[2] / heads
    clusters = target.sms // tiles.cluster
    schedule = Schedule.of(batches, heads, rows, bytes_per_head, clusters, scoring.bias)

    def body(
        held: list[Ref],
        streamed: list[Ref],
        statistics: tuple[Ref, Ref],
        mask: BlockMask,
        scoring: BlockScoring,
        out: Ref,
        **scratch: Any,
    ) -> None:
        def job_of(work: Work) -> wide.Job:
            work = work._replace(row=wide.own_row(work.row))
            own = work.batch, work.row, work.head
            place_of = functools.partial(work.place, mask, streamed_heads)

            def streamed_rows(i: jax.Array) -> list[wide.HeadRows]:
                place = place_of(i)
                head = place.head if of_keys else div(work.head, group)
                return [(ref, work.batch, place.column, head) for ref in streamed]

            def weigh(i: jax.Array, _: None, multiply: wide.Multiply) -> Any:
                place = place_of(i)
                terms = scoring.fetch((MMA_ROWS, wide.BLOCK), place)
                start, layout = (place.column, PER_COLUMN) if of_keys else (work.row, PER_ROW)
                queries = work.batch, place.head, pl.ds(start, wide.BLOCK)
                of_queries = [load_global(ref.at[queries], layout) for ref in statistics]
                *others, scores = multiply()
                scores = mask.apply_if_crossed(scoring.capped(scores), place)
                d_weights = others[0] if others else None  # dV needs none.
                d_scores, weights = scoring.pulled_back(scores, d_weights, of_queries, terms, place)
                return None, weights if wanted == "v" else d_scores, None

            def store(sums: jax.Array, _: None, column: Index) -> None:
                factor = scoring.gain if wanted == "v" else scoring.scoring.scale
                blocks.store_rows(sums * factor, GlobalMatrix(out, (*own, column), 1), target)

            visits = work.visits.total * streamed_heads
            return wide.Job(visits, [(ref, *own) for ref in held], streamed_rows, weigh, store)

        def each_turn(body: Callable[[Index, wide.Job, Index], None]) -> tuple[Index, Index]:
            def run(turn: jax.Array, step: jax.Array) -> jax.Array:
                body(turn, job := job_of(Work.of(schedule, mask, turn)), step)
                return step + job.visits

            return (turns := schedule.turns()), lax.fori_loop(0, turns, run, jnp.int32(0))

        wide.run(tiles, target, each_turn, **scratch)

    name = f"wide_flash_attention_d{wanted}"
    out_type = jax.ShapeDtypeStruct(result.shape, q.dtype)
    kernel = wide.launch(body, name, tiles, q.dtype, schedule.workers, target, out_type=out_type)
    mask = mask.mirror() if of_keys else mask
    block_mask = BlockMask.of(mask, rows, columns, BLOCK_Q, wide.BLOCK, streamed_heads)
    block_scoring = BlockScoring.of(scoring, rows, target, of_keys)
    return [kernel(held, streamed, statistics, block_mask, block_scoring)[..., :width]]
