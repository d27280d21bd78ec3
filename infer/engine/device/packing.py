"""Writes a scheduled step into the array that its programs read."""

import dataclasses
from collections.abc import Callable

import numpy as np

from infer.engine.device.capacity import Buckets
from infer.engine.device.programs import Batch, Shape
from infer.engine.device.sampling import SAMPLER_WORDS, Sampler
from infer.engine.options import Options
from infer.engine.scheduler import Limits, Sequence, Span, Step
from infer.engine.transcript import Transcript


@dataclasses.dataclass
class Packed:
    shape: Shape
    words: np.ndarray
    outputs: list[tuple[Sequence, int]]  # For each row of logits: its drawn tokens; 0 for a label.
    redraws: bool
    scores: bool
    is_masked: bool  # Whether some row's draw depends on its last token, through a grammar.
    new_penalties: list[tuple[int, Transcript]]  # By slot.
    guesses: dict[int, int]  # For each row of logits that follows a drafted token: that token.


class Packer:
    """Keeps what rarely changes about each slot. The slot after the last is for padding."""

    def __init__(self, limits: Limits, buckets: Buckets) -> None:
        self._buckets, self._unused = buckets, limits.rows
        self.most_pages = min(-(-limits.context // limits.page_size), limits.pages)
        self._pages = np.zeros((limits.rows + 1, self.most_pages), np.int32)
        self._samplers = np.zeros((limits.rows + 1, SAMPLER_WORDS), np.int32)
        self._samplers[-1] = Sampler.pack(Options(), np.zeros(2, np.uint32))
        flags = np.zeros((4, limits.rows + 1), bool)
        self._filters, self._penalizes, self._scores, self._masked = flags

    def pack(self, step: Step, transcript_of: Callable[[Sequence], Transcript]) -> Packed:
        # The longest rows start first, so that attention's last thread blocks are short.
        spans = sorted(step.spans, key=lambda span: -span.start)
        new_penalties = self._note_changes(spans, transcript_of)
        columns = [
            (s.sequence.slot, s.start, s.count, s.sequence.offset, s.sequence.horizon)
            for s in spans
        ]
        slots, starts, counts, offsets, horizons = np.array(columns, np.int32).T

        if step.is_burst:
            shape = self._buckets.bursting(len(spans), bool(self._filters[slots].any()))
        elif all(span.count == 1 and span.samples for span in spans):
            shape = self._buckets.decode(len(spans))
        else:
            shape = self._buckets.prefill(int(counts.sum()), len(spans))
        words = np.zeros(Batch.size(shape, self.most_pages), np.int32)
        batch, rows = Batch.view(words, shape), len(spans)
        width = max(len(span.sequence.pages) for span in spans)
        batch.page_table[:rows, :width] = self._pages[slots, :width]
        batch.q_lengths[:rows] = counts
        batch.kv_lengths[:rows] = starts - offsets + (counts if shape.tokens else 1)
        horizons = horizons.repeat(counts) if shape.tokens else horizons
        batch.horizons[: len(horizons)] = horizons
        drawing = batch.outputs.slots
        drawing[:] = self._unused

        guesses: dict[int, int] = {}
        if shape.tokens:
            outputs = _pack_prompts(batch, spans, guesses)
        else:
            outputs = [(span.sequence, span.count) for span in spans]
            batch.tokens[:rows] = [_token(span.sequence, span.start) for span in spans]
            batch.positions[:rows], batch.outputs.positions[:rows] = starts - offsets, starts + 1
            drawing[:rows], batch.outputs.labels[:] = slots, -1
        batch.outputs.sampler[:] = self._samplers[drawing]
        batch.outputs.penalty_rows[:] = np.where(self._penalizes[drawing], drawing, self._unused)

        is_masked = bool(self._masked[drawing].any())
        redraws = not step.is_burst and bool((self._filters | self._penalizes)[drawing].any())
        scores = bool(self._scores[drawing].any() or batch.outputs.labels.max() >= 0)
        return Packed(shape, words, outputs, redraws, scores, is_masked, new_penalties, guesses)

    def _note_changes(
        self, spans: list[Span], transcript_of: Callable[[Sequence], Transcript]
    ) -> list[tuple[int, Transcript]]:
        new_penalties = []
        for span in (span for span in spans if span.has_new_pages):
            slot, pages = span.sequence.slot, span.sequence.pages
            assert slot is not None
            self._pages[slot, : len(pages)] = pages
            if span.is_admitted:
                options = (transcript := transcript_of(span.sequence)).options
                self._samplers[slot] = Sampler.pack(options, transcript.key)
                self._filters[slot], self._penalizes[slot] = options.filters, options.penalizes
                self._scores[slot] = options.logprobs is not None
                self._masked[slot] = transcript.constraint is not None
                new_penalties += [(slot, transcript)] * options.penalizes
        return new_penalties


def _pack_prompts(
    batch: Batch, spans: list[Span], guesses: dict[int, int]
) -> list[tuple[Sequence, int]]:
    first, outputs, columns = 0, list[tuple[Sequence, int]](), []
    tokens, positions = list[int](), list[int]()
    unused = int(batch.outputs.slots[0])
    for sequence, start, count, scores, samples, *_, draft in spans:
        end, shift = start + count - len(draft), first - start
        tokens += [*sequence.tokens[start : end - 1], _token(sequence, end - 1), *draft]
        positions += range(start - sequence.offset, start + count - sequence.offset)
        for position in scores:
            columns.append((position + shift, position + 1, unused, sequence.tokens[position + 1]))
            outputs.append((sequence, 0))
        guesses |= enumerate(draft, len(outputs) + 1)
        for drawn in range(end, end + samples + len(draft)):
            columns.append((drawn - 1 + shift, drawn, sequence.slot, -1))  # type: ignore[arg-type]
            outputs.append((sequence, 1))
        first += count
    batch.tokens[:first], batch.positions[:first] = tokens, positions
    target = batch.outputs
    target.labels[:] = -1
    vectors = target.picks, target.positions, target.slots, target.labels
    for vector, values in zip(vectors, zip(*columns, strict=True), strict=False):
        vector[: len(values)] = values
    return outputs


def _token(sequence: Sequence, position: int) -> int:
    assert sequence.slot is not None
    return sequence.tokens[position] if position < len(sequence.tokens) else -1 - sequence.slot
