"""The programs that speculate with a model's own drafting head, without waiting for the host.

Each step of a `burst` drafts a few tokens, checks them, and moves on as far as they were right. The
slots' positions stay on the device, so the next burst can be launched before this one is read.

The head attends to its own earlier results, so it must see every token. A burst shows it the tokens
that it checks, and `follow` those of any other step.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import pallas_kernels as pk
from infer.engine.device import programs
from infer.engine.device.programs import Batch, DraftState, Launched, Penalties, Shape, SlotArrays
from infer.engine.device.sampling import Sampler
from models.text.base import LanguageModel
from models.text.layouts import PagedLayout, PageTable
from models.text.state import Paged, States

# A burst reports these in place of the tokens that it does not keep.
REJECTED = -2  # It follows a wrong guess.
UNCHECKED = -3  # It lies past the last position that the row may reach.


def follow(
    shape: Shape,
    table_widths: Sequence[int],
    model: LanguageModel,
    cache: States,
    slots: SlotArrays,
    buffer: jax.Array,
    hidden: jax.Array,
    next_tokens: jax.Array,
) -> tuple[States, SlotArrays, None]:
    """Runs the head over a step's tokens, and leaves each row that drew one ready to draft.

    `buffer` and `hidden` are that step's, and `next_tokens` has the token that follows each.
    """
    batch = Batch.view(buffer, shape, table_widths)
    layout = batch.layout(shape, model, batch.tables(slots.tables, table_widths))
    next_tokens = programs.filled_in(next_tokens, slots.last)
    place = _Place(batch.positions + batch.shifts, layout, batch.rope_lengths)
    output, cache = _run_head(model, cache, model.head()[0](hidden), next_tokens, place)
    outputs = batch.outputs
    fresh = DraftState(output[outputs.picks] if shape.tokens else output, outputs.positions, 0, 0)
    return cache, slots._replace(drafts=_stored(slots.drafts, outputs.slots, fresh)), None


def burst(
    shape: Shape,
    table_widths: Sequence[int],
    vocabulary: int,
    model: LanguageModel,
    cache: States,
    slots: SlotArrays,
    buffer: jax.Array,
) -> tuple[States, SlotArrays, Launched]:
    """Runs steps that each draft and check. The results are `[steps, 1 + drafts, rows]`, flat.

    A row may compute `q_lengths` positions from its `positions` on, though an unread burst may
    have done the first of them.
    """
    batch = Batch.view(buffer, shape, table_widths)
    outputs = batch.outputs
    matrix = batch.changes.applied(slots.tables)
    steps = _Steps(shape, vocabulary, model, batch, batch.tables(matrix, table_widths))
    last, state = jax.tree.map(lambda x: x[batch.slots], (slots.last, slots.drafts))
    own = jax.tree.map(lambda table: table[outputs.penalty_rows], slots.penalties)
    end, stacked = lax.scan(steps.run, _Carry(cache, last, state, own), length=shape.steps)
    penalties = slots.penalties
    if penalties:
        penalties = penalties.after_burst(outputs.penalty_rows, stacked.tokens, stacked.tokens >= 0)
    last, state = _stored((slots.last, slots.drafts), outputs.slots, (end.last, end.state))
    launched = jax.tree.map(lambda x: lax.collapse(x, 0, 3), stacked)
    return end.cache, SlotArrays(last, matrix, penalties, state), launched


class _Place(NamedTuple):
    """Where the tokens of a forward pass are."""

    positions: jax.Array
    layout: PagedLayout
    rope_lengths: jax.Array


class _Carry(NamedTuple):
    """What passes from one step to the next. All but the cache is by row."""

    cache: States
    last: jax.Array
    state: DraftState
    penalties: Penalties | None


@dataclasses.dataclass(frozen=True)
class _Steps:
    """The parts of a burst's step, and all that is the same in each."""

    shape: Shape
    vocabulary: int
    model: LanguageModel
    batch: Batch
    tables: list[PageTable]

    def run(self, carry: _Carry, _: None) -> tuple[_Carry, Launched]:
        model = self.model
        state = carry.state
        drafts = self.shape.drafts
        rows = jnp.arange(self.shape.rows)
        draws = jnp.arange(1 + drafts)[:, None]
        end = self.batch.positions + self.batch.q_lengths  # No row computes this position.
        room = jnp.where(self.batch.q_lengths > 0, end - state.position, 0)
        checked = room.clip(0, 1 + drafts)  # The latest token, and as much of the draft as fits.
        cache, guesses, penalties = self._draft(carry, checked)

        # Each row has any tokens to replay, its latest one and the draft. They lie end to end.
        sizes = jnp.where(checked > 0, state.replayed + checked, 0)
        latest = sizes.cumsum() - checked  # Its index on the flat axis.
        most = (1 + drafts) * (1 + model.config.is_recurrent)
        flat = jnp.arange(len(rows) * most)
        row = (flat[:, None] >= sizes.cumsum()[None, :-1]).sum(1)
        ahead = jnp.minimum(flat - latest[row], drafts)  # How far it is past the latest token.
        line = jnp.concatenate([state.before.T, carry.last[None], guesses])
        place = _Place(
            (state.position + self.batch.shifts)[row] + ahead,
            self._check_layout(state, checked, sizes),
            self.batch.rope_lengths[row],
        )
        tokens = line[drafts + ahead, row]
        [hidden], cache = model.extend(
            tokens[None], place.positions, cache, place.layout, place.rope_lengths
        )

        logits = model.logits(hidden[(latest[None] + draws).ravel()])
        if self.shape.adjusts:  # XLA would compute the logits a second time, to write them.
            logits = lax.optimization_barrier(logits)
        drawn = self._draw(logits, state.position[None] + 1 + draws, penalties)
        is_checked = draws < checked[None]
        accepted = ((drawn[:-1] == guesses) & is_checked[1:]).cumprod(0).sum(0, dtype=jnp.int32)
        is_kept = is_checked & (draws <= accepted[None])

        # The head sees the tokens that were drawn, in place of its guesses.
        line = jnp.concatenate([line[: drafts + 1], drawn])
        hidden = model.head()[0](hidden)
        output, cache = _run_head(model, cache, hidden, line[drafts + ahead + 1, row], place)

        recent = line[1 + accepted[None] + draws, rows[None]]
        replayed = accepted * int(model.config.is_recurrent)
        moved = DraftState(
            output[latest + accepted], state.position + 1 + accepted, replayed, recent[:-1].T
        )
        last, state = _where(checked > 0, (recent[-1], moved), (carry.last, state))
        own = carry.penalties and carry.penalties.counted(rows[None], drawn, is_kept)
        tokens = programs.reported(drawn.ravel(), logits).reshape(drawn.shape)
        tokens = jnp.where(is_kept, tokens, jnp.where(is_checked, REJECTED, UNCHECKED))
        kept_logits = logits.reshape(*drawn.shape, -1) if self.shape.adjusts else None
        return _Carry(cache, last, state, own), Launched(tokens, kept_logits)

    def _draft(
        self, carry: _Carry, checked: jax.Array
    ) -> tuple[States, jax.Array, Penalties | None]:
        """Returns the cache, the guesses `[drafts, rows]`, and the penalties of a check's draws.

        It draws as the check will, with the same random numbers, so that sampled guesses are right
        too. A check's draw counts only after right guesses, so its penalties count those.
        """
        cache, _, (output, position, *_), own = carry
        rows = jnp.arange(self.shape.rows)
        guesses: list[jax.Array] = []
        penalties = [own]
        for i in range(self.shape.drafts):
            if guesses:
                layout = PagedLayout(self._tables_up_to(position + i, i + 1 < checked))
                place = _Place(
                    position + self.batch.shifts + i - 1, layout, self.batch.rope_lengths
                )
                hidden = self.model.mtp.norm(output)
                output, cache = _run_head(self.model, cache, hidden, guesses[-1], place)
            logits = self.model.draft_logits(output)
            [guess] = self._draw(logits, position[None] + 1 + i, own)
            guesses.append(guess.clip(0, self.vocabulary - 1))  # A damaged head only guesses wrong.
            own = own and own.counted(rows, guesses[-1], jnp.ones_like(rows))
            penalties.append(own)
        return cache, jnp.stack(guesses), jax.tree.map(lambda *x: jnp.concatenate(x), *penalties)

    def _draw(
        self, logits: jax.Array, positions: jax.Array, penalties: Penalties | None
    ) -> jax.Array:
        """Draws the tokens at `positions[count, rows]`."""
        sampler = Sampler.unpack(jnp.tile(self.batch.outputs.sampler, (len(positions), 1)))
        scores = logits[:, : self.vocabulary]
        return programs.draw(sampler, scores, positions.ravel(), penalties).reshape(positions.shape)

    def _check_layout(self, state: DraftState, checked: jax.Array, sizes: jax.Array) -> PagedLayout:
        """Returns a layout in which each slot keeps the recurrent state from before the draft."""
        slots = jnp.where(checked > 0, self.batch.slots, -1)
        states = pk.StateRows(slots, jnp.full_like(slots, -1), sizes, slots, state.replayed + 1)
        return PagedLayout(self._tables_up_to(state.position + checked, checked > 0), sizes, states)

    def _tables_up_to(
        self, ends: jax.Array, takes_part: jax.Array
    ) -> collections.OrderedDict[Paged, PageTable]:
        """Returns the page tables of rows that compute the positions before `ends`."""
        further = ends - self.batch.positions - 1
        return programs.by_spec(self.model, programs.lengthened(self.tables, further, takes_part))


def _run_head(
    model: LanguageModel, cache: States, hidden: jax.Array, next_tokens: jax.Array, place: _Place
) -> tuple[jax.Array, States]:
    """Returns the head's output for a flat axis of tokens, and the new cache."""
    embedded = model.embed(next_tokens[None], place.positions + 1)
    [output], state = model.mtp(embedded, hidden[None], model.make_step(*place), cache[-1])
    return output, [*cache[:-1], state]


def _stored(arrays: Any, slots: jax.Array, values: Any) -> Any:
    return jax.tree.map(lambda x, new: x.at[slots].set(new, mode="drop"), arrays, values)


def _where(by_row: jax.Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jax.vmap(jnp.where)(by_row, a, b), new, old)
