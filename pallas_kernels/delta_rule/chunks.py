"""What the kernels and the reference share: the rows' chunks, and each token's scalars."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.shapes import cdiv
from pallas_kernels.state_rows import StateRows, first_tokens, read_slots

CHUNK = 64
EPS = 1e-6  # It is added to the squared length of a query or key.


class Scaling(NamedTuple):
    """What is done to q and k first."""

    normalizes: bool
    scale: float  # It then multiplies q.


class Chunks(NamedTuple):
    """Runs of up to `CHUNK` tokens on the flat axis. Each row has consecutive ones."""

    starts: jax.Array  # [chunks]
    ends: jax.Array  # [chunks]. The chunks after the last row's are empty.
    # [chunks, 1, CHUNK]. The index in the chunk at which each token's segment starts, or -1 if it
    # continues the state that enters the chunk.
    openings: jax.Array
    firsts: jax.Array  # [rows]. Each row's first chunk.
    counts: jax.Array  # [rows]

    @classmethod
    def of_batch(cls, batch: int, seq: int, segment_ids: jax.Array | None) -> "Chunks":
        count = cdiv(seq, CHUNK)
        rows = jnp.arange(batch, dtype=jnp.int32)
        starts = rows[:, None] * seq + jnp.arange(count, dtype=jnp.int32) * CHUNK
        ends = jnp.minimum(starts + CHUNK, (rows[:, None] + 1) * seq)
        opens = jnp.zeros((batch, count * CHUNK), bool)
        if segment_ids is not None:
            opens = opens.at[:, 1:seq].set(segment_ids[:, 1:] != segment_ids[:, :-1])
        index = jnp.arange(CHUNK, dtype=jnp.int32)
        openings = lax.cummax(jnp.where(opens.reshape(-1, 1, CHUNK), index, -1), axis=2)
        return cls(starts.ravel(), ends.ravel(), openings, rows * count, jnp.full_like(rows, count))

    @classmethod
    def of_rows(cls, rows: StateRows, tokens: int) -> "Chunks":
        """Returns the chunks of the rows that do not decode. One ends at each snapshot."""
        lengths = jnp.where(decodes(rows), 0, rows.lengths)
        cuts = rows.snapshot_lengths
        first = first_tokens(rows)
        # Each row has two pieces, before its snapshot and after it.
        piece_starts = jnp.stack([first, first + cuts], axis=1).ravel()
        piece_ends = jnp.stack([first + cuts, first + lengths], axis=1).ravel()
        counts = -((piece_starts - piece_ends) // CHUNK)
        after = counts.cumsum(dtype=jnp.int32)
        index = jnp.arange(min(tokens, tokens // CHUNK + len(counts)), dtype=jnp.int32)
        piece = jnp.searchsorted(after, index, side="right", method="compare_all")
        starts = read_slots(piece_starts - (after - counts) * CHUNK, piece) + index * CHUNK
        ends = jnp.minimum(starts + CHUNK, read_slots(piece_ends, piece))
        openings = jnp.full((len(index), 1, CHUNK), -1, jnp.int32)
        return cls(starts, ends, openings, (after - counts)[::2], counts[::2] + counts[1::2])

    def tokens(self) -> jax.Array:
        """Returns each chunk's tokens, `[chunks, CHUNK]`, with -1 past its end."""
        tokens = self.starts[:, None] + jnp.arange(CHUNK, dtype=jnp.int32)
        return jnp.where(tokens < self.ends[:, None], tokens, -1)

    def gathered(self, x: jax.Array) -> jax.Array:
        """Turns `x[tokens, heads, ...]` into `[chunks, heads, CHUNK, ...]`, padded with zeros."""
        return read_slots(x, self.tokens()).swapaxes(1, 2)

    def flat(self, x: jax.Array, tokens: int) -> jax.Array:
        """Undoes `gathered`, for the chunks `of_batch`."""
        batch = len(self.firsts)
        rows = x.swapaxes(1, 2).reshape(batch, -1, x.shape[1], *x.shape[3:])
        return lax.collapse(rows[:, : tokens // batch], 0, 2)


class Gates(NamedTuple):
    """The scalars of each token. Each is `[chunks, heads, CHUNK]`, in float32."""

    log_decay: jax.Array  # Summed from the start of the chunk, or of a segment within it.
    beta: jax.Array
    from_state: jax.Array  # How much of the state that enters the chunk reaches the token.
    to_end: jax.Array  # How much of what the token writes reaches the state that leaves the chunk.
    to_state: jax.Array  # That times beta.

    @classmethod
    def of(cls, chunks: Chunks, scalars: jax.Array) -> "Gates":
        """Takes log-decays and betas, `[2, tokens, heads]`. No segment's sums see another's."""
        steps, beta = map(chunks.gathered, scalars)
        index = jnp.arange(CHUNK, dtype=jnp.int32)
        # Differences of one running sum would lose a weak decay that follows a strong one.
        other = index[:, None]
        is_in_segment = other >= chunks.openings[:, :, None]
        sums = jnp.where((other <= index) & is_in_segment, steps[..., None], 0).sum(axis=2)
        after = jnp.where(other > index, steps[..., None], 0).sum(axis=2)
        from_state = jnp.exp(jnp.where(chunks.openings < 0, sums, -jnp.inf))
        to_end = jnp.exp(jnp.where(index >= chunks.openings[..., -1:], after, -jnp.inf))
        return cls(sums, beta, from_state, to_end, to_end * beta)


def decodes(rows: StateRows) -> jax.Array:
    """Returns which rows take the rule for one token."""
    if rows.lengths is None:
        return jnp.ones(len(rows.sources), bool)
    return (rows.lengths == 1) & (rows.snapshots < 0)


def chunks_before_snapshots(rows: StateRows) -> jax.Array:
    return -(-rows.snapshot_lengths // CHUNK)
