"""The programs that run on the device. All that differs between requests reaches them as data."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from infer.engine.device.sampling import SAMPLER_WORDS, Sampler, logprobs_of, masked
from infer.engine.request_state import StepLogprobs
from models.text.base import LanguageModel
from models.text.layouts import PagedLayout, PageTable
from models.text.state import States

type Array = np.ndarray | jax.Array


@dataclasses.dataclass(frozen=True)
class Shape:
    """A bucket: all that `step` is compiled for."""

    rows: int
    tokens: int = 0  # The length of the flat axis, or 0 if each row decodes one token.
    steps: int = 1  # How many steps of decoding one call runs.
    filters: bool = False  # Whether it applies top-k, top-p and min-p itself.

    def __str__(self) -> str:
        if self.tokens:
            return f"prefill of {self.tokens} tokens"
        return f"decode of {self.rows} row{'s' * (self.rows > 1)}" + ", filtered" * self.filters


class Outputs(NamedTuple):
    """What a step does with each row of logits. Each field is a view of the step's buffer."""

    picks: Any  # The index of its token on the flat axis.
    positions: Any  # The position of the token that it predicts.
    slots: Any  # Where the drawn token is stored; out of bounds if it is not wanted.
    penalty_rows: Any  # Its row of `Penalties`: its slot, or the last row, which stays zero.
    labels: Any  # The known next token, or -1 if it is drawn.
    sampler: Any  # [rows, SAMPLER_WORDS]


class Batch(NamedTuple):
    """A step's inputs. They are views of one int32 buffer, so they take one transfer.

    The host fills the views of a NumPy array, and the program reads those of its operand.
    """

    outputs: Outputs
    tokens: Any  # A token that the host has not read yet is `-1 - slot`.
    positions: Any
    rope_lengths: Any
    q_lengths: Any  # When decoding, this is how many of the steps the row takes part in.
    tables: list[PageTable]  # One for each pool.

    @staticmethod
    def size(shape: Shape, table_widths: Sequence[int]) -> int:
        return sum(_part_sizes(shape, table_widths))

    @classmethod
    def view(cls, buffer: Array, shape: Shape, table_widths: Sequence[int]) -> "Batch":
        parts = _split(buffer, _part_sizes(shape, table_widths))
        outputs, tokens, positions, rope_lengths, q_lengths, *rest = parts
        pairs = zip(rest[::2], rest[1::2], strict=True)
        tables = [PageTable(pages.reshape(shape.rows, -1), lengths) for lengths, pages in pairs]
        return cls(
            view_outputs(outputs, shape.rows), tokens, positions, rope_lengths, q_lengths, tables
        )


def _part_sizes(shape: Shape, table_widths: Sequence[int]) -> list[int]:
    rows = shape.rows
    tables = [size for width in table_widths for size in (rows, rows * width)]
    return [outputs_size(rows), *[shape.tokens or rows] * 3, rows, *tables]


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


def step(
    shape: Shape,
    table_widths: Sequence[int],
    vocabulary: int,
    model: LanguageModel,
    cache: States,
    last: jax.Array,
    buffer: jax.Array,
) -> tuple[States, jax.Array, jax.Array, jax.Array | None]:
    """Runs the model and draws tokens below `vocabulary`.

    `last[slots]` holds each sequence's latest token, so that the next step need not wait for the
    host. Returns the cache, `last`, the tokens `[steps, rows]`, and a single step's logits.
    """
    batch = Batch.view(buffer, shape, table_widths)
    outputs = batch.outputs
    sampler = Sampler.unpack(outputs.sampler)
    draw = sampler.draw_filtered if shape.filters else sampler.draw
    tokens = jnp.where(batch.tokens < 0, last[jnp.maximum(-1 - batch.tokens, 0)], batch.tokens)

    def layout_at(i: jax.Array | int) -> PagedLayout:
        tables = batch.tables
        if not shape.tokens:  # A row that has left the burst attends to nothing.
            tables = [PageTable(p, jnp.where(i < batch.q_lengths, n + i, 0)) for p, n in tables]
        by_spec = collections.OrderedDict(zip(model.config.state_specs, tables, strict=True))
        return PagedLayout(by_spec, batch.q_lengths if shape.tokens else None)

    def forward(
        cache: States, tokens: jax.Array, i: jax.Array | int
    ) -> tuple[States, jax.Array, jax.Array]:
        layout = layout_at(i)
        positions = batch.positions + i
        [hidden], cache = model.extend(tokens[None], positions, cache, layout, batch.rope_lengths)
        logits = model.logits(hidden[outputs.picks] if shape.tokens else hidden)
        return cache, draw(logits[:, :vocabulary], outputs.positions + i), logits

    def decode(carry: tuple[States, jax.Array], i: jax.Array) -> tuple[Any, jax.Array]:
        cache, drawn, logits = forward(*carry, i)
        drawn = jnp.where(i < batch.q_lengths, drawn, carry[1])
        return (cache, drawn), _reported(drawn, logits)

    logits = None
    if shape.steps == 1:
        cache, tokens, logits = forward(cache, tokens, 0)
        drawn = _reported(tokens, logits)[None]
    else:
        steps = jnp.arange(shape.steps, dtype=jnp.int32)
        (cache, tokens), drawn = lax.scan(decode, (cache, tokens), steps)
    return cache, last.at[outputs.slots].set(tokens, mode="drop"), drawn, logits


def redraw(
    penalties: Penalties, last: jax.Array, logits: jax.Array, buffer: jax.Array, masks: jax.Array
) -> tuple[Penalties, jax.Array, jax.Array]:
    """Draws a step's tokens again, with penalties, masks and filters."""
    outputs = view_outputs(buffer, len(logits))
    sampler = Sampler.unpack(outputs.sampler)
    rows, vocabulary = penalties.seen.shape
    index = outputs.penalty_rows
    scores = sampler.penalized(logits[:, :vocabulary], penalties.seen[index], penalties.bias[index])
    tokens = sampler.draw_filtered(masked(scores, masks), outputs.positions)
    seen = penalties.seen.at[index, tokens].add(jnp.where(index < rows - 1, 2, 0).astype(jnp.int32))
    last = last.at[outputs.slots].set(tokens, mode="drop")
    return penalties._replace(seen=seen), last, _reported(tokens, logits)[None]


def redraw_masked(
    vocabulary: int, last: jax.Array, logits: jax.Array, buffer: jax.Array, masks: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Draws a step's tokens again with masks alone, which takes one pass over the logits."""
    outputs = view_outputs(buffer, len(logits))
    sampler = Sampler.unpack(outputs.sampler)
    tokens = sampler.draw(masked(logits[:, :vocabulary], masks), outputs.positions)
    return last.at[outputs.slots].set(tokens, mode="drop"), _reported(tokens, logits)[None]


def _reported(tokens: jax.Array, logits: jax.Array) -> jax.Array:
    """Puts -1 in a row whose hidden state is not finite, which every one of its logits shows."""
    return jnp.where(jnp.isfinite(logits[:, 0]), tokens, -1)


def logprobs(logits: jax.Array, drawn: jax.Array, buffer: jax.Array) -> StepLogprobs:
    labels = view_outputs(buffer, len(logits)).labels
    return logprobs_of(logits, jnp.where(labels < 0, drawn[0], labels))


def set_penalties(penalties: Penalties, slot: jax.Array, row: Penalties) -> Penalties:
    return jax.tree.map(lambda table, values: table.at[slot].set(values), penalties, row)
