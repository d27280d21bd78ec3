"""How the tokens of pictures enter a language model: their embeddings, positions and attention."""

import dataclasses
from typing import Any, Literal, Unpack

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk
from models.nn.dropout import Dropout
from models.text.layouts import (
    QKV,
    PagedLayout,
    ScoreOptions,
    WholeLayout,
    padded,
    segment_positions,
)
from models.text.state import PAGE_SIZE, Paged, State, pages_for


@dataclasses.dataclass(frozen=True)
class PictureRules:
    """How a family treats the tokens of one view of a picture."""

    least: int  # Bounds on their number.
    most: int
    # The layers in which they also see the later tokens of their view: all, or those with a window.
    bidirectional: Literal["all", "windows"] | None = None
    # How many of RoPE's pairs turn with a token's row and how many with its column. The pairs take
    # the axes in turn: time, row, column. A view then takes as many positions as its longer side.
    rope_pairs: tuple[int, int] | None = None
    filler: int = 0  # The id that per-layer embeddings see in their place.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PictureTokens:
    """The part of a step that shows pictures.

    `tokens` stands for the engine's flat axis, or in training for `batch, seq`.
    """

    is_picture: Any  # [tokens]
    offsets: Any  # [tokens, 3]. These are added to its position, for time, row and column.
    # [views, 2]. For `BidirectionalViews`: each view's first token here, and how many it has.
    runs: Any
    # [tokens, 1 + n, width]: the embedding, and what is added after each of the first n layers.
    embeddings: Any
    rules: PictureRules = jax.tree.static()

    def chosen(self, own: Any, others: Any) -> jax.Array:
        """Returns `own` for the pictures' tokens, and elsewhere `others[batch, seq, ...]`."""
        shape = *others.shape[:2], *[1] * (others.ndim - 2)
        return jnp.where(self.is_picture.reshape(shape), own, others)

    def first_input(self, x: jax.Array) -> jax.Array:
        return self.chosen(self.embeddings[..., 0, :].reshape(x.shape), x)

    def after_layer(self, x: jax.Array, index: int) -> jax.Array:
        if index + 1 >= self.embeddings.shape[-2]:
            return x
        return self.chosen(x + self.embeddings[..., index + 1, :].reshape(x.shape), x)

    def rope_offsets(self, pairs: int) -> jax.Array | None:
        """Returns what is added to each token's position for each pair, `[tokens, pairs]`."""
        if not self.rules.rope_pairs:
            return None
        axes = np.zeros(pairs, np.int32)
        for axis, count in enumerate(self.rules.rope_pairs, 1):
            axes[axis : 3 * count : 3] = axis
        return self.offsets[..., axes]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BidirectionalRows:
    """A layout of whole sequences in which a view's tokens also see its later ones.

    Such families write other tokens between views, so each run of pictures' tokens is one view.
    """

    causal: WholeLayout
    is_picture: jax.Array  # [batch, seq]
    rules: PictureRules = jax.tree.static()

    def attend(
        self,
        qkv: QKV,
        spec: Paged,
        state: State,
        dropout: Dropout,
        **options: Unpack[ScoreOptions],
    ) -> tuple[jax.Array, State]:
        if self.rules.bidirectional == "windows" and not spec.window:
            return self.causal.attend(qkv, spec, state, dropout, **options)
        within, sizes = segment_positions(self.is_picture)
        ahead = jnp.where(self.is_picture, sizes - 1 - within, 0)
        places = jnp.arange(ahead.shape[1], dtype=ahead.dtype)
        distances = (places[None] - places[:, None])[None, None]  # From each query to each key.
        mask = distances <= ahead[:, None, :, None]
        if spec.window:
            mask &= distances > -spec.window
        return self.causal.attend_where(qkv, state, dropout, mask=mask, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BidirectionalViews:
    """A paged layout in which a view's tokens also see its later ones, which are in the same step.

    The causal call stores the keys, and serves the text. Then the views' tokens attend again.
    """

    causal: PagedLayout
    runs: Any  # As in `PictureTokens`.
    rules: PictureRules = jax.tree.static()

    def attend(
        self,
        qkv: QKV,
        spec: Paged,
        state: State,
        dropout: Dropout,
        **options: Unpack[ScoreOptions],
    ) -> tuple[jax.Array, State]:
        out, stored = self.causal.attend(qkv, spec, state, dropout, **options)
        if self.rules.bidirectional == "windows" and not spec.window:
            return out, stored
        pages = stored or state
        starts, sizes = self.runs.T
        within = jnp.arange(self.rules.most, dtype=jnp.int32)[None]
        tokens = jnp.where(within < sizes[:, None], starts[:, None] + within, out.shape[1])
        q = padded(qkv[0][0], pages[0])[tokens]
        table, lengths = self.causal.tables[spec]
        last = self.causal.last_tokens
        rows = jnp.searchsorted(last, starts, method="compare_all")
        first = lengths[rows] - 1 - (last[rows] - starts)  # Its index among the row's keys.
        ends = jnp.where(sizes > 0, first + sizes, 0)
        if spec.window:
            again = _in_a_window(q, pages, table[rows], first, ends, spec.window, options)
        else:
            again = _up_to(q, pages, table[rows], ends, options)
        return out.at[0, tokens].set(again[..., : out.shape[3]], mode="drop"), stored


def _up_to(
    q: jax.Array, pages: State, table: jax.Array, ends: jax.Array, options: ScoreOptions
) -> jax.Array:
    """Attends for `q[views, tokens, heads, size]` to all of each view's keys before its end.

    Its tokens see the same keys, so they pass for the further heads of one decoding row.
    """
    views, tokens, _, size = q.shape
    grouped = q.reshape(views, tokens, pages[0].shape[2], -1, size).swapaxes(1, 2)
    out = pk.paged_attention(
        grouped.reshape(views, -1, size), pages[0], pages[1], table, ends, **options
    )
    return out.reshape(grouped.shape).swapaxes(1, 2).reshape(q.shape)


def _in_a_window(
    q: jax.Array,
    pages: State,
    table: jax.Array,
    first: jax.Array,
    ends: jax.Array,
    window: int,
    options: ScoreOptions,
) -> jax.Array:
    """Attends to a copy of the few pages that a view's windows reach."""
    count = pages_for(window - 1 + q.shape[1]) + 1
    skipped = jnp.maximum(first - window + 1, 0)[:, None] // PAGE_SIZE
    listed = jnp.take_along_axis(table, skipped + jnp.arange(count)[None], axis=1, mode="clip")
    keys = skipped * PAGE_SIZE + jnp.arange(count * PAGE_SIZE)[None]
    is_written = keys < ends[:, None]  # The others may hold NaN, which no mask hides in a sum.
    k, v = (
        jnp.where(
            is_written[:, :, None, None], jax.lax.collapse(x[listed], 1, 3).astype(q.dtype), 0
        )
        for x in pages
    )
    queries = first[:, None] + jnp.arange(q.shape[1])[None]
    mask = is_written[:, None] & (keys[:, None] > queries[:, :, None] - window)
    return pk.flash_attention(q, k, v, mask=mask[:, None], **options)
