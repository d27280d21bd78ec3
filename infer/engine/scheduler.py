"""Continuous batching: decides which tokens of which sequences each step computes.

A step is scheduled before the last one's tokens have been read, so a sequence's last tokens may be
unknown here. The device runs steps in order, which makes it safe to release or publish a page as
soon as the steps that use it have been scheduled.
"""

import collections
import dataclasses
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from infer.engine.pages import PageAllocator, digest


@dataclasses.dataclass(frozen=True)
class Limits:
    pages: int
    page_size: int
    context: int
    rows: int  # Sequences that run at once, and positions in a step whose logits are computed.
    tokens: tuple[int, ...]  # The sizes that a step can have, from the smallest up.
    burst: int = 1  # Decoding steps in one call, while there are at most `burst_rows` rows.
    burst_rows: int = 0


@dataclasses.dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]  # The prompt, and the new tokens that have been read.
    end: int  # It stops at this length.
    scores_from: int  # The logits from this position on are wanted, not only the last one's.
    may_burst: bool = True
    horizon: int = 0  # Its keys depend on this as well as on its tokens. See `rope.horizon`.
    may_draft: bool = True
    length: int = 0  # Counts the tokens that are scheduled but unread too.
    computed: int = 0  # Up to here, its keys and values are in its pages, or scheduled to be.
    offset: int = 0  # Tokens before this have slid out of the context.
    slot: int | None = None  # While it runs: its index in the device's per-sequence arrays.
    pages: list[int] = dataclasses.field(default_factory=list)
    digests: list[bytes] = dataclasses.field(default_factory=list)
    published: int = 0  # Of its pages.

    def __post_init__(self) -> None:
        self.length = len(self.tokens)


class Span(NamedTuple):
    """One row of a step: `count` of a sequence's positions, from `start` on."""

    sequence: Sequence
    start: int
    count: int  # type: ignore[assignment]
    scores: range  # Positions whose next token is known, and wants its log-probability.
    samples: bool  # Whether it reaches the sequence's end, and so draws a new token.
    has_new_pages: bool
    is_admitted: bool  # Whether the sequence has just taken its slot.
    draft: tuple[int, ...] = ()  # Guesses that follow its one known token. Each also draws a token.

    @property
    def logits(self) -> int:
        return len(self.scores) + self.samples + len(self.draft)


class Step(NamedTuple):
    spans: list[Span]
    is_burst: bool  # Each span is then `count` decoding steps, which each draw a token.


type Drafts = Mapping[Sequence, tuple[int, ...]]  # For decoding sequences.

_NO_DRAFTS: Drafts = {}
_NO_SCORES = range(0)
_WAVE_SECONDS = 2  # Nothing that arrives later than this can overtake a sequence.
_ROOM_FOR_PROMPTS = 112  # Tokens that a step keeps beside those of its decoding rows.


class Scheduler:
    """First come, first served, but for waves. When pages run out, the youngest is evicted."""

    def __init__(self, limits: Limits) -> None:
        self.limits, self.allocator = limits, PageAllocator(limits.pages)
        self.waiting = collections.OrderedDict[Sequence, None]()
        self.running: list[Sequence] = []  # The oldest is first.
        self._slots = list(range(limits.rows))
        self._wave, self._wave_start = list[Sequence](), 0.0

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def order_wave(self, added: list[Sequence], now: float) -> None:
        """Of the sequences that join a queue at about the same time, the longest start first.

        One that started last would else decode almost alone, long after the others have ended.
        """
        self._wave = [each for each in self._wave if each in self.waiting]
        if not self._wave or now > self._wave_start + _WAVE_SECONDS:
            self._wave, self._wave_start = [], now
        self._wave += [each for each in added if each in self.waiting]
        for sequence in sorted(self._wave, key=lambda each: each.length - each.end):
            self.waiting.move_to_end(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.waiting.pop(sequence, None)
        if sequence.slot is not None:
            self.running.remove(sequence)
            self._slots.append(sequence.slot)
            sequence.slot = None
            self._release(sequence)

    def accept(self, sequence: Sequence) -> None:
        """Keeps one more token of its draft. The keys of rejected ones get overwritten."""
        sequence.computed += 1
        sequence.length += 1

    def schedule(self, drafts: Drafts = _NO_DRAFTS) -> Step:
        """A step with drafts must be read before the next is scheduled."""
        limits, spans = self.limits, list[Span]()
        active = [each for each in self.running if each.length < each.end]
        decoding = [each for each in active if each.length - each.computed == 1]
        burst = not drafts and self._bursts(active, decoding)
        tokens, logits = self._token_budget(decoding), limits.rows

        for later, sequence in zip(range(len(active) - 1, -1, -1), active, strict=True):
            if sequence.slot is None:  # It and all after it have just been evicted.
                break
            # Each later row keeps a token and a row of logits for itself.
            if span := self._continue(sequence, tokens - later, logits - later, burst):
                if sequence in drafts:
                    span = self._with_draft(
                        span, drafts[sequence][: min(tokens, logits) - later - 1]
                    )
                spans.append(span)
                tokens, logits = tokens - span.count, logits - span.logits

        for sequence in list(itertools.islice(self.waiting, len(self._slots))):
            if min(tokens, logits) < 1 or burst or sequence.length > len(sequence.tokens):
                break
            if self._follows(sequence, spans):
                continue
            if not self._admit(sequence):
                break
            spans.append(span := self._span(sequence, tokens, logits, True, True))
            tokens, logits = tokens - span.count, logits - span.logits
        return Step(spans, burst)

    def _token_budget(self, decoding: list[Sequence]) -> int:
        """Prompts go in small chunks beside decoding rows, unless they would outlast them anyway.

        That keeps the rows' tokens coming evenly, and a small chunk is nearly free, since decoding
        leaves the tensor cores waiting for the weights.
        """
        sizes, backlog = self.limits.tokens, len(self.waiting)
        if not any(each.end - each.length > backlog for each in decoding):
            return sizes[-1]
        return next((n for n in sizes if n >= len(decoding) + _ROOM_FOR_PROMPTS), sizes[-1])

    def _bursts(self, active: list[Sequence], decoding: list[Sequence]) -> bool:
        if self.waiting or not 0 < len(active) == len(decoding) <= self.limits.burst_rows:
            return False
        return all(
            each.may_burst
            and min(each.computed + self.limits.burst, each.end - 1) <= self.limits.context
            for each in active
        )

    def _continue(self, sequence: Sequence, tokens: int, logits: int, burst: bool) -> Span | None:
        self._publish(sequence)
        steps = min(self.limits.burst, sequence.end - sequence.length) if burst else 1
        if sequence.length - sequence.offset > self.limits.context:
            if sequence.length - len(sequence.tokens) > 1:  # The device keeps only the last one.
                return None
            self._release(sequence)  # All positions move, so the whole window is recomputed.

        missing = self._pages_for(sequence, sequence.length + steps - 1) - len(sequence.pages)
        if missing > 0:
            while self.allocator.free < missing:
                self._evict(self.running[-1])
                if sequence.slot is None:
                    return None
            sequence.pages += self.allocator.allocate(missing)
        if not burst and sequence.length - sequence.computed > 1:
            return self._span(sequence, tokens, logits, missing > 0, False)
        span = Span(sequence, sequence.computed, steps, _NO_SCORES, True, missing > 0, False)
        sequence.computed += steps
        sequence.length += steps
        return span

    def _with_draft(self, span: Span, draft: tuple[int, ...]) -> Span:
        """With as much of it as the sequence's end, the context and the free pages allow."""
        sequence, size = span.sequence, self.limits.page_size
        room = min(self.limits.context, (len(sequence.pages) + self.allocator.free) * size)
        draft = draft[: max(min(room, sequence.end - 1) - sequence.computed, 0)]
        missing = self._pages_for(sequence, sequence.computed + len(draft)) - len(sequence.pages)
        sequence.pages += self.allocator.allocate(max(missing, 0))
        has_new_pages = span.has_new_pages or missing > 0
        return span._replace(
            count=span.count + len(draft), draft=draft, has_new_pages=has_new_pages
        )

    def _span(
        self, sequence: Sequence, tokens: int, logits: int, has_new_pages: bool, is_admitted: bool
    ) -> Span:
        start, last = sequence.computed, sequence.length - 1
        scored = min(max(sequence.scores_from, start), last)
        end = min(last + 1, start + tokens, scored + logits)
        sequence.computed, samples = end, end > last
        sequence.length += samples
        scores = range(scored, min(end, last))
        if scores or samples:
            sequence.scores_from = sequence.end if end >= last else end
        return Span(sequence, start, end - start, scores, samples, has_new_pages, is_admitted)

    def _admit(self, sequence: Sequence) -> bool:
        self._release(sequence)
        cached = self.allocator.find(self._reusable(sequence))
        missing = self._pages_for(sequence, sequence.length) - len(cached)
        revived = sum(not self.allocator.users[page] for page in cached)
        # Each running sequence may soon need a page, and would only evict this one again.
        if missing + revived + len(self.running) > self.allocator.free:
            return False
        self.allocator.share(cached)
        sequence.pages, sequence.published = cached + self.allocator.allocate(missing), len(cached)
        sequence.computed += len(cached) * self.limits.page_size
        sequence.slot = self._slots.pop()
        del self.waiting[sequence]
        self.running.append(sequence)
        return True

    def _follows(self, sequence: Sequence, spans: list[Span]) -> bool:
        """Whether this step computes a page of its prompt, which it can share a step later."""
        names = self._reusable(sequence)
        index = len(self.allocator.find(names))
        return index < len(names) and any(
            span.count > 1
            and span.start < (index + 1) * self.limits.page_size
            and self._reusable(span.sequence)[index : index + 1] == [names[index]]
            for span in spans
        )

    def _evict(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.add(sequence)
        self.waiting.move_to_end(sequence, last=False)

    def _release(self, sequence: Sequence) -> None:
        self._publish(sequence)
        self.allocator.release(sequence.pages)
        sequence.pages, sequence.published = [], 0
        sequence.computed = sequence.offset = max(sequence.length - self.limits.context, 0)

    def _publish(self, sequence: Sequence) -> None:
        full = min(sequence.computed, len(sequence.tokens)) // self.limits.page_size
        if full > sequence.published and not sequence.offset:
            names = self._digests(sequence, full)
            for i in range(sequence.published, full):
                self.allocator.publish(sequence.pages[i], names[i])
            sequence.published = full

    def _reusable(self, sequence: Sequence) -> list[bytes]:
        """Positions whose logits are wanted must be computed, and the last always is."""
        if sequence.length > self.limits.context:
            return []
        positions = min(sequence.scores_from, len(sequence.tokens) - 1)
        return self._digests(sequence, positions // self.limits.page_size)

    def _digests(self, sequence: Sequence, count: int) -> list[bytes]:
        names, size = sequence.digests, self.limits.page_size
        for i in range(len(names), count):
            names.append(
                digest(
                    names[-1] if i else b"%d" % sequence.horizon,
                    sequence.tokens[i * size : (i + 1) * size],
                )
            )
        return names[:count]

    def _pages_for(self, sequence: Sequence, length: int) -> int:
        return -((sequence.offset - length) // self.limits.page_size)
