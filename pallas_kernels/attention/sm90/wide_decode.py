"""Attention of one query per head on Hopper, for wide heads and latent pages.

As in `decode`, a thread block takes one split of a row's keys for a group of heads. Its main loop
is in `wide`, which reads a latent entry once, as a key and as a value.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.common import cascade, split_kv
from pallas_kernels.attention.common.cache import DecodingRows
from pallas_kernels.attention.common.online_softmax import Softmax
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.attention.sm90 import blocks, wide
from pallas_kernels.attention.tiles import DecodeTiles, choose_decode_tiles
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Index, Ref
from pallas_kernels.gpu.sm80.global_memory import GlobalMatrix
from pallas_kernels.target import Target


@functools.partial(jax.jit, static_argnames=("window", "width", "target", "cascades"))
def decode(
    q: jax.Array,
    caches: tuple[jax.Array, ...],
    rows: DecodingRows,
    scoring: Scoring,
    new: tuple[jax.Array, ...] = (),
    *,
    window: int | None,
    width: int,
    target: Target,
    cascades: bool = False,
) -> tuple[jax.Array, ...]:
    """Attends as `split_kv.launch` says, to the first `width` columns of the values."""
    head_dim = q.shape[2]
    tiles = wide.Tiles.of([head_dim], width, has_values=len(caches) > 1, cluster=1)
    groups = split_kv.groups(q, caches[0])
    reach = split_kv.reach(rows, caches[0], window)
    splits = choose_decode_tiles(rows.count * groups, reach, head_dim, target.sms).splits
    prefixes = None
    if cascades and splits == 1 and window is None and scoring.slopes is None:
        prefixes = cascade.plan(rows, caches[0], groups, 1, target.sms)

    def attend(
        split: split_kv.Split, q: Ref, k: Ref, v: Ref, outs: Sequence[Ref], **scratch: Any
    ) -> None:
        def position(i: jax.Array) -> jax.Array:
            return split.start + i * wide.BLOCK

        def streamed(i: jax.Array) -> list[wide.HeadRows]:
            page, offset = split.locate(position(i))
            return [(cache, page, offset, split.head) for cache in (k, v)[: len(caches)]]

        def weigh(i: jax.Array, softmax: Softmax, multiply: wide.Multiply) -> Any:
            [scores] = multiply()
            return split.update(softmax, scores, position(i))

        def store(values: jax.Array, log_total: jax.Array, column: Index) -> None:
            results = values, mosaic.spread(log_total, values.shape, 0)

            def to(outs: Sequence[Ref]) -> None:
                for out, result in zip(outs, results, strict=False):
                    blocks.store_rows(result, GlobalMatrix(out, (*split.result, 0, column)), target)

            split.either(lambda: to(outs), lambda: to(outs[2:]))

        def one_turn(body: Callable[[Index, wide.Job, Index], None]) -> tuple[Index, Index]:
            held = [(q, split.query, 0, 0)]
            job = wide.Job(split.visits, held, streamed, weigh, store, split.empty_softmax)
            body(jnp.int32(0), job._replace(valid=lambda i: split.end - position(i)), jnp.int32(0))
            return 1, split.visits

        pl.when(lax.axis_index("warpgroup") == 0)(split.write_new)  # That is the producer.
        wide.run(tiles, target, one_turn, **scratch)

    return split_kv.launch(
        attend,
        "wide_decode_attention",
        (q, caches, rows, scoring, new),
        window,
        DecodeTiles(wide.BLOCK, tiles.slots, splits),
        target,
        tiles.scratch(q.dtype),
        prefixes=prefixes,
        width=width,
        warpgroups=wide.WARPGROUPS,
    )
