"""A device made of dicts, which reads only a step's buffer and checks what every page holds."""

import collections
import dataclasses
import functools
import random
import types

import numpy as np

from infer.engine.device.drafting import REJECTED, UNCHECKED
from infer.engine.device.packing import Packer
from infer.engine.device.programs import Batch, Launched
from infer.engine.device.runner import FollowUpError, Results
from infer.engine.limits import Limits
from infer.engine.request_state import StepLogprobs

PAGE, CONTEXT, VOCABULARY = 4, 40, 3


def logits_after(prefix, is_long, is_draft=False):
    """A model whose logits depend on all of its context, and whose text often repeats itself."""
    best = (hash((prefix[-2:], is_long)) >> 3) + (hash((prefix, is_long)) % 11 == 0)
    best += is_draft and hash((prefix, 5)) % 4 == 0
    return np.roll([2.0, 1.25, 0.0], best % VOCABULARY) + hash(prefix) % 997 / 1e4


def allowed_after(taken):
    """The grammar bans one token, which depends on all tokens so far."""
    return np.arange(VOCABULARY) != hash(tuple(taken)) % VOCABULARY


def _picked(logits, tokens):
    return StepLogprobs(logits[np.arange(len(logits)), np.maximum(tokens, 0)])


class FakeConstraint:
    is_complete, error = False, None

    def __init__(self, taken=()):
        self.taken = list(taken)

    def take(self, token):
        self.taken.append(token)

    def after(self, tokens):
        return FakeConstraint(tokens)


def masks_of(constraints, rows, words):
    masks = np.full((rows, words), -1, np.int32)
    for row, each in constraints.items():
        masks[row] = allowed_after(each.taken) @ 2 ** np.arange(VOCABULARY)
    return masks


class FakeRunner:
    """Each place in a page holds the whole prefix that its key was computed from.

    With a number of `snapshots` it is recurrent too, and each slot holds the prefix of its state.
    With a drafting head, each place also holds the token that follows.
    """

    def __init__(self, pools, buckets, ropes=(), is_draft=False, snapshots=None):
        burst = buckets.burst, max(buckets.burst_rows, default=0)
        self.limits = Limits(tuple(pools), PAGE, CONTEXT, buckets.rows[-1], buckets.tokens, *burst)
        self.limits = dataclasses.replace(self.limits, drafts=buckets.drafts)
        if snapshots is not None:
            self.limits = dataclasses.replace(self.limits, slot_bytes=1, snapshots=snapshots)
        self.packer = Packer(self.limits, buckets)
        self.compiler = types.SimpleNamespace(follow_settings=lambda: None, lacks=lambda _: False)
        self.ropes, self.is_draft = ropes, is_draft
        self.mask_words = 1
        self.computed = 0  # Tokens.
        self.interrupts = self.lacks_logprobs = False
        self._random = random.Random(0)
        self.forget()

    def forget(self):
        self._pages, self._last, self._counts, self._tables = {}, {}, {}, None
        self._states, self._next, self._drafting = {}, {}, {}
        self.packer.tables.forget()

    def set_weights(self, _):
        self._pages, self._states = {}, {}
        self.packer.tables.forget()

    def close(self):
        self.set_weights([])

    def launch(self, packed):
        shape = packed.shape
        batch = Batch.view(packed.buffer, shape, self.packer.tables.widths)
        self._tables = self._tables if packed.tables is None else packed.tables
        places, pages = batch.changes
        self._tables.flat[places[places < self._tables.size]] = pages[places < self._tables.size]
        forward = functools.partial(
            self._forward, batch, batch.tables(self._tables, self.packer.tables.widths)
        )
        self._prefixes = collections.defaultdict(list)  # By row, after each of its tokens.
        self._written = collections.defaultdict(list)  # By row, the places of each of its tokens.
        launched = (self._drafting_burst if shape.drafts else self._step)(batch, shape, forward)
        if self.interrupts:
            self.interrupts = False
            raise KeyboardInterrupt
        return launched

    def _step(self, batch, shape, forward):
        tokens = [t if t >= 0 else self._last[-1 - t] for t in batch.tokens.tolist()]
        drawn = np.zeros((shape.steps, shape.rows), int)
        logits = np.zeros((shape.steps, shape.rows, VOCABULARY))
        hidden = np.zeros((shape.tokens, VOCABULARY))
        rows = [row for row in reversed(range(shape.rows)) if batch.q_lengths[row]]
        if shape.tokens:  # The rows run backwards, since none may rely on another of its step.
            ends = np.cumsum(batch.q_lengths)
            for row in rows:
                for i in range(ends[row] - batch.q_lengths[row], ends[row]):
                    hidden[i] = forward(row, i, 0, i + 1 - ends[row], tokens[i])
            logits[0] = hidden[batch.outputs.picks]
            drawn[0] = logits[0].argmax(1)
        for row in rows if not shape.tokens else ():
            token = tokens[row]
            index = batch.outputs.penalty_rows[row] if shape.adjusts else None
            for step in range(shape.steps):
                if step < batch.q_lengths[row]:
                    logits[step, row] = forward(row, row, step, step, token)
                    token = self._draw(logits[step, row], index)
                drawn[step, row] = token
        self._keep(batch, drawn[-1])
        if self.limits.slot_bytes:
            self._move_states(batch, shape, rows)
        return Launched(drawn.ravel(), logits.reshape(-1, VOCABULARY), hidden)

    def finish(self, packed, launched, masks=None):
        tokens, logits, hidden = launched
        batch = Batch.view(packed.buffer, packed.shape, self.packer.tables.widths)
        for slot, request in packed.new_penalties:
            self._counts[slot] = collections.Counter(request.token_ids)
        if packed.redraws or masks is not None:
            for row, index in enumerate(batch.outputs.penalty_rows.tolist()):
                tokens[row] = self._draw(logits[row], index, -1 if masks is None else masks[row, 0])
            self._keep(batch, tokens)
        if packed.next_tokens is not None:
            following = (t if t >= 0 else self._last[-1 - t] for t in packed.next_tokens.tolist())
            for row in range(packed.shape.rows):
                for places in self._written[row]:
                    self._next |= dict.fromkeys(places, next(following))
            for slot, position in zip(batch.outputs.slots, batch.outputs.positions, strict=True):
                self._drafting[slot] = position, []
        if packed.logprobs and self.lacks_logprobs:
            raise FollowUpError(packed.logprobs, MemoryError())
        return Results(
            tokens,
            packed.logprobs and _picked(logits, tokens),
            packed.scoring and _picked(hidden, packed.scoring.labels),
        )

    def _drafting_burst(self, batch, shape, forward):
        drawn = np.full((shape.steps, 1 + shape.drafts, shape.rows), UNCHECKED)
        logits = np.zeros((*drawn.shape, VOCABULARY))
        for step, row in np.ndindex(shape.steps, shape.rows):
            slot, start, size = batch.slots[row], batch.positions[row], batch.q_lengths[row]
            position, replayed = self._drafting[slot] if size else (0, [])
            if (checked := min(start + size - position, 1 + shape.drafts)) <= 0:
                continue
            line = [*replayed, self._last[slot]]
            first = position - len(replayed) - start
            accepted, is_right, shown = [], True, {}
            for i in range(len(replayed) + checked):
                scores = forward(row, row, first + i, first + i, line[i])
                prefix, rope = self._prefixes[row][-1]
                if i == 0 and self.limits.slot_bytes:
                    assert self._states[slot] == (prefix[:-1], rope)
                if (draw := i - len(replayed)) >= 0:
                    drawn[step, draw, row] = REJECTED
                    line.append(int(logits_after(prefix, rope > 0, is_draft=True).argmax()))
                following = line[i + 1]
                if draw == 0:
                    self._states[slot] = prefix, rope
                if draw >= 0 and is_right:
                    index = batch.outputs.penalty_rows[row] if shape.adjusts else None
                    drawn[step, draw, row] = following = self._draw(scores, index)
                    logits[step, draw, row] = scores
                    accepted.append(following)
                    is_right = following == line[-1]
                shown |= dict.fromkeys(self._written[row][-1], following)
            self._next |= shown
            self._last[slot] = accepted[-1]
            replayed = accepted[:-1] if self.limits.slot_bytes else []
            self._drafting[slot] = position + len(accepted), replayed
        return Launched(drawn.ravel(), logits.reshape(-1, VOCABULARY))

    def _draw(self, logits, penalty_row, mask=-1):
        counts = self._counts.get(penalty_row, collections.Counter())
        scores = logits - [counts[i] for i in range(VOCABULARY)]
        scores[mask >> np.arange(VOCABULARY) & 1 == 0] = -np.inf
        counts[token := int(scores.argmax())] += 1
        return token

    def _move_states(self, batch, shape, rows):
        read, written = {}, {}
        for row in rows:
            source, target, snapshot, length = batch.transitions[row].tolist()
            first, rope = self._prefixes[row][0]
            assert (self._states[source] if source >= 0 else ((), rope)) == (first[:-1], rope)
            assert shape.steps == 1 or source == target
            assert snapshot < 0 or (shape.tokens and 1 <= length <= batch.q_lengths[row])
            read[row] = source
            for slot, index in (target, -1), (snapshot, length - 1):
                if slot >= 0:
                    assert slot not in written and slot < self.limits.rows + self.limits.snapshots
                    written[slot] = row, self._prefixes[row][index]
        assert all(written.get(source, [row])[0] == row for row, source in read.items())
        assert (batch.transitions[len(rows) :, :3] == -1).all()
        self._states |= {slot: state for slot, (_, state) in written.items()}

    def _keep(self, batch, tokens):
        """As with a scatter on a GPU, any of a slot's rows may win."""
        pairs = list(zip(batch.outputs.slots.tolist(), tokens.tolist(), strict=True))
        self._random.shuffle(pairs)
        self._last.update(pairs)

    def _forward(self, batch, tables, row, index, step, past_the_length, token):
        position, rope = int(batch.positions[index]) + step, int(batch.rope_lengths[index])
        prefixes = set()
        self._written[row].append([])
        for pool, (size, table) in enumerate(zip(self.limits.pools, tables, strict=True)):
            own = int(table.kv_lengths[row]) - 1 + past_the_length
            count = min(position + 1, size.window or CONTEXT)
            assert count - 1 <= own <= position, "the table lacks a part of the window"
            *read, written = [
                (pool, table.pages[row, i // PAGE], i % PAGE)
                for i in range(own + 1 - count, own + 1)
            ]
            entries = [self._pages[place] for place in read]
            prefix = (*entries[-1][0], token) if entries else (token,)
            assert len(prefix) == position + 1
            for distance, entry in enumerate(reversed(entries), 1):
                assert entry[0] == prefix[:-distance] and (self.is_draft or entry[1] == rope)
            if self.limits.drafts and position < CONTEXT - 1:  # No draft follows a full context.
                for place, following in zip(read[::-1], prefix[::-1], strict=False):
                    is_new = any(place in places for places in self._written[row])
                    assert self._next.get(place, following if is_new else None) == following
            self._pages[written] = prefix, rope
            self._next.pop(written, None)
            self._written[row][-1].append(written)
            prefixes.add(prefix)
        [prefix] = prefixes
        self._prefixes[row].append((prefix, rope))
        self.computed += 1
        return logits_after(prefix, rope > 0, self.is_draft)
