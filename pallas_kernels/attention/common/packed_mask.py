"""A boolean mask as kernels read it: bits, and for each block of rows the blocks to visit."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.gpu.mosaic import FOLDED, PER_ROW, Index, Ref, div, indices, load_global, spread
from pallas_kernels.shapes import cdiv, pad_to_multiple

_WORD = 32


def broadcast_index(ref: Ref, *index: Index) -> tuple[Index, ...]:
    """Returns an index into the leading axes of an array, in which those of size 1 broadcast."""
    return tuple(i if size > 1 else 0 for i, size in zip(index, ref.shape, strict=False))


class PackedMask(NamedTuple):
    """A mask's bits and its lists of visible blocks.

    Axes that the mask broadcasts keep their size of 1. In a kernel the arrays are refs.
    """

    words: Any  # [batch, heads, words, rows], with a bit for each of a word's columns.
    # [batch, heads, row blocks, column blocks]: first the blocks in which anything is visible, each
    # as twice its index, plus 1 if anything is hidden.
    listed: Any
    before: Any  # How many of those come before each block, and before the end.

    @classmethod
    def of(
        cls, visible: jax.Array, columns: int, block: tuple[int, int], group: int
    ) -> "PackedMask":
        """Packs a mask in XLA, before the kernel. Each `group` of heads shares its lists."""
        bits = min(_WORD, block[1])
        batch, heads, rows, own_columns = visible.shape
        height = block[0] if rows > 1 else 1
        group = min(group, heads)
        if own_columns == 1:
            visible = jnp.broadcast_to(visible, (batch, heads, rows, block[1]))
        visible = pad_to_multiple(visible, height, block[1])
        runs = visible.reshape(*visible.shape[:3], -1, bits).astype(jnp.uint32)
        words = (runs << jnp.arange(bits, dtype=jnp.uint32)).sum(axis=4).swapaxes(2, 3)

        shape = batch, heads // group, group, -1, block[1] // bits, cdiv(rows, height), height
        tiles = words.reshape(shape)
        count = cdiv(columns, block[1])
        shows, hides = (
            (tiles != jnp.uint32(word)).any(axis=(2, 4, 6)).swapaxes(2, 3)
            for word in (0, 2**bits - 1)
        )
        shows, hides = (jnp.broadcast_to(x, (*x.shape[:3], count)) for x in (shows, hides))
        entries = 2 * jnp.arange(count, dtype=jnp.int32) + hides
        listed = jnp.sort(jnp.where(shows, entries, entries + 2 * count)) % (2 * count)
        before = jnp.pad(shows.cumsum(axis=3, dtype=jnp.int32), [(0, 0)] * 3 + [(1, 0)])
        return cls(words.view(jnp.int32), listed, before)

    def apply(
        self, scores: jax.Array, batch: Index, head: Index, row: Index, column: Index
    ) -> jax.Array:
        rows, columns = scores.shape
        pieces = []
        bits = min(_WORD, columns)
        narrow = rows, FOLDED
        for start in range(0, columns, bits):
            # One block's words serve every block.
            is_shared = self.words.shape[2] == columns // bits
            word = start // bits + (0 if is_shared else div(column, bits))
            where = *broadcast_index(self.words, batch, head), word
            if self.words.shape[3] == 1:
                words = self.words[*where, 0]
            else:
                words = load_global(self.words.at[*where, pl.ds(row, rows)], PER_ROW)
                words = spread(words, narrow, 0)
            words >>= indices(narrow, 1)  # Then every thread tests the same bits.
            for bit in range(0, bits, FOLDED):
                piece = scores[:, start + bit : start + bit + FOLDED]
                pieces.append(jnp.where(words & 1 << bit != 0, piece, -jnp.inf))
        return jnp.concatenate(pieces, axis=1)
