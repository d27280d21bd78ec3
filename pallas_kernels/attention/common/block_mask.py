"""A `Mask` inside a kernel: which blocks of keys to visit, and how to mask their scores."""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.common.packed_mask import PackedMask, broadcast_index
from pallas_kernels.attention.mask import Mask
from pallas_kernels.gpu.mosaic import PER_COLUMN, PER_ROW, Index, div, indices, load_global, spread


class Visits(NamedTuple):
    """The `total` blocks of keys that some queries visit, from `last` down.

    With a list of blocks, `last` is a place in that list.
    """

    last: jax.Array
    total: jax.Array
    listed: Any = None

    def block(self, i: Index) -> tuple[jax.Array, jax.Array | None]:
        """Returns the block of visit `i`, and whether a boolean mask hides any of it."""
        if self.listed is None:
            return self.last - i, None
        entry = self.listed[self.last - i]
        return entry >> 1, entry & 1 == 1


class Place(NamedTuple):
    """Where a block of scores lies."""

    batch: Index
    head: Index  # The queries' head.
    row: Index
    column: Index
    offset: Index  # Row `i` stands at the position of column `i + offset`.
    is_partly_hidden: Any = None  # Whether a boolean mask, if there is one, hides any of it.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BlockMask:
    mask: Mask  # Its segment ids are padded to whole blocks.
    # [batch, q_blocks, 4]. From which key to which its segments can lie; and then a range of keys
    # that are in one segment with all of its queries.
    segment_spans: Any
    packed: PackedMask | None  # In place of `mask.visible`.
    q_len: int = jax.tree.static()
    kv_len: int = jax.tree.static()
    block_q: int = jax.tree.static()
    block_kv: int = jax.tree.static()

    @classmethod
    def of(
        cls, mask: Mask, q_len: int, kv_len: int, block_q: int, block_kv: int, group: int = 1
    ) -> "BlockMask":
        """Prepares a mask in XLA, before the kernel.

        Each `group` of heads visits the same blocks.
        """
        spans = packed = None
        if mask.visible is not None:
            packed = PackedMask.of(mask.visible, kv_len, (block_q, block_kv), group)
            mask = dataclasses.replace(mask, visible=None)
        if mask.segment_ids is not None:
            q_ids, kv_ids = (
                jnp.pad(ids, ((0, 0), (0, -ids.shape[1] % block)), "edge").reshape(
                    len(ids), -1, block
                )
                for ids, block in zip(mask.segment_ids, (block_q, block_kv), strict=True)
            )
            spans = _segment_spans(q_ids, kv_ids)
            padded = q_ids.reshape(len(q_ids), -1), kv_ids.reshape(len(kv_ids), -1)
            mask = dataclasses.replace(mask, segment_ids=padded)
        return cls(mask, spans, packed, q_len, kv_len, block_q, block_kv)

    @classmethod
    def of_chunk(
        cls, q_len: Any, kv_len: Any, window: int | None, block_q: int, block_kv: int
    ) -> "BlockMask":
        """Makes, inside a kernel, the causal mask of one of `paging.Chunks`."""
        return cls(Mask(causal=True, window=window), None, None, q_len, kv_len, block_q, block_kv)

    @property
    def has_padded_keys(self) -> bool:
        """Whether the memory after the valid keys could hold anything, even NaN."""
        return self.mask.kv_lengths is not None or not isinstance(self.kv_len, int)

    @property
    def offset(self) -> int:
        return self.kv_len - self.q_len

    def valid_keys(self, batch: Index) -> Index:
        lengths = self.mask.kv_lengths
        return self.kv_len if lengths is None else jnp.minimum(lengths[batch], self.kv_len)

    def valid_rows(self, batch: Index, row: Index) -> Index | None:
        """Returns how many queries from `row` on are not padding, or None if none can be."""
        return None if self.mask.q_lengths is None else self.mask.q_lengths[batch] - row

    def visits(self, batch: Index, head: Index, q_block: Index) -> Visits:
        """Returns the blocks of keys that these queries can see.

        There is always at least one, which may be wholly masked.
        """
        first, last = self._span(batch, q_block)
        if self.packed is None:
            return Visits(last, jnp.maximum(last - first, 0) + 1)
        where = broadcast_index(self.packed.listed, batch, head, q_block)
        start, end = (self.packed.before[*where, i] for i in (jnp.minimum(first, last), last + 1))
        count = jnp.maximum(end - start, 1)
        return Visits(jnp.maximum(end - 1, 0), count, self.packed.listed.at[where])

    def may_show(self, batch: Index, head: Index, q_block: Index, kv_block: Index) -> jax.Array:
        first, last = self._span(batch, q_block)
        shows = (first <= kv_block) & (kv_block <= last)
        if self.packed is None:
            return shows
        before = self.packed.before.at[broadcast_index(self.packed.before, batch, head, q_block)]
        return shows & (before[kv_block + 1] > before[kv_block])

    def place(self, batch: Index, head: Index, row: Index, visits: Visits, i: Index) -> Place:
        block, is_partly_hidden = visits.block(i)
        return Place(batch, head, row, block * self.block_kv, self.offset, is_partly_hidden)

    def _span(self, batch: Index, q_block: Index) -> tuple[jax.Array, jax.Array]:
        """Returns the first block of keys within reach, and the last."""
        mask = self.mask
        top = q_block * self.block_q
        start = jnp.int32(0)
        end = jnp.int32(self.valid_keys(batch))
        if mask.reach_back is not None:
            start = jnp.maximum(start, top + self.offset - mask.reach_back)
        if mask.reach_ahead is not None:
            end = jnp.minimum(end, top + self.block_q + self.offset + mask.reach_ahead)
        if mask.segment_ids is not None:
            start = jnp.maximum(start, self.segment_spans[batch, q_block, 0])
            end = jnp.minimum(end, self.segment_spans[batch, q_block, 1])
        if mask.q_lengths is not None:
            end = jnp.where(top < mask.q_lengths[batch], end, 0)
        return div(start, self.block_kv), div(jnp.maximum(end, 1) - 1, self.block_kv)

    def apply(self, scores: jax.Array, place: Place) -> jax.Array:
        mask = self.mask
        shape = scores.shape
        batch, head, row, start, *_ = place
        if self.packed is not None:
            scores = self.packed.apply(scores, batch, head, row, start)
        column = indices(shape, 1)
        position = indices(shape, 0) + (row + self.offset - start)
        end = self.valid_keys(batch) - start
        if mask.reach_ahead is not None:
            end = jnp.minimum(position + (mask.reach_ahead + 1), end)
        visible = column < end
        if mask.reach_back is not None:
            visible &= column >= position - mask.reach_back
        if mask.segment_ids is not None:
            q_ids, kv_ids = mask.segment_ids
            of_rows = load_global(q_ids.at[batch, pl.ds(row, shape[0])], PER_ROW)
            of_columns = load_global(kv_ids.at[batch, pl.ds(start, self.block_kv)], PER_COLUMN)
            visible &= spread(of_rows, shape, 0) == spread(of_columns, shape, 1)
        return jnp.where(visible, scores, -jnp.inf)

    def apply_if_crossed(
        self, scores: jax.Array, place: Place, may_be_last: bool = True
    ) -> jax.Array:
        """Masks the scores, at no cost for a block that no edge of the mask crosses."""
        mask = self.mask
        start = place.column
        position = place.row + self.offset
        # A chunk, whose offset is data, ends at a multiple of `block_q` at the latest.
        aligned = not isinstance(self.offset, int) or self.offset % self.block_q == 0
        aligned = aligned and self.block_kv % self.block_q == 0
        crossings = [] if place.is_partly_hidden is None else [place.is_partly_hidden]
        if may_be_last and (self.has_padded_keys or self.kv_len % self.block_kv):
            crossings.append(start + self.block_kv > self.valid_keys(place.batch))
        if mask.reach_ahead is not None and (may_be_last or not (mask.causal and aligned)):
            crossings.append(start + self.block_kv - 1 > position + mask.reach_ahead)
        if mask.reach_back is not None:
            crossings.append(start < position + len(scores) - 1 - mask.reach_back)
        if mask.segment_ids is not None:
            q_block = div(place.row, self.block_q)
            first, end = (self.segment_spans[place.batch, q_block, i] for i in (2, 3))
            crossings.append((start < first) | (start >= end))
        if not crossings:
            return scores
        crossed = functools.reduce(operator.or_, crossings)
        return lax.cond(crossed, lambda: self.apply(scores, place), lambda: scores)


def _segment_spans(q_ids: jax.Array, kv_ids: jax.Array) -> jax.Array:
    """Returns `BlockMask.segment_spans`, from ids `[batch, blocks, block]`."""
    _, count, size = kv_ids.shape
    q_low, q_high = q_ids.min(2)[..., None], q_ids.max(2)[..., None]
    kv_low, kv_high = kv_ids.min(2)[:, None], kv_ids.max(2)[:, None]
    starts = jnp.arange(count, dtype=jnp.int32) * size

    def extent(blocks: jax.Array) -> tuple[jax.Array, jax.Array]:
        first = jnp.where(blocks, starts, count * size).min(2)
        return first, jnp.where(blocks, starts + size, 0).max(2)

    meeting = extent((q_low <= kv_high) & (q_high >= kv_low))
    first, end = extent(is_alike := (q_low == kv_high) & (q_high == kv_low))
    has_no_gap = is_alike.sum(2, dtype=jnp.int32) * size == end - first
    return jnp.stack([*meeting, first, jnp.where(has_no_gap, end, 0)], axis=-1)
