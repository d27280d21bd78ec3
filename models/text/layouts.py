"""How a step's tokens form sequences, and attention for each such layout.

A recurrent mixer reads `WholeLayout.segment_ids` or `PagedLayout.slots` itself.
"""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol, TypedDict, Unpack

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

import pallas_kernels as pk
from models.nn.dropout import Dropout
from models.text.state import PAGE_SIZE, Paged, State, pages_for

# Each is [batch, seq, heads, head_dim]. A layer that shares a state has None for k and v.
type QKV = tuple[jax.Array, Any, Any]

_SHORT_STEP = 512  # Up to this many tokens, a cascade would slow a step with prompts by 2%.
_WIDEST_SHARED = 256  # A cascade of wider heads looks for no shared pages, and so costs less.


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
    """Each row of the batch holds whole sequences, so there is no cache.

    A layer's new state is its keys and values, for any layer that shares them.
    """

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
        return self.attend_where(qkv, state, dropout, causal=True, window=spec.window, **options)

    def attend_where(
        self, qkv: QKV, state: State, dropout: Dropout, **options: Any
    ) -> tuple[jax.Array, State]:
        """Attends within each sequence, to the keys that `pk.flash_attention`'s options allow."""
        q, *own = qkv
        k, v = state if own[0] is None else own
        out = pk.flash_attention(
            q,
            k,
            v,
            segment_ids=self.segment_ids,
            kv_lengths=self.lengths,
            dropout_rate=dropout.rate,
            dropout_key=dropout.key,
            deterministic=False,
            **options,
        )
        return out, (k, v)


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


class Prompts(NamedTuple):
    """The pages of the rows that have several tokens in a step, copied end to end."""

    pages: jax.Array  # [prompt_pages]. Where each is in the cache.
    used: jax.Array  # How many of those count.
    table: PageTable  # It lists the copies. The other rows have no keys there.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedLayout:
    """The step's tokens, read in order, continue sequences whose earlier tokens are in pages."""

    tables: collections.OrderedDict[Paged, PageTable]
    q_lengths: Any = None  # [rows]. With None, each row has one token.
    slots: pk.StateRows | None = None  # Where the rows' recurrent states are.
    # If given, the rows with several tokens hold at most this many pages together.
    prompt_pages: int | None = jax.tree.static(default=None)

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
        shape = qkv[0].shape
        q, k, v = jax.tree.map(lambda x: padded(lax.collapse(x, 0, 2), state[0]), qkv)
        result = pk.paged_attention(
            q,
            state[0],
            state[1],
            *self.tables[spec],
            self.q_lengths,
            window=spec.window,
            new=None if k is None else (k, v),
            cascade=self.q_lengths is None or len(q) > _SHORT_STEP or shape[3] > _WIDEST_SHARED,
            **options,
        )
        out, *pages = [result] if k is None else result
        return out[..., : shape[3]].reshape(shape), tuple(pages)

    def attend_to_latents(
        self, q: jax.Array, entries: jax.Array | None, spec: Paged, state: State, scale: float
    ) -> tuple[jax.Array, State]:
        """Attends for `q[tokens, heads, size]`, after it stores any `entries[tokens, 1, size]`."""
        [pages] = state
        new = None if entries is None else (padded(entries, pages), None)
        rows = *self.tables[spec], self.q_lengths
        options: dict[str, Any] = {"scale": scale, "new": new, "value_dim": spec.value_dim}
        result = pk.paged_attention(padded(q, pages), pages, None, *rows, cascade=True, **options)
        return (result[0], result[1:2]) if new else (result, state)

    def stored(self, entries: jax.Array, spec: Paged, state: State) -> State:
        """Returns a state of latents with the step's entries in it."""
        [pages] = state
        table, lengths = self.tables[spec]
        last = self.last_tokens
        tokens = jnp.arange(len(entries), dtype=jnp.int32)
        row = jnp.searchsorted(last, tokens, method="scan_unrolled")
        column, offset = jnp.divmod(lengths[row] - 1 - (last[row] - tokens), PAGE_SIZE)
        page = jnp.where(tokens <= last[-1], table[row, column], len(pages))  # Or it is padding.
        return (pages.at[page, offset].set(padded(entries, pages), mode="drop"),)

    def prompts(self, spec: Paged) -> Prompts:
        assert self.prompt_pages
        table, lengths = self.tables[spec]
        lengths = jnp.where(self.q_lengths > 1, lengths, 0)
        counts = (lengths + PAGE_SIZE - 1) // PAGE_SIZE
        ends = counts.cumsum()
        starts = ends - counts
        copies = jnp.arange(self.prompt_pages, dtype=jnp.int32)
        row = jnp.searchsorted(ends, copies, side="right", method="compare_all")
        of_copies = PageTable(starts[:, None] + copies[None], lengths)
        return Prompts(table[row, copies - starts[row]], ends[-1], of_copies)

    @property
    def last_tokens(self) -> jax.Array:
        """Each row's last token, as an index on the flat axis."""
        return self.q_lengths.cumsum() - 1

    def decoding_rows(self, count: int) -> tuple[jax.Array, "PagedLayout"]:
        """Returns the token of each row that has just one, and a layout of only those tokens.

        For the other rows the index is `count`, which is out of bounds.
        """
        decodes = self.q_lengths == 1
        tables = collections.OrderedDict(
            (spec, PageTable(pages, jnp.where(decodes, lengths, 0)))
            for spec, (pages, lengths) in self.tables.items()
        )
        return jnp.where(decodes, self.last_tokens, count), PagedLayout(tables)


def padded(heads: jax.Array, pages: jax.Array) -> jax.Array:
    """Pads `heads[tokens, heads, size]` to the size that the pages have."""
    missing = pages.shape[3] - heads.shape[2]
    return jnp.pad(heads, ((0, 0), (0, 0), (0, missing))) if missing else heads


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
