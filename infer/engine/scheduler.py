"""Continuous batching: decides which tokens of which sequences each step computes.

A step is scheduled before the last one's tokens have been read, so a sequence's last tokens may be
unknown here. The scheduler counts only tokens. It asks `Memory` whether they fit.
"""

import collections
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from infer.engine import step_size
from infer.engine.limits import Limits
from infer.engine.memory import Memory
from infer.engine.sequence import Sequence
from infer.engine.snapshots import Transition

type Drafts = Mapping[Sequence, tuple[int, ...]]  # Guesses at decoding sequences' next tokens.

_NO_DRAFTS: Drafts = {}
_NO_POSITIONS = range(0)
_WAVE_SECONDS = 2  # Nothing that arrives later than this can overtake a sequence.


class Span(NamedTuple):
    """One row of a step: `size` of a sequence's positions, from `start` on."""

    sequence: Sequence
    start: int
    size: int
    scored: range = _NO_POSITIONS  # Positions whose known next token wants its log-probability.
    samples: bool = True  # Whether it reaches the sequence's end, and so draws a new token.
    is_admitted: bool = False  # Whether the sequence has just taken its slot.
    draft: tuple[int, ...] = ()  # Guesses that follow its known tokens. Each also draws a token.
    # With recurrent layers, unless it only goes on in its own slot.
    transition: Transition | None = None

    @property
    def draws(self) -> int:
        return self.samples + len(self.draft)


class ScheduledStep(NamedTuple):
    spans: list[Span]
    # Each span is then `size` decoding steps, which each draw a token. With a drafting head, it is
    # the positions that the burst may reach.
    is_burst: bool


class Scheduler:
    """First come, first served, except that of requests that arrive together the longest go first.

    When pages run out, the youngest running sequence is evicted, and later computed again.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.memory = Memory(limits)
        self.waiting = collections.OrderedDict[Sequence, None]()
        self.running: list[Sequence] = []  # The oldest is first.
        self._wave: list[Sequence] = []
        self._wave_start = 0.0
        self._wave_size = 1  # It includes those that have left the queue.
        self._expects_arrivals = False  # Whether the latest arrival found others running.
        self._drafted: dict[Sequence, None] = {}  # Those that hold pages for drafts.

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def order_wave(self, added: list[Sequence], now: float) -> None:
        """Puts the longest first, among the sequences that joined the queue in the last moments.

        A long one that started last would decode almost alone, long after the others have ended.

        In order of arrival, a mixed workload through the server runs at 0.75× the offline rate.
        """
        self._wave = [each for each in self._wave if each in self.waiting]
        if not self._wave or now > self._wave_start + _WAVE_SECONDS:
            self._wave = []
            self._wave_start = now
            self._wave_size = 0
        self._wave_size += len(added)
        self._expects_arrivals = bool(self.running)
        self._wave += [each for each in added if each in self.waiting]
        for sequence in sorted(self._wave, key=lambda each: each.length - each.end):
            self.waiting.move_to_end(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.waiting.pop(sequence, None)
        self._drafted.pop(sequence, None)
        if sequence.slot is not None:
            self.running.remove(sequence)
            self.memory.release(sequence)

    def accept(self, sequence: Sequence) -> None:
        """Keeps one more token of the sequence's draft. Rejected ones get overwritten.

        A recurrent state cannot be rewound, so it is kept from before the draft. The next step
        computes the accepted tokens again, which is nearly free in a step so small.
        """
        if self.memory.snapshots:
            sequence.replayed += 1
        else:
            sequence.computed += 1
        sequence.length += 1

    def advance(self, sequence: Sequence, accepted: int) -> None:
        """Takes in one step of a drafting burst, which has drawn `accepted + 1` tokens."""
        sequence.computed = sequence.length
        sequence.replayed = 0
        sequence.length += 1
        for _ in range(accepted):
            self.accept(sequence)

    def schedule_drafting(self) -> ScheduledStep | None:
        """Returns a burst that drafts with the model's own head, if all sequences can join one.

        Only the device knows how far such a burst gets, so sequences advance when it is read.
        One more may be scheduled before then, and so each reserves pages for two. It evicts nobody.
        """
        limits = self.limits
        if not limits.drafts or self.waiting:
            return None
        active = [each for each in self.running if each.length < each.end]
        if not 0 < len(active) <= limits.burst_rows:
            return None
        if not all(each.may_burst and each.has_drawn for each in active):
            return None
        spans = []
        for sequence in active:
            self.memory.commit(sequence)
            start = sequence.length - 1
            furthest = start + 2 * limits.burst * (limits.drafts + 1)
            end = min(furthest, sequence.end - 1, limits.context)
            self._drafted[sequence] = None
            if (end := min(end, self.memory.reserve(sequence, end) or 0)) <= start:
                return None
            spans.append(Span(sequence, start, end - start))
        return ScheduledStep(spans, is_burst=True)

    def schedule(self, drafts: Drafts = _NO_DRAFTS) -> ScheduledStep:
        """Returns the next step. One with drafts must be read before another is scheduled."""
        while self._drafted:
            self.memory.trim(self._drafted.popitem()[0])
        active = [each for each in self.running if each.length < each.end]
        decoding = [each for each in active if each.is_decoding]
        burst = not (drafts or self.limits.drafts) and self._bursts(active, decoding)
        tokens = self._token_budget(active, decoding)
        spans: list[Span] = []

        for later, sequence in zip(range(len(active) - 1, -1, -1), active, strict=True):
            if sequence.slot is None:  # It and all after it have just been evicted.
                break
            if span := self._continue(sequence, tokens - later, burst):  # Later rows keep a token.
                spans.append(span)
                tokens -= span.size

        for sequence in list(itertools.islice(self.waiting, self.memory.free_slots)):
            if (
                tokens < (self._largest_view(sequence) or 1)
                or burst
                or sequence.length > len(sequence.tokens)
            ):
                break
            leaders = ((span.sequence, span.start) for span in spans if span.size > 1)
            if self.memory.will_cache(sequence, leaders):  # It can share that page a step later.
                continue
            if not (span := self._admit(sequence, tokens)):
                break
            spans.append(span)
            tokens -= span.size

        if drafts:
            draws = self.limits.rows - sum(span.draws for span in spans)
            self._add_drafts(spans, drafts, min(tokens, draws))
        return ScheduledStep(spans, burst)

    def _token_budget(self, active: list[Sequence], decoding: list[Sequence]) -> int:
        """Returns the most tokens of a step, which is enough for one of each active sequence."""
        largest = self.limits.tokens[-1]
        queued = list(itertools.islice(self.waiting, self.memory.free_slots))
        if len(active) == len(decoding) and not queued:
            return largest
        prompts = [
            (each.length - each.computed, each.end - each.length)
            for each in active
            if not each.is_decoding
        ]
        backlog = sum(length for length, _ in prompts)
        for each in queued:  # Looking up a prefix takes time, so only the next few are looked up.
            length = each.length - (self.memory.reusable(each) if backlog < 2 * largest else 0)
            prompts.append((length, each.end - each.length))
            backlog += length
        load = step_size.Load(
            [each.end - each.length for each in decoding],
            prompts,
            self.memory.bytes_used,
            has_queue=len(self.waiting) > len(queued),
            wave=max(self._wave_size, 1),
        )
        least = len(active)
        if self.limits.whole_view:
            least += max(map(self._largest_view, [*active, *queued]))
        return max(step_size.choose(self.limits, load), least)

    def _largest_view(self, sequence: Sequence) -> int:
        """Returns a bound on the size of the views that it has yet to compute whole, or 0."""
        has_views = sequence.views and sequence.computed < sequence.views[-1].end
        return self.limits.whole_view if has_views else 0

    def _bursts(self, active: list[Sequence], decoding: list[Sequence]) -> bool:
        if self.waiting or not 0 < len(active) == len(decoding) <= self.limits.burst_rows:
            return False
        # A newcomer waits for up to two bursts, and long sequences make those long.
        is_busy = self._expects_arrivals and len(active) > 1
        if is_busy and self.limits.is_slow_burst(self.memory.bytes_used):
            return False
        return all(
            each.may_burst
            and not each.replayed
            and min(each.computed + self.limits.burst, each.end - 1) <= self.limits.context
            for each in active
        )

    def _continue(self, sequence: Sequence, tokens: int, burst: bool) -> Span | None:
        """Returns a running sequence's span, or None if it must wait or has been evicted."""
        # Most rows of most steps decode within a page, and a small model waits for this loop.
        if not burst and sequence.computed + 1 == sequence.length <= sequence.same_pages_until:
            return _decoding_span(sequence, 1)

        self.memory.commit(sequence)
        steps = min(self.limits.burst, sequence.end - sequence.length) if burst else 1
        if sequence.length - sequence.offset > self.limits.context:
            if sequence.length - len(sequence.tokens) > 1:  # The device keeps only the last one.
                return None
            self.memory.clear(sequence)  # All positions move, so the whole context is recomputed.

        while (reach := self.memory.reserve(sequence, sequence.length + steps - 1)) is None:
            self._evict(self.running[-1])
            if sequence.slot is None:
                return None
        if (room := reach - sequence.computed) < steps:
            if not room:  # Its window moves on when its last tokens have been read.
                return None
            steps = room
        if sequence.length - sequence.computed > 1:
            if not (tokens := self._between_views(sequence, min(tokens, room))):
                return None
            return self._prompt_span(sequence, tokens)
        return _decoding_span(sequence, steps)

    def _admit(self, sequence: Sequence, tokens: int) -> Span | None:
        if (reach := self.memory.admit(sequence)) is None:
            return None
        del self.waiting[sequence]
        self.running.append(sequence)
        sequence.reused = sequence.computed
        tokens = self._between_views(sequence, min(tokens, reach - sequence.computed))
        return self._prompt_span(sequence, tokens)._replace(is_admitted=True)

    def _between_views(self, sequence: Sequence, tokens: int) -> int:
        """Shortens a chunk that would divide a view which must stay whole."""
        view = self.limits.whole_view and sequence.view_across(sequence.computed + tokens)
        return view.start - sequence.computed if view else tokens

    def _prompt_span(self, sequence: Sequence, tokens: int) -> Span:
        """Returns the next chunk of known tokens, which has this many at most."""
        start = sequence.computed
        last = sequence.length - 1
        first_scored = min(max(sequence.logits_from, start), last)
        end = min(self.memory.last_end(sequence), start + tokens)
        samples = end > last
        scored = range(first_scored, min(end, last))
        sequence.computed = end
        sequence.replayed = 0
        sequence.length += samples
        sequence.has_drawn = samples
        if scored or samples:
            sequence.logits_from = sequence.end if end >= last else end
        transition = self.memory.transition(sequence, start, end)
        return Span(sequence, start, end - start, scored, samples, transition=transition)

    def _add_drafts(self, spans: list[Span], drafts: Drafts, room: int) -> None:
        """Lengthens the spans by their drafts, with the tokens and pages that nobody else needs.

        Those pages go back before the next step takes any, so a draft never causes an eviction.
        """
        for index, span in enumerate(spans):
            sequence = span.sequence
            if sequence not in drafts or span.is_admitted or not span.samples:
                continue
            upto = min(sequence.computed + min(len(drafts[sequence]), room), sequence.end - 1)
            upto = min(upto, self.limits.context)
            while (reach := self.memory.reserve(sequence, upto)) is None:
                upto -= 1
            if draft := drafts[sequence][: max(min(upto, reach) - sequence.computed, 0)]:
                spans[index] = span._replace(size=span.size + len(draft), draft=draft)
                self._drafted[sequence] = None
                room -= len(draft)

    def _evict(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.add(sequence)
        self.waiting.move_to_end(sequence, last=False)


def _decoding_span(sequence: Sequence, steps: int) -> Span:
    span = Span(sequence, sequence.computed, steps)
    sequence.computed += steps
    sequence.length += steps
    sequence.has_drawn = True
    return span
