"""How a step's tokens form sequences, and attention for each such layout.

A recurrent mixer reads `WholeLayout.segment_ids` or `PagedLayout.slots` itself.
"""

import collections
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol, TypedDict, Unpack

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

import pallas_kernels as pk
from models.nn.dropout import Dropout
from models.text.state import Paged, State, pages_for

type QKV = tuple[jax.Array, jax.Array, jax.Array]  # Each is [batch, seq, heads, head_dim].

_SHORT_STEP = 512  # Up to this many tokens, a cascade would slow a step with prompts by 2%.


class ScoreOptions(TypedDict, total=False):
    """The options of `pk.flash_attention` that a layer sets."""

    scale: float
    softcap: float | None
    sinks: jax.Array | None


class AttentionLayout(Protocol):
    """Says which tokens each token of a step attends to. It is a pytree."""

    def attend(
        self,
        qkv: QKV,
        spec: Paged,
        state: State,
        dropout: Dropout,
        **options: Unpack[ScoreOptions],
    ) -> tuple[jax.Array, State]:
        """Returns the attention's result, in the shape of the queries, and the new state."""


class WholeLayout(NamedTuple):
    """Each row of the batch holds whole sequences, so no state is read or kept."""

    segment_ids: jax.Array | None = None  # [batch, seq]. Each sequence of a row has its own id.
    lengths: jax.Array | None = None  # [batch]. Later tokens are padding, which no token sees.

    def attend(
        self,
        qkv: QKV,
        spec: Paged,
        state: State,
        dropout: Dropout,
        **options: Unpack[ScoreOptions],
    ) -> tuple[jax.Array, State]:
        out = pk.flash_attention(
            *qkv,
            causal=True,
            window=spec.window,
            segment_ids=self.segment_ids,
            kv_lengths=self.lengths,
            dropout_rate=dropout.rate,
            dropout_key=dropout.key,
            deterministic=False,
            **options,
        )
        return out, state


class BidirectionalLayout(NamedTuple):
    """Each row holds whole sequences, in which every token sees every other, as in BERT."""

    segment_ids: jax.Array  # [batch, seq]
    bias: jax.Array | None = None  # [heads, seq, seq]. It is added to the scores of every layer.

    def attend(
        self,
        qkv: QKV,
        spec: Paged,
        state: State,
        dropout: Dropout,
        **options: Unpack[ScoreOptions],
    ) -> tuple[jax.Array, State]:
        def together(qkv: QKV, bias: jax.Array | None) -> jax.Array:
            return pk.flash_attention(*qkv, segment_ids=self.segment_ids, bias=bias, **options)

        def head_by_head(qkv: QKV, bias: jax.Array | None) -> jax.Array:
            """Keeps the scores within a CPU's cache, which makes XLA several times faster."""
            heads = tuple(jnp.moveaxis(x, 2, 0)[:, :, :, None] for x in qkv)
            out = lax.map(lambda one: together(*one), (heads, bias))
            return jnp.moveaxis(out[:, :, :, 0], 0, 2)

        return lax.platform_dependent(qkv, self.bias, cpu=head_by_head, default=together), state


class PageTable(NamedTuple):
    """Each row's pages in one pool, as `pk.paged_attention` takes them.

    Pages behind a window may be left out. A row's length then counts from its first listed page.
    """

    pages: Any  # Integers [rows, most_pages], of NumPy or JAX.
    kv_lengths: Any  # [rows]


class PagedLayout(NamedTuple):
    """The step's tokens, read in order, continue sequences whose earlier tokens are in pages."""

    tables: collections.OrderedDict[Paged, PageTable]
    q_lengths: ArrayLike | None = None  # [rows]. With None, each row has one token.
    slots: pk.StateRows | None = None  # Where the rows' recurrent states are.

    @classmethod
    def of_batch(
        cls,
        specs: Iterable[Paged],
        batch: int,
        context: int,
        length: ArrayLike,
        queries: int = 1,
        unpadded: ArrayLike | None = None,
    ) -> "PagedLayout":
        """Returns the layout in which each row owns a slot and `pages_for(context)` pages.

        `unpadded[batch]` counts the queries before any padding, which a slot must not take in.
        """
        pages = jnp.arange(batch * pages_for(context), dtype=jnp.int32).reshape(batch, -1)
        q_lengths = None if queries == 1 else jnp.full(batch, queries, jnp.int32)
        table = PageTable(pages, jnp.broadcast_to(length, batch))
        own = jnp.arange(batch, dtype=jnp.int32)
        slots = pk.StateRows(jnp.where(table.kv_lengths > queries, own, -1), own, q_lengths)
        if unpadded is not None and q_lengths is not None:
            slots = pk.StateRows(slots.sources, jnp.full_like(own, -1), q_lengths, own, unpadded)
        return cls(collections.OrderedDict.fromkeys(specs, table), q_lengths, slots)

    def attend(
        self,
        qkv: QKV,
        spec: Paged,
        state: State,
        dropout: Dropout,
        **options: Unpack[ScoreOptions],
    ) -> tuple[jax.Array, State]:
        """Stores the step's keys and values, and attends to what each row has stored."""
        k_pages, v_pages = state
        shape = qkv[0].shape
        q, k, v = (x.reshape(-1, *x.shape[2:]) for x in qkv)
        if padding := k_pages.shape[3] - shape[3]:
            q, k, v = (jnp.pad(x, ((0, 0), (0, 0), (0, padding))) for x in (q, k, v))
        out, *pages = pk.paged_attention(
            q,
            k_pages,
            v_pages,
            *self.tables[spec],
            self.q_lengths,
            window=spec.window,
            new=(k, v),
            cascade=self.q_lengths is None or len(q) > _SHORT_STEP,
            **options,
        )
        return out[..., : shape[3]].reshape(shape), tuple(pages)


def segment_positions(segment_ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each token's position in its run of equal ids, and the length of that run."""
    seq = segment_ids.shape[1]
    places = jnp.arange(seq)[None]
    changes = segment_ids[:, 1:] != segment_ids[:, :-1]
    starts = jnp.where(jnp.pad(changes, ((0, 0), (1, 0))), places, 0)
    ends = jnp.where(jnp.pad(changes, ((0, 0), (0, 1))), places + 1, seq)
    starts = lax.cummax(starts, axis=1)
    ends = lax.cummin(ends, axis=1, reverse=True)
    return places - starts, ends - starts
