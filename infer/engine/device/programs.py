"""The programs that run on the device. All that differs between requests reaches them as data."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_kernels as pk
from infer.engine.device.sampling import SAMPLER_WORDS, Sampler, logprobs_of, masked
from infer.engine.request_state import StepLogprobs
from infer.engine.snapshots import Transition
from models.text.base import LanguageModel
from models.text.layouts import PagedLayout, PageTable
from models.text.pictures import PictureTokens
from models.text.state import Paged, States

type Array = np.ndarray | jax.Array


@dataclasses.dataclass(frozen=True)
class Shape:
    """A bucket: all that `step` is compiled for."""

    rows: int
    tokens: int = 0  # The length of the flat axis, or 0 if each row decodes one token.
    steps: int = 1  # How many steps of decoding one call runs.
    adjusts: bool = False  # Whether a burst applies penalties and filters, and keeps its logits.
    drafts: int = 0  # The tokens that each step drafts and checks. See `drafting`.
    # A *lean* step draws at most one token for each row and scores none, and its prompts' rows hold
    # at most this many pages. That saves work with latent attention, or with stateless last layers.
    lean_pages: int | None = None
    pictures: bool = False  # Whether some of its tokens show pictures.

    @property
    def draws(self) -> int:
        """The rows of logits that a call makes."""
        return self.steps * self.rows * (1 + self.drafts)

    def __str__(self) -> str:
        if self.tokens:
            prefill = f"prefill of {self.tokens} tokens" + " with pictures" * self.pictures
            return "lean " * bool(self.lean_pages) + prefill
        rows = f"{self.rows} row{'s' * (self.rows > 1)}"
        return (
            f"decode of {rows}" + ", drafting" * bool(self.drafts) + ", with options" * self.adjusts
        )


class Outputs(NamedTuple):
    """What a step does with each row of logits. Each field is a view of the step's buffer."""

    picks: Any  # The index of its token on the flat axis.
    positions: Any  # The position of the token that it predicts.
    slots: Any  # Where the drawn token is stored; out of bounds if it is not wanted.
    penalty_rows: Any  # Its row of `Penalties`: its slot, or the last row, which stays zero.
    sampler: Any  # [rows, SAMPLER_WORDS]


class TableChanges(NamedTuple):
    """The entries of the page tables that a step sets before it runs. See `page_tables`."""

    places: Any  # Flat indices.
    pages: Any

    def applied(self, matrix: jax.Array) -> jax.Array:
        return matrix.ravel().at[self.places].set(self.pages, mode="drop").reshape(matrix.shape)


class Batch(NamedTuple):
    """A step's inputs. They are views of one int32 buffer, so they take one transfer.

    The host fills the views of a NumPy array, and the program reads those of its operand.
    """

    outputs: Outputs
    tokens: Any  # A token that the host has not read yet is `-1 - slot`.
    positions: Any
    rope_lengths: Any
    shifts: Any  # RoPE adds these to the positions. Some models' pictures take fewer than tokens.
    q_lengths: Any  # When decoding, this is how many of the steps the row takes part in.
    slots: Any  # Each row's row of the page tables.
    transitions: Any  # [rows, 4]. Each row's `Transition`, if the model has recurrent layers.
    changes: TableChanges
    kv_lengths: list[Any]  # One vector for each pool.

    @staticmethod
    def size(shape: Shape, table_widths: Sequence[int]) -> int:
        return sum(_part_sizes(shape, table_widths))

    @classmethod
    def view(cls, buffer: Array, shape: Shape, table_widths: Sequence[int]) -> "Batch":
        outputs, *parts = _split(buffer, _part_sizes(shape, table_widths))
        tokens, positions, rope_lengths, shifts, q_lengths, slots, transitions, *tables = parts
        places, pages, *kv_lengths = tables
        return cls(
            view_outputs(outputs, shape.rows),
            tokens,
            positions,
            rope_lengths,
            shifts,
            q_lengths,
            slots,
            transitions.reshape(shape.rows, -1),
            TableChanges(places, pages),
            kv_lengths,
        )

    def tables(self, matrix: Array, table_widths: Sequence[int]) -> list[PageTable]:
        """Returns the rows' page table in each pool, from the matrix of all slots' tables."""
        edges = itertools.pairwise(itertools.accumulate(table_widths, initial=0))
        pairs = zip(edges, self.kv_lengths, strict=True)
        return [PageTable(matrix[:, a:b][self.slots], lengths) for (a, b), lengths in pairs]

    def layout(
        self, shape: Shape, model: LanguageModel, tables: list[PageTable], i: jax.Array | int = 0
    ) -> PagedLayout:
        """Returns the layout of a call's step `i`."""
        sources, targets, *snapshots = self.transitions.T
        states = pk.StateRows(sources, targets, self.q_lengths, *snapshots)
        if not shape.tokens:  # A row that has left the burst reads and writes nothing.
            takes_part = i < self.q_lengths
            tables = lengthened(tables, i, takes_part)
            states = pk.StateRows(*(jnp.where(takes_part, each, -1) for each in (sources, targets)))
        q_lengths = self.q_lengths if shape.tokens else None
        return PagedLayout(by_spec(model, tables), q_lengths, states, shape.lean_pages)


def lengthened(
    tables: list[PageTable], tokens: jax.Array | int, takes_part: jax.Array
) -> list[PageTable]:
    """Returns the tables with more tokens in each row that takes part, and none in the others."""
    return [PageTable(p, jnp.where(takes_part, n + tokens, 0)) for p, n in tables]


def by_spec(
    model: LanguageModel, tables: list[PageTable]
) -> collections.OrderedDict[Paged, PageTable]:
    return collections.OrderedDict(zip(model.config.paged_specs, tables, strict=True))


def _part_sizes(shape: Shape, table_widths: Sequence[int]) -> list[int]:
    rows = shape.rows
    changes = 4 * rows + sum(table_widths) // 8  # Enough for new pages and for most prefix hits.
    per_token = [shape.tokens or rows] * 4
    per_pool = [rows] * len(table_widths)
    per_row = rows, rows, rows * len(Transition._fields)
    return [outputs_size(rows), *per_token, *per_row, changes, changes, *per_pool]


def outputs_size(rows: int) -> int:
    return rows * (len(Outputs._fields) - 1 + SAMPLER_WORDS)


def view_outputs(buffer: Array, rows: int) -> Outputs:
    *vectors, sampler = _split(buffer, [rows] * (len(Outputs._fields) - 1) + [rows * SAMPLER_WORDS])
    return Outputs._make([*vectors, sampler.reshape(rows, SAMPLER_WORDS)])


def _split(buffer: Array, sizes: list[int]) -> list[Array]:
    edges = itertools.accumulate(sizes, initial=0)
    return [buffer[start:end] for start, end in itertools.pairwise(edges)]


class Penalties(NamedTuple):
    """The tables of `Sampler.penalized`. Each is `[slots + 1, vocabulary]`."""

    seen: Any
    bias: Any

    def counted(self, rows: jax.Array, tokens: jax.Array, counts: jax.Array) -> "Penalties":
        """Notes that these rows have generated these tokens, wherever `counts` is true."""
        return self._replace(seen=self.seen.at[rows, tokens].add(2 * counts.astype(jnp.int32)))

    def after_burst(self, rows: jax.Array, tokens: jax.Array, is_kept: jax.Array) -> "Penalties":
        """Counts a burst's `tokens[..., rows]`. The last row means no penalty, and stays empty."""
        rows = jnp.broadcast_to(rows, tokens.shape)
        return self.counted(rows, tokens, is_kept & (rows < len(self.seen) - 1))


class DraftState(NamedTuple):
    """Where a drafting burst goes on from, in each slot."""

    output: Any  # [slots, width]. The head's output, from which it drafts the next token.
    position: Any  # That of the slot's latest token.
    replayed: Any  # How many tokens before that one the recurrent layers have yet to take in.
    before: Any  # [slots, drafts]. It ends with those tokens.


class SlotArrays(NamedTuple):
    """What the device keeps for each slot from step to step, besides the cache."""

    last: Any  # Its latest token, so that the next step need not wait for the host.
    tables: Any  # See `page_tables`.
    penalties: Penalties | None = None  # Only a step that `adjusts` takes them.
    drafts: DraftState | None = None  # Only the programs in `drafting` take it.


class Launched(NamedTuple):
    """What a step leaves on the device for the programs that follow it."""

    tokens: Any  # [draws]
    logits: Any  # [draws, vocabulary], unless it is a burst that does not adjust.
    hidden: Any = None  # [tokens, width], if it has prompts or a drafting head follows it.


def step(
    shape: Shape,
    table_widths: Sequence[int],
    vocabulary: int,
    model: LanguageModel,
    cache: States,
    slots: SlotArrays,
    buffer: jax.Array,
    pictures: PictureTokens | None = None,
) -> tuple[States, SlotArrays, Launched]:
    """Runs the model and draws tokens below `vocabulary`."""
    batch = Batch.view(buffer, shape, table_widths)
    outputs = batch.outputs
    sampler = Sampler.unpack(outputs.sampler)
    last, matrix, penalties, _ = slots
    matrix = batch.changes.applied(matrix)
    tables = batch.tables(matrix, table_widths)
    tokens = filled_in(batch.tokens, last)
    own = jax.tree.map(lambda table: table[outputs.penalty_rows], penalties)

    def forward(
        cache: States, tokens: jax.Array, own: Penalties | None, i: jax.Array | int
    ) -> tuple[States, Launched]:
        layout = batch.layout(shape, model, tables, i)
        positions = batch.positions + batch.shifts + i
        last_only = bool(shape.lean_pages and model.config.stateless_layers)
        [hidden], cache = model.extend(
            tokens[None], positions, cache, layout, batch.rope_lengths, last_only, pictures
        )
        picks = outputs.picks
        if last_only:
            picks = jnp.searchsorted(layout.last_tokens, picks, method="compare_all")
        logits = model.logits(hidden[picks] if shape.tokens else hidden)
        if shape.adjusts:  # XLA would run the head a second time, to write a burst's logits.
            logits = lax.optimization_barrier(logits)
        scores = logits[:, :vocabulary]
        drawn = draw(sampler, scores, outputs.positions + i, own)
        keeps_hidden = shape.tokens or model.config.drafting_head
        return cache, Launched(drawn, logits, hidden if keeps_hidden else None)

    def decode(carry: tuple[States, jax.Array, Any], i: jax.Array) -> tuple[Any, Launched]:
        cache, (drawn, logits, _) = forward(*carry, i)
        _, tokens, own = carry
        takes_part = i < batch.q_lengths
        own = own and own.counted(jnp.arange(shape.rows), drawn, takes_part)
        drawn = jnp.where(takes_part, drawn, tokens)
        kept = logits if shape.adjusts else None
        return (cache, drawn, own), Launched(reported(drawn, logits), kept)

    if shape.steps == 1 and not shape.adjusts:
        cache, launched = forward(cache, tokens, None, 0)
        tokens = launched.tokens
        launched = launched._replace(tokens=reported(tokens, launched.logits))
    else:
        steps = jnp.arange(shape.steps, dtype=jnp.int32)
        (cache, tokens, _), stacked = lax.scan(decode, (cache, tokens, own), steps)
        if penalties:
            is_kept = steps[:, None] < batch.q_lengths[None]
            penalties = penalties.after_burst(outputs.penalty_rows, stacked.tokens, is_kept)
        launched = jax.tree.map(lambda x: lax.collapse(x, 0, 2), stacked)
    slots = SlotArrays(last.at[outputs.slots].set(tokens, mode="drop"), matrix, penalties)
    return cache, slots, launched


def draw(
    sampler: Sampler, scores: jax.Array, positions: jax.Array, penalties: Penalties | None
) -> jax.Array:
    """Draws a token for each row. Given the rows' penalties, it applies them and the filters."""
    if penalties is None:
        return sampler.draw(scores, positions)
    return sampler.draw_filtered(sampler.penalized(scores, *penalties), positions)


def redraw(
    penalties: Penalties, last: jax.Array, logits: jax.Array, buffer: jax.Array, masks: jax.Array
) -> tuple[Penalties, jax.Array, jax.Array]:
    """Draws a step's tokens again, with penalties, masks and filters."""
    outputs = view_outputs(buffer, len(logits))
    sampler = Sampler.unpack(outputs.sampler)
    vocabulary = penalties.seen.shape[1]
    rows = outputs.penalty_rows
    scores = sampler.penalized(logits[:, :vocabulary], penalties.seen[rows], penalties.bias[rows])
    tokens = sampler.draw_filtered(masked(scores, masks), outputs.positions)
    penalties = penalties.counted(rows, tokens, rows < len(last))
    return penalties, last.at[outputs.slots].set(tokens, mode="drop"), reported(tokens, logits)


def redraw_masked(
    vocabulary: int, last: jax.Array, logits: jax.Array, buffer: jax.Array, masks: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Draws a step's tokens again with masks alone, which takes one pass over the logits."""
    outputs = view_outputs(buffer, len(logits))
    sampler = Sampler.unpack(outputs.sampler)
    tokens = sampler.draw(masked(logits[:, :vocabulary], masks), outputs.positions)
    return last.at[outputs.slots].set(tokens, mode="drop"), reported(tokens, logits)


def filled_in(tokens: jax.Array, last: jax.Array) -> jax.Array:
    """Replaces each `-1 - slot` with that slot's latest token."""
    return jnp.where(tokens < 0, last[jnp.maximum(-1 - tokens, 0)], tokens)


def reported(tokens: jax.Array, logits: jax.Array) -> jax.Array:
    """Puts -1 in a row whose hidden state is not finite, which every one of its logits shows."""
    return jnp.where(jnp.isfinite(logits[:, 0]), tokens, -1)


def score(
    rows: int, likeliest: int, model: LanguageModel, hidden: jax.Array, labels: jax.Array
) -> StepLogprobs:
    """Returns the log-probability of each token's label, holding at most `rows` rows of logits.

    More tokens than that go through the fused loss, which stores no logits, if the head is one
    16-bit table and no likeliest tokens are wanted.
    """
    _, head = model.head()
    is_fusable = model.dtype.itemsize == 2 and not (head.is_quantized or head.shared_rows)
    if is_fusable and len(labels) > rows and not likeliest:
        return StepLogprobs(-model.head_loss(hidden, labels, reduction="none"))
    rows = math.gcd(rows, len(labels))
    parts = hidden.reshape(-1, rows, hidden.shape[1]), labels.reshape(-1, rows)
    found = lax.map(lambda part: logprobs_of(model.logits(part[0]), part[1], likeliest), parts)
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2), found)


def set_penalties(penalties: Penalties, slot: jax.Array, row: Penalties) -> Penalties:
    return jax.tree.map(lambda table, values: table.at[slot].set(values), penalties, row)
