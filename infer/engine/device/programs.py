"""The programs that run on the device. All that differs between requests reaches them as data."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from infer.engine.device.sampling import SAMPLER_WORDS, Sampler, Scores, masked
from models.text.base import LanguageModel
from models.text.cache import Cache, Rows


@dataclasses.dataclass(frozen=True)
class Shape:
    """A bucket: all that `step` is compiled for."""

    rows: int
    tokens: int = 0  # On the flat axis; 0 if each row decodes one token.
    steps: int = 1  # Of decoding, in one call.
    filters: bool = False  # Whether it applies top-k, top-p and min-p itself.

    def __str__(self) -> str:
        if self.tokens:
            return f"prefill of {self.tokens} tokens"
        return f"decode of {self.rows} row{'s' * (self.rows > 1)}" + ", filtered" * self.filters


class Outputs(NamedTuple):
    """For each row of logits."""

    picks: Any  # The index of its token on the flat axis.
    positions: Any  # Of the token that it predicts.
    slots: Any  # Where the drawn token is stored; out of bounds if it is not wanted.
    penalty_rows: Any  # Of `Penalties`: its slot, or the last row, which stays zero.
    labels: Any  # The known next token, or -1 if it is drawn.
    sampler: Any  # [rows, SAMPLER_WORDS]


class Batch(NamedTuple):
    """A step's inputs. They are views of one array, so they take one transfer to the device."""

    outputs: Outputs
    tokens: Any  # A token that the host has not read yet is `-1 - slot`.
    positions: Any
    horizons: Any
    kv_lengths: Any
    q_lengths: Any  # When decoding: how many of the steps the row takes part in.
    page_table: Any

    @staticmethod
    def size(shape: Shape, most_pages: int) -> int:
        return (
            outputs_size(shape.rows)
            + 3 * (shape.tokens or shape.rows)
            + (2 + most_pages) * shape.rows
        )

    @classmethod
    def view(cls, words: Any, shape: Shape) -> "Batch":
        rows, tokens = shape.rows, shape.tokens or shape.rows
        outputs, *vectors, table = _split(words, outputs_size(rows), *[tokens] * 3, rows, rows)
        return cls(view_outputs(outputs, rows), *vectors, table.reshape(rows, -1))  # type: ignore[call-arg]


def outputs_size(rows: int) -> int:
    return rows * (len(Outputs._fields) - 1 + SAMPLER_WORDS)


def view_outputs(words: Any, rows: int) -> Outputs:
    *vectors, sampler = _split(words, *[rows] * (len(Outputs._fields) - 1))
    return Outputs(*vectors, sampler.reshape(rows, SAMPLER_WORDS))  # type: ignore[call-arg]


def _split(words: Any, *sizes: int) -> list[Any]:
    """Parts of such sizes, and then the rest."""
    ends = np.cumsum(sizes).tolist()
    return [words[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]


class Penalties(NamedTuple):
    """Each `[slots + 1, vocabulary]`; see `Sampler.penalized`."""

    seen: Any
    bias: Any


def step(
    shape: Shape, vocabulary: int, model: LanguageModel, cache: Cache, last: Any, words: Any
) -> tuple[Cache, jax.Array, jax.Array, jax.Array | None]:
    """Runs the model and draws tokens below `vocabulary`.

    `last[slots]` holds each sequence's latest token, so that the next step need not wait for the
    host. Returns the cache, `last`, the tokens `[steps, rows]`, and a single step's logits.
    """
    batch = Batch.view(words, shape)
    outputs, sampler = batch.outputs, Sampler.unpack(batch.outputs.sampler)
    draw = sampler.draw_filtered if shape.filters else sampler.draw
    tokens = jnp.where(batch.tokens < 0, last[jnp.maximum(-1 - batch.tokens, 0)], batch.tokens)

    def forward(cache: Cache, tokens: jax.Array, i: Any) -> tuple[Cache, jax.Array, jax.Array]:
        if shape.tokens:
            rows = Rows(batch.page_table, batch.kv_lengths, batch.q_lengths)
        else:
            rows = Rows(batch.page_table, jnp.where(i < batch.q_lengths, batch.kv_lengths + i, 0))
        [hidden], cache = model.step(tokens[None], batch.positions + i, cache, rows, batch.horizons)
        logits = model.logits(hidden[outputs.picks] if shape.tokens else hidden)
        return cache, draw(logits[:, :vocabulary], outputs.positions + i), logits

    def decode(state: tuple[Cache, jax.Array], i: jax.Array) -> tuple[Any, jax.Array]:
        cache, drawn, logits = forward(*state, i)
        drawn = jnp.where(i < batch.q_lengths, drawn, state[1])
        return (cache, drawn), _reported(drawn, logits)

    if shape.steps == 1:
        cache, tokens, logits = forward(cache, tokens, 0)
        drawn = _reported(tokens, logits)[None]
    else:
        steps, logits = jnp.arange(shape.steps, dtype=jnp.int32), None
        (cache, tokens), drawn = lax.scan(decode, (cache, tokens), steps)
    return cache, last.at[outputs.slots].set(tokens, mode="drop"), drawn, logits


def redraw(
    penalties: Penalties, last: Any, logits: Any, words: Any, masks: Any
) -> tuple[Penalties, jax.Array, jax.Array]:
    """Draws a step's tokens again, with penalties, masks and filters, if some row has them."""
    outputs, (rows, vocabulary) = view_outputs(words, len(logits)), penalties.seen.shape
    sampler, index = Sampler.unpack(outputs.sampler), outputs.penalty_rows
    scores = sampler.penalized(logits[:, :vocabulary], penalties.seen[index], penalties.bias[index])
    tokens = sampler.draw_filtered(masked(scores, masks), outputs.positions)
    seen = penalties.seen.at[index, tokens].add(jnp.where(index < rows - 1, 2, 0).astype(jnp.int32))
    last = last.at[outputs.slots].set(tokens, mode="drop")
    return penalties._replace(seen=seen), last, _reported(tokens, logits)[None]


def redraw_masked(
    vocabulary: int, last: Any, logits: Any, words: Any, masks: Any
) -> tuple[jax.Array, jax.Array]:
    """As `redraw`, in one pass over the logits, if no row has a penalty or a filter."""
    outputs = view_outputs(words, len(logits))
    tokens = Sampler.unpack(outputs.sampler).draw(
        masked(logits[:, :vocabulary], masks), outputs.positions
    )
    return last.at[outputs.slots].set(tokens, mode="drop"), _reported(tokens, logits)[None]


def _reported(tokens: jax.Array, logits: jax.Array) -> jax.Array:
    """-1 in a row whose hidden state is not finite, which every one of its logits shows."""
    return jnp.where(jnp.isfinite(logits[:, 0]), tokens, -1)


def score(logits: Any, drawn: Any, words: Any) -> Scores:
    labels = view_outputs(words, len(logits)).labels
    return Scores.of(logits, jnp.where(labels < 0, drawn[0], labels))


def set_penalties(penalties: Penalties, slot: Any, row: Penalties) -> Penalties:
    return jax.tree.map(lambda table, values: table.at[slot].set(values), penalties, row)
