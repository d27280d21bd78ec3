"""Flash attention's forward pass and paged prefill on Hopper, for wide heads and latent pages.

They have the work of the narrow kernels, and the main loop in `wide`. A cluster takes each block of
128 queries.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.attention.common.block_mask import BlockMask
from pallas_kernels.attention.common.block_scoring import BlockScoring
from pallas_kernels.attention.common.online_softmax import Softmax
from pallas_kernels.attention.mask import Mask
from pallas_kernels.attention.paging import PagedRows
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.attention.sm90 import blocks, forward, wide
from pallas_kernels.attention.sm90.prefill import Plan
from pallas_kernels.attention.sm90.schedule import Schedule
from pallas_kernels.attention.tiles import BLOCK_Q
from pallas_kernels.gpu.mosaic import MMA_ROWS, TMA_ALIGNMENT, Index, Ref, div, indices
from pallas_kernels.gpu.sm80.global_memory import GlobalMatrix
from pallas_kernels.shapes import pad_to_multiple, round_up
from pallas_kernels.target import Target


@functools.partial(jax.jit, static_argnames=("target", "with_totals"))
def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    scoring: Scoring,
    q_rope: None,
    *,
    target: Target,
    with_totals: bool = False,
) -> tuple[jax.Array, ...]:
    """Computes attention, with the contract of `forward.attend`. q is rotated already."""
    batch, q_len, heads, head_dim = q.shape
    _, kv_len, kv_heads, v_dim = v.shape
    tiles = wide.Tiles.of([head_dim], v_dim, has_values=True)
    bytes_per_head = 2 * kv_len * (head_dim + v_dim) * kv_heads / heads
    clusters = target.sms // tiles.cluster
    schedule = Schedule.of(batch, heads, q_len, bytes_per_head, clusters, scoring.bias)

    def body(qkv: list[Ref], mask: BlockMask, *others: Any, **scratch: Any) -> None:
        turns = functools.partial(forward.each_turn, schedule, mask, 1)
        wide.run(tiles, target, _jobs(turns, qkv, *others), **scratch)

    qkv = [pad_to_multiple(x, TMA_ALIGNMENT) for x in (q, k, v)]
    totals_type = jax.ShapeDtypeStruct((batch, heads, round_up(q_len, BLOCK_Q)), jnp.float32)
    result_type = jax.ShapeDtypeStruct((batch, q_len, heads, qkv[2].shape[3]), q.dtype)
    out_type = result_type, [totals_type] * with_totals
    name = "wide_flash_attention"
    kernel = wide.launch(body, name, tiles, q.dtype, schedule.workers, target, out_type=out_type)
    block_mask = BlockMask.of(mask, q_len, kv_len, BLOCK_Q, wide.BLOCK)
    out, log_totals = kernel(qkv, block_mask, BlockScoring.of(scoring, q_len, target))
    return out[..., :v_dim], *log_totals


@functools.partial(jax.jit, static_argnames=("window", "is_latent", "target"))
def prefill(
    out: jax.Array,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    rows: PagedRows,
    scoring: Scoring,
    *,
    window: int | None,
    is_latent: bool,
    target: Target,
) -> jax.Array:
    """Completes `out`, which has the results of the rows with one query."""
    tokens, heads, head_dim = q.shape
    tiles = wide.Tiles.of([head_dim], out.shape[2], has_values=not is_latent)
    chunks = rows.chunks(tokens, BLOCK_Q, k.shape[1])
    workers = min(target.sms // tiles.cluster, len(chunks.row) * heads)
    plan = Plan(workers, heads, wide.BLOCK, window)

    def body(out: Ref, qkv: list[Ref], work: Any, scoring: BlockScoring, **scratch: Any) -> None:
        turns = functools.partial(plan.each_turn, work, qkv[1])
        wide.run(tiles, target, _jobs(turns, qkv, scoring, out, []), **scratch)

    name = "wide_paged_prefill"
    kernel = wide.launch(body, name, tiles, q.dtype, workers, target, out_type=(), in_place=1)
    qkv = [q[None], k] if is_latent else [q[None], k, v]
    block_scoring = BlockScoring.of(scoring, tokens, target)
    return kernel(out[None], qkv, (chunks, rows.page_table), block_scoring)[0][0]


def _jobs(
    each_turn: forward.EachTurn,
    qkv: Sequence[Ref],
    scoring: BlockScoring,
    out: Ref,
    log_totals: list[Ref],
) -> wide.EachTurn:
    q, *caches = qkv

    def job_of(work: forward.Work) -> wide.Job:
        batch, head, _, visits, mask, locate, origin = work
        row = wide.own_row(work.row)
        kv_head = div(head, q.shape[2] // caches[0].shape[2])

        def streamed(i: jax.Array) -> list[wide.HeadRows]:
            page, offset = locate(visits.block(i)[0] * wide.BLOCK)
            return [(cache, page, offset, kv_head) for cache in caches]

        def weigh(i: jax.Array, softmax: Softmax, multiply: wide.Multiply) -> Any:
            place = mask.place(batch, head, row, visits, i)
            terms = scoring.fetch((MMA_ROWS, wide.BLOCK), place)
            scores = mask.apply_if_crossed(scoring.capped(*multiply()), place)
            return scoring.update(softmax, scores, terms, place, mask.mask.causal)

        def store(result: jax.Array, log_total: jax.Array, column: Index) -> None:
            if (valid := mask.valid_rows(batch, row)) is not None:
                result = jnp.where(indices(result.shape, 0) < valid, result, 0)
            window = GlobalMatrix(out, (batch, origin + row, head, column), 1, origin + mask.q_len)
            blocks.store_rows(result * scoring.gain, window, scoring.target)

            @pl.when(column == 0)
            def _() -> None:
                for ref in log_totals:
                    ref[batch, head, pl.ds(row, MMA_ROWS)] = log_total

        def valid(i: jax.Array) -> Index:
            return mask.valid_keys(batch) - visits.block(i)[0] * wide.BLOCK

        held = [(q, batch, origin + row, head)]
        empty = functools.partial(scoring.empty_softmax, MMA_ROWS, head)
        unpadded = valid if mask.has_padded_keys else None
        return wide.Job(visits.total, held, streamed, weigh, store, empty, unpadded)

    def each_job(body: Callable[[Index, wide.Job, Index], None]) -> tuple[Index, Index]:
        return each_turn(lambda turn, work, step: body(turn, job_of(work), step))

    return each_job
