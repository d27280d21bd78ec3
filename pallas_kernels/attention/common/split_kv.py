"""Split-KV decoding: several thread blocks share one row of the cache, and a kernel merges them.

Each split writes its log-sum-exp beside every value, so that merging is elementwise.

Splitting repays that launch even for one row of a few hundred keys.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.attention.common import block_scoring, cache_write, cascade
from pallas_kernels.attention.common.cache import DecodingRows, Locate
from pallas_kernels.attention.common.cascade import Cascade
from pallas_kernels.attention.common.online_softmax import LOG2_E, Softmax
from pallas_kernels.attention.scoring import NO_SCORE, Scoring
from pallas_kernels.attention.tiles import DecodeTiles
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import (
    FOLDED,
    MMA_ROWS,
    PER_ROW,
    THREADS,
    TMA_ALIGNMENT,
    Index,
    Ref,
    div,
    grid_index,
    mod,
    unravel,
)
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.shapes import cdiv, pad_to_multiple, round_up
from pallas_kernels.target import Target


class Part(NamedTuple):
    """What a thread block does differently if it takes a part of a prefix. See `cascade`."""

    is_taken: jax.Array
    q: Ref  # [1, tokens, heads, head_dim]
    token: Index  # The first of its tile.


class Split(NamedTuple):
    """One thread block's work: `visits` blocks of one K/V head's keys, from position `start`."""

    query: Index  # The group's index in `q[tokens * groups, group, 1, head_dim]`.
    # Its index in each result, of the shape `[splits, tokens * groups, group, dim]`.
    result: tuple[Index, Index]
    group: Index  # Its index among a token's groups.
    head: Index
    locate: Locate
    start: jax.Array
    visits: jax.Array
    first: jax.Array | None  # The first key inside the window, if that may come after `start`.
    end: jax.Array  # Where the row's valid keys end.
    write_new: Callable[[], None]  # To be called before any key is fetched.
    scoring: Scoring  # Its slopes and sinks are `[groups, 64]`, one for each row of a tile.
    part: Part | None = None

    def either(self, for_row: Callable[[], None], for_part: Callable[[], None]) -> None:
        jax.lax.cond(self.part.is_taken, for_part, for_row) if self.part else for_row()

    def empty_softmax(self) -> Softmax:
        """Returns the softmax before any key. The sinks count in the first split only."""
        if (sinks := self.scoring.sinks) is None:
            return Softmax.empty(MMA_ROWS)
        sinks = mosaic.load_global(sinks.at[self.group], PER_ROW)
        is_first = ~self.part.is_taken if self.part else self.result[0] == 0
        return Softmax.empty(MMA_ROWS, sinks + jnp.where(is_first, 0, 2 * NO_SCORE))

    def update(
        self, softmax: Softmax, products: jax.Array, position: jax.Array
    ) -> tuple[Softmax, jax.Array, jax.Array]:
        """Calls `Softmax.update` for the block of keys from `position` on."""
        scores = block_scoring.capped(self.scoring, products)
        unit = block_scoring.unit(self.scoring)
        column = mosaic.indices(scores.shape, 1)
        if self.scoring.slopes is not None:
            slopes = mosaic.load_global(self.scoring.slopes.at[self.group], PER_ROW) / unit
            distances = (self.end - 1 - position - column).astype(jnp.float32)
            scores -= mosaic.spread(slopes, scores.shape, 0) * distances

        def masked() -> jax.Array:
            visible = column < self.end - position
            if self.first is not None:
                visible &= column >= self.first - position
            return jnp.where(visible, scores, -jnp.inf)

        crossed = position + scores.shape[1] > self.end
        if self.first is not None:
            crossed |= position < self.first
        return softmax.update(jax.lax.cond(crossed, masked, lambda: scores), unit * LOG2_E)


def reach(rows: DecodingRows, cache: jax.Array, window: int | None) -> int:
    """Returns the most keys that a query can see, which bounds the splits.

    Beside prompts there is one split, since the merge would pass over every token's result. Only
    a cascade can share out those rows.
    """
    if rows.tokens is not None:
        return 1
    return min(rows.capacity(cache), window or rows.capacity(cache))


def groups(q: jax.Array, cache: jax.Array) -> int:
    """Returns how many groups a token's heads form. Each has one K/V head, and fits one wgmma."""
    group = q.shape[1] // cache.shape[2]
    parts = next(n for n in itertools.count(cdiv(group, MMA_ROWS)) if group % n == 0)
    return cache.shape[2] * parts


def launch(
    attend: Callable[..., None],
    name: str,
    operands: tuple[jax.Array, tuple[Any, ...], DecodingRows, Scoring, tuple[Any, ...]],
    window: int | None,
    tiles: DecodeTiles,
    target: Target,
    scratch: Mapping[str, Any],
    out_dtype: Any = None,
    prefixes: Cascade | None = None,
    width: int | None = None,
    warpgroups: int = 1,
) -> tuple[jax.Array, ...]:
    """Runs `attend(split, q, k, v, results, **scratch)` for each split of each row and group.

    Returns a result like `q`, or of this `width`, in which only the decoding rows' tokens are
    written; and then the caches if there are new entries. Further thread blocks write the prompts'
    entries. A single cache is both `k` and `v`.

    With `prefixes`, there must be one split. The `results` are then the rows' values and
    log-sum-exps, followed by those of the parts.
    """
    q, caches, rows, scoring, new = operands
    out_dtype = out_dtype or q.dtype
    tokens, heads, head_dim = q.shape
    width = width or head_dim
    count = groups(q, caches[0])
    grouped = q.reshape(tokens * count, heads // count, 1, head_dim)
    grouped, *padded = (pad_to_multiple(x, TMA_ALIGNMENT) for x in (grouped, *caches))
    scoring = jax.tree.map(lambda x: pad_to_multiple(x.reshape(count, -1), MMA_ROWS), scoring)
    sizes = rows.count, tiles.splits, count
    parts = len(prefixes.row) * count if prefixes else 0  # Their thread blocks come first.
    attending = math.prod(sizes)
    writing = cache_write.prompt_blocks(new[0], target) if rows.prompt_places else 0

    def body(*refs: Ref, **buffers: Ref) -> None:
        run_block(refs[: len(caches)], *refs[len(caches) :], **buffers)

    def run_block(
        caches: Sequence[Ref],
        q: Ref,
        rows: DecodingRows,
        scoring: Scoring,
        new: Sequence[Ref],
        prefixes: Cascade | None,
        ungrouped: Ref | None,
        *outs: Ref,
        **buffers: Ref,
    ) -> None:
        block = grid_index("block") - parts
        if prefixes:
            job = _job_in_cascade(rows, prefixes, block, count)
        else:
            row, split, group = unravel(block, sizes)
            job = _Job(row, rows.token(row), split, group, rows.lengths[row])
        token = job.token

        def run() -> None:
            work = _split(rows, scoring, caches, new, job, count, window, tiles, target)
            if prefixes:
                result = 0, jnp.where(block < 0, block + parts, work.query)
                work = work._replace(result=result, part=Part(block < 0, ungrouped, token))
            attend(work, q, caches[0], caches[-1], outs, **buffers)

        if rows.tokens is None and not prefixes:
            return run()
        pl.when((block < attending) & (token >= 0))(run)
        if places := rows.prompt_places:
            is_first = warpgroups == 1 or jax.lax.axis_index("warpgroup") == 0
            pl.when((block >= attending) & is_first)(
                lambda: cache_write.write_prompts(caches, new, places, block - attending, target)
            )

    shape = tiles.splits, tokens * count, heads // count, round_up(width, TMA_ALIGNMENT)
    types = [(shape, out_dtype)] if tiles.splits == 1 else [(shape, jnp.float32)] * 2
    if prefixes:
        tile = 1, parts, MMA_ROWS if prefixes.tile > 1 else shape[2]
        shapes = (*shape[:3], FOLDED), (*tile, shape[3]), (*tile, FOLDED)
        types += [(each, jnp.float32) for each in shapes]
    results = mosaic.launch(
        body,
        target,
        name=name,
        out_type=tuple(jax.ShapeDtypeStruct(*each) for each in types),
        grid={"block": parts + attending + writing},
        scratch=scratch,
        warpgroups=warpgroups,
        detect_races=not new,
        in_place=len(new),
    )(*padded, grouped, rows, scoring, new, prefixes, q[None] if prefixes else None)
    if prefixes:
        own = [x.reshape(tokens, heads, -1) for x in results[:2]]
        of_parts = [x.reshape(-1, count, *x.shape[2:]) for x in results[2:4]]
        out = cascade.merged(own + of_parts, prefixes, rows, target)
    else:
        out = _merged(results[: len(types)], out_dtype, target).reshape(tokens, heads, -1)
    return out[..., :width], *results[len(types) :]


class _Job(NamedTuple):
    row: Index
    token: Index  # It is negative if the thread block has nothing to do.
    split: Index
    group: Index
    length: jax.Array
    start: jax.Array | None = None  # The first key, in a cascade.
    may_write: jax.Array | bool = True


def _job_in_cascade(rows: DecodingRows, prefixes: Cascade, block: jax.Array, kv_heads: int) -> _Job:
    """Returns a row's job, or a part's if `block` is negative."""
    count = prefixes.row.shape[0]
    is_part = block < 0
    index = div(block + count * kv_heads, kv_heads)
    part = jnp.minimum(index, count - 1)
    row = jnp.clip(index - count, 0, rows.count - 1)
    return _Job(
        row=jnp.where(is_part, prefixes.row[part], row),
        token=jnp.where(is_part, prefixes.token[part], rows.token(row)),
        split=0,
        group=mod(block + count * kv_heads, kv_heads),
        length=jnp.where(is_part, prefixes.end[part], rows.lengths[row]),
        start=jnp.where(is_part, prefixes.start[part], prefixes.skipped[row]),
        may_write=~is_part,
    )


def _split(
    rows: DecodingRows,
    scoring: Scoring,
    caches: Sequence[Ref],
    new: Sequence[Ref],
    job: _Job,
    groups: int,
    window: int | None,
    tiles: DecodeTiles,
    target: Target,
) -> Split:
    row, token, split, group, length, start, may_write = job
    head = div(group, groups // caches[0].shape[2])
    locate = rows.locator(row, length, caches[0])
    end = jnp.clip(length, 0, rows.capacity(caches[0]))
    first = jnp.maximum(end - window, 0) if window else jnp.int32(0)
    origin = div(first, rows.alignment) * rows.alignment if start is None else start
    total = div(end - origin + tiles.block_kv - 1, tiles.block_kv)
    before = div(total * split, tiles.splits)

    def write_new() -> None:
        """Writes the new entry in the last split, which is the only one that reads it.

        Groups that share a K/V head each write the same values.
        """
        if new:
            writes = (split == tiles.splits - 1) & (length > 0) & (length == end) & may_write
            cache_write.append(caches, new, token, head, locate, length - 1, writes, target)

    return Split(
        query=token * groups + group,
        result=(split, token * groups + group),
        group=group,
        head=head,
        locate=locate,
        start=origin + before * tiles.block_kv,
        visits=div(total * (split + 1), tiles.splits) - before,
        first=first if window and rows.alignment > 1 else None,
        end=end,
        write_new=write_new,
        scoring=scoring,
    )


def _merged(results: Sequence[jax.Array], dtype: jnp.dtype, target: Target) -> jax.Array:
    """Averages the splits with weights of `2 ** log_totals`, their log-sum-exps in base 2."""
    out = results[0]
    splits = len(results[0])
    tile = Registers(THREADS, 1, 1, target)
    size = out.size // splits

    def body(parts: Ref, log_totals: Ref, out: Ref) -> None:
        place = grid_index("block") * THREADS + tile.iota(1)
        logs, values = (
            [tile.load(ref, i, place) for i in range(splits)] for ref in (log_totals, parts)
        )
        row_max = functools.reduce(jnp.maximum, logs)
        weights = [jnp.exp2(log - row_max) for log in logs]
        weighted = functools.reduce(jnp.add, map(jnp.multiply, weights, values))
        tile.store(out, place, value=weighted / sum(weights))

    if splits > 1:
        out = mosaic.launch(
            body,
            target,
            name="decode_attention_merge",
            out_type=jax.ShapeDtypeStruct((size,), dtype),
            grid={"block": cdiv(size, THREADS)},
        )(*(x.reshape(splits, size) for x in results))
    return out
