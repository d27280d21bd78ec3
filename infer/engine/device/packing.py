"""Writes a scheduled step into the buffer that its programs read."""

import dataclasses
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from infer.engine.device.capacity import Buckets
from infer.engine.device.page_tables import PageTables
from infer.engine.device.picture_table import PictureTable, StepPictures, TowerSizes, parts_in
from infer.engine.device.programs import Batch, Shape
from infer.engine.device.sampling import SAMPLER_WORDS, Sampler
from infer.engine.limits import Limits
from infer.engine.memory import Memory
from infer.engine.options import MOST_LOGPROBS, Options
from infer.engine.request_state import RequestState
from infer.engine.scheduler import ScheduledStep, Span
from infer.engine.sequence import Sequence
from infer.engine.snapshots import Transition
from models.text.state import pages_for


class FollowUp(NamedTuple):
    """A program that runs with a step if some row needs it: before it for pictures, else after.

    They are no part of the step, because a `cond` would end XLA's CUDA graph and wait for the host
    at every token.
    """

    name: Literal[
        "penalties",
        "sampling",
        "masks",
        "log-probabilities",
        "scoring",
        "the tower",
        "gathering pictures",
    ]
    rows: int = 0
    likeliest: int = 0  # The log-probabilities that it gives besides the chosen token's.

    def __str__(self) -> str:
        return self.name

    def serves(self, request: RequestState) -> bool:
        options = request.options
        return {
            "penalties": request.penalizes,
            "sampling": request.penalizes or options.filters,
            "masks": request.constraint is not None,
            "log-probabilities": options.logprobs is not None,
            "scoring": options.prompt_logprobs,
        }.get(self.name, bool(request.views))


class HeadPass(NamedTuple):
    """The program that shows a step's tokens to the drafting head."""

    shape: Shape

    def __str__(self) -> str:
        return f"the drafting head after a {self.shape}"


type Program = Shape | FollowUp | HeadPass
type LogitsRow = tuple[Sequence, int]  # A row's sequence, and how many tokens it draws.


class Scoring(NamedTuple):
    """The prompts' tokens whose log-probabilities a step gives."""

    program: FollowUp
    labels: np.ndarray  # The token that follows each one on the flat axis.
    runs: list[tuple[Sequence, range]]  # Each sequence's places on that axis.


@dataclasses.dataclass
class Packed:
    shape: Shape
    buffer: np.ndarray  # See `Batch`.
    tables: np.ndarray | None  # All page tables, if the buffer cannot hold their changes.
    outputs: list[LogitsRow]
    redraws: bool  # Whether some row has penalties or filters that the step does not apply.
    logprobs: FollowUp | None
    scoring: Scoring | None
    is_masked: bool  # Whether some row's draw depends on its last token, through a grammar.
    new_penalties: list[tuple[int, RequestState]]  # Slots that a penalized request has just taken.
    guesses: dict[int, int]  # Maps each row of logits that follows a drafted token to that token.
    next_tokens: np.ndarray | None  # For a `HeadPass`: the token that follows each of the step's.
    pictures: StepPictures | None

    @property
    def programs(self) -> list[Program]:
        programs: list[Program] = [self.shape]
        if self.pictures:
            calls = {len(each.rows) for turn in self.pictures.rounds for each in turn.encodings}
            programs += [FollowUp("the tower", tokens) for tokens in sorted(calls)]
            programs.append(FollowUp("gathering pictures", self.shape.tokens))
        if self.new_penalties:
            programs.append(FollowUp("penalties"))
        if self.redraws or self.is_masked:
            programs.append(FollowUp("sampling" if self.redraws else "masks", self.shape.rows))
        if self.logprobs:
            programs.append(self.logprobs)
        if self.scoring:
            programs.append(self.scoring.program)
        if self.next_tokens is not None:
            programs.append(self.head_pass)
        return programs

    @property
    def head_pass(self) -> HeadPass:
        return HeadPass(dataclasses.replace(self.shape, pictures=False))  # The head reads ids.


class Packer:
    """Packs steps, and keeps each slot's options. The slot after the last stands for padding."""

    def __init__(self, limits: Limits, buckets: Buckets, tower: TowerSizes | None = None) -> None:
        self.tables = PageTables(limits)
        self._pictures = PictureTable(tower) if tower else None
        self._has_shifts = bool(tower and tower.rules.rope_pairs)
        self._buckets = buckets
        self._unused = limits.rows
        self._samplers = np.zeros((limits.rows + 1, SAMPLER_WORDS), np.int32)
        self._samplers[-1] = Sampler.pack(Options(), np.zeros(2, np.uint32))
        self._adjusts, self._penalizes, self._masked = np.zeros((3, limits.rows + 1), bool)
        self._likeliest = np.full(limits.rows + 1, -1)  # It is -1 without log-probabilities.

    def forget(self) -> None:
        """Forgets what the device holds, since a packed step was not launched or that was lost."""
        self.tables.forget()
        if self._pictures:
            self._pictures.forget()

    def pack(
        self, step: ScheduledStep, memory: Memory, requests: Mapping[Sequence, RequestState]
    ) -> Packed:
        # The longest rows start first, so that attention's last thread blocks are short.
        spans = sorted(step.spans, key=lambda span: -span.start)
        rows = len(spans)
        new_penalties = self._note_admitted(spans, requests)
        columns = [
            (s.sequence.slot, s.start, s.size, s.sequence.offset, s.sequence.rope_length)
            for s in spans
        ]
        slots, starts, sizes, offsets, rope_lengths = np.array(columns, np.int32).T
        positions = starts - offsets
        pictures = None

        if step.is_burst:
            has_options = self._adjusts[slots] | (self._likeliest[slots] >= 0)
            shape = self._buckets.bursting(rows, bool(has_options.any()))
        elif all(span.size == 1 and span.samples for span in spans):
            shape = self._buckets.decode(rows)
        else:
            shape = self._buckets.prefill(int(sizes.sum()), rows)
            if self._pictures and (parts := list(parts_in(spans))):
                shape = dataclasses.replace(shape, pictures=True)
                pictures = self._pictures.plan(parts, shape.tokens)
            elif shape.tokens == self._buckets.tokens[-1] and self._is_lean(spans):
                shape = self._buckets.lean()
        buffer = np.zeros(Batch.size(shape, self.tables.widths), np.int32)
        batch = Batch.view(buffer, shape, self.tables.widths)
        tables = []
        for pool, kv_lengths in enumerate(batch.kv_lengths):
            table, skipped = memory.table(pool, slots, positions + sizes)
            tables.append(table)
            kv_lengths[:rows] = positions - skipped + (sizes if shape.tokens else 1)
        batch.slots[:rows] = slots
        batch.q_lengths[:rows] = sizes
        rope_lengths = rope_lengths.repeat(sizes) if shape.tokens else rope_lengths
        batch.rope_lengths[: len(rope_lengths)] = rope_lengths
        if self._has_shifts:
            _fill_shifts(batch.shifts, spans, is_flat=shape.tokens > 0)
        if memory.snapshots:
            batch.transitions[:rows] = list(map(_transition, spans))
            batch.transitions[rows:] = Transition()
        drawing = batch.outputs.slots
        drawing[:] = self._unused

        guesses: dict[int, int] = {}
        if shape.tokens:
            outputs = self._pack_prompts(batch, spans, guesses)
        else:
            outputs = [(span.sequence, span.size) for span in spans]
            batch.tokens[:rows] = [_token(span.sequence, span.start) for span in spans]
            batch.positions[:rows] = positions
            batch.outputs.positions[:rows] = starts + 1
            drawing[:rows] = slots
        batch.outputs.sampler[:] = self._samplers[drawing]
        batch.outputs.penalty_rows[:] = np.where(self._penalizes[drawing], drawing, self._unused)

        likeliest = int(self._likeliest[drawing].max())
        logprobs = FollowUp("log-probabilities", shape.draws, likeliest)
        needs_head_pass = self._buckets.drafts and not step.is_burst
        return Packed(
            shape,
            buffer,
            self.tables.update(slots, tables, batch.changes),
            outputs,
            redraws=not step.is_burst and bool(self._adjusts[drawing].any()),
            logprobs=logprobs if likeliest >= 0 else None,
            scoring=self._scoring(shape, spans) if shape.tokens else None,
            is_masked=bool(self._masked[drawing].any()),
            new_penalties=new_penalties,
            guesses=guesses,
            next_tokens=_next_tokens(shape, spans) if needs_head_pass else None,
            pictures=pictures,
        )

    def _is_lean(self, spans: list[Span]) -> bool:
        if not (most := self._buckets.lean_pages) or any(s.scored or s.draft for s in spans):
            return False
        return sum(pages_for(s.start + s.size) for s in spans if s.size > 1) <= most

    def _note_admitted(
        self, spans: list[Span], requests: Mapping[Sequence, RequestState]
    ) -> list[tuple[int, RequestState]]:
        """Keeps the options of sequences that are new to their slots. Returns the penalized."""
        penalized = []
        for sequence in [span.sequence for span in spans if span.is_admitted]:
            request = requests[sequence]
            options = request.options
            slot = sequence.slot
            assert slot is not None
            self._samplers[slot] = Sampler.pack(options, request.key)
            self._adjusts[slot] = options.filters or request.penalizes
            self._penalizes[slot] = request.penalizes
            count = options.logprobs
            self._likeliest[slot] = -1 if count is None else count and MOST_LOGPROBS
            self._masked[slot] = request.constraint is not None
            if request.penalizes:
                penalized.append((slot, request))
        return penalized

    def _pack_prompts(
        self, batch: Batch, spans: list[Span], guesses: dict[int, int]
    ) -> list[LogitsRow]:
        """Lays the spans' tokens end to end, and fills in `guesses`."""
        tokens: list[int] = []
        positions: list[int] = []
        outputs: list[LogitsRow] = []
        columns: list[tuple[int, int, int | None]] = []
        for sequence, start, size, _, samples, _, draft, _ in spans:
            if size == 1 and samples:  # A decoding row, as most are.
                columns.append((len(tokens), start + 1, sequence.slot))
                tokens.append(_token(sequence, start))
                positions.append(start - sequence.offset)
                outputs.append((sequence, 1))
                continue
            end = start + size - len(draft)
            shift = len(tokens) - start  # Turns a position into an index on the flat axis.
            tokens += [*sequence.tokens[start : end - 1], _token(sequence, end - 1), *draft]
            positions += range(start - sequence.offset, start + size - sequence.offset)
            guesses |= enumerate(draft, len(outputs) + 1)
            for drawn in range(end, end + samples + len(draft)):
                columns.append((drawn - 1 + shift, drawn, sequence.slot))
                outputs.append((sequence, 1))
        batch.tokens[: len(tokens)] = tokens
        batch.positions[: len(tokens)] = positions
        target = batch.outputs
        vectors = target.picks, target.positions, target.slots
        for vector, values in zip(vectors, zip(*columns, strict=True), strict=False):
            vector[: len(values)] = values
        return outputs

    def _scoring(self, shape: Shape, spans: list[Span]) -> Scoring | None:
        if not any(span.scored for span in spans):
            return None
        labels = np.zeros(shape.tokens, np.int32)
        runs = []
        first = 0
        for sequence, start, size, scored, *_ in spans:
            if scored:
                places = range(first + scored.start - start, first + scored.stop - start)
                known = sequence.tokens[scored.start + 1 : scored.stop + 1]
                labels[places.start : places.stop] = known
                runs.append((sequence, places))
            first += size
        likeliest = max(0, *(int(self._likeliest[sequence.slot]) for sequence, _ in runs))
        return Scoring(FollowUp("scoring", shape.tokens, likeliest), labels, runs)


def _fill_shifts(shifts: np.ndarray, spans: list[Span], is_flat: bool) -> None:
    """Gives each token, or each row, the shift of the last view that ends before it."""
    first = 0
    for sequence, start, size, *_ in spans:
        end = first + (size if is_flat else 1)
        if views := sequence.views:
            for view in views if start < views[-1].end else views[-1:]:
                shifts[first + max(view.end - start, 0) : end] = view.shift
        first = end


def _next_tokens(shape: Shape, spans: list[Span]) -> np.ndarray:
    tokens: list[int] = []
    for sequence, start, size, *_ in spans:
        known = sequence.tokens[start + 1 : start + size + 1]
        tokens += known + [_token(sequence, start + size)] * (size - len(known))
    return np.pad(np.array(tokens, np.int32), (0, (shape.tokens or shape.rows) - len(tokens)))


def _transition(span: Span) -> Transition:
    slot = span.sequence.slot
    assert slot is not None
    transition = span.transition or Transition(slot, slot)
    if not span.draft:
        return transition
    # The slot keeps the state from before the draft.
    return Transition(transition.source, -1, slot, span.size - len(span.draft))


def _token(sequence: Sequence, position: int) -> int:
    assert sequence.slot is not None
    return sequence.tokens[position] if position < len(sequence.tokens) else -1 - sequence.slot
