"""The scheduler against a device made of dicts, which checks what each page holds."""

import hypothesis
from hypothesis import strategies as st

from infer.engine.pages import PageAllocator
from infer.engine.scheduler import Limits, Scheduler, Sequence

PAGE = 4


def following(window):
    """A model whose token depends on all that it reads."""
    return hash(tuple(window)) % 2


def alone(prompt, count, context):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(following(tokens[-context:]))
    return tokens


class Device:
    """Each place in a page holds the whole prefix that its key was computed from."""

    def __init__(self, scheduler):
        self.scheduler, self.memory, self.last, self.unread = scheduler, {}, {}, []
        self.scored, self.computed = {}, 0

    def advance(self):
        step, limits, drawn = self.scheduler.schedule(), self.scheduler.limits, []
        if not step.is_burst:
            assert sum(span.count for span in step.spans) <= limits.tokens[-1]
            assert sum(len(span.scores) + span.samples for span in step.spans) <= limits.rows
        for span in reversed(step.spans):  # No row may rely on another of the same step.
            drawn += [(span.sequence, token) for token in self.run(span, step.is_burst)]
            self.scored.setdefault(span.sequence, []).extend(span.scores)
        for sequence, token in self.unread:
            sequence.tokens.append(token)
            if len(sequence.tokens) == sequence.end:
                self.scheduler.remove(sequence)
        self.unread = drawn
        self.check_users()

    def run(self, span, is_burst):
        sequence = span.sequence

        def place(position):
            page, offset = divmod(position - sequence.offset, PAGE)
            return sequence.pages[page], offset

        for position in range(span.start, span.start + span.count):
            known = position < len(sequence.tokens)
            token = sequence.tokens[position] if known else self.last[sequence.slot]
            before = [self.memory[place(i)] for i in range(sequence.offset, position)]
            prefix = (*(each[-1] for each in before), token)
            assert all(each == prefix[: i + 1] for i, each in enumerate(before))
            assert self.scheduler.allocator.users[place(position)[0]] == 1
            self.memory[place(position)], self.computed = prefix, self.computed + 1
            if is_burst or (span.samples and position == span.start + span.count - 1):
                self.last[sequence.slot] = following(prefix)
                yield following(prefix)

    def check_users(self):
        allocator = self.scheduler.allocator
        held = [page for sequence in self.scheduler.running for page in sequence.pages]
        assert allocator.users == [held.count(page) for page in range(len(allocator.users))]
        assert allocator.free == allocator.users.count(0)

    def finish(self):
        for _ in range(5000):
            if not self.scheduler.running and not self.scheduler.waiting:
                return
            self.advance()
        raise AssertionError("the scheduler is stuck")


def sequence_of(prompt, count, scored=False):
    return Sequence(list(prompt), len(prompt) + count, 0 if scored else len(prompt) + count)


requests = st.tuples(
    st.builds(
        lambda n, rest: [0] * n + rest, st.integers(1, 12), st.lists(st.integers(0, 1), max_size=7)
    ),
    st.integers(1, 14),
    st.booleans(),  # Whether its prompt is scored.
    st.integers(0, 3),  # Steps before it arrives.
    st.none() | st.integers(0, 9),  # Which request is cancelled then.
)


@hypothesis.settings(max_examples=400)
@hypothesis.given(st.lists(requests, max_size=10), st.integers(5, 12), st.sampled_from([1, 3]))
def test_random_arrivals_and_cancellations_in_a_tiny_cache(events, pages, burst):
    limits = Limits(pages, PAGE, 20, 4, (6,), burst, 2 * (burst > 1))
    device, added, cancelled = Device(Scheduler(limits)), [], set()
    for prompt, count, scored, delay, victim in events:
        for _ in range(delay):
            device.advance()
        added.append((sequence := sequence_of(prompt, count, scored), prompt, count, scored))
        device.scheduler.add(sequence)
        if victim is not None and victim < len(added):
            device.scheduler.remove(added[victim][0])
            cancelled.add(added[victim][0])
    device.finish()
    assert device.scheduler.allocator.free == pages
    for sequence, prompt, count, scored in added:
        if sequence not in cancelled:
            assert sequence.tokens == alone(prompt, count, limits.context)
            assert device.scored[sequence] == list(range(len(prompt) - 1)) * scored


def test_copies_of_a_prompt_and_a_later_turn_compute_only_what_is_new():
    device = Device(Scheduler(Limits(99, PAGE, 99, 8, (64,))))
    for sequence in (copies := [sequence_of([1] * 16, 5) for _ in range(3)]):
        device.scheduler.add(sequence)
    device.finish()
    assert device.computed == 16 + 2 * PAGE + 3 * 4  # The last token's page is computed again.
    device.computed = 0
    device.scheduler.add(sequence_of([*copies[0].tokens, 0, 0], 1))
    device.finish()
    assert device.computed == 3


def test_prompts_go_in_small_chunks_only_beside_rows_that_decode():
    device = Device(Scheduler(Limits(999, PAGE, 999, 8, (200, 500))))
    device.scheduler.add(sequence_of([0] * 300, 9))
    assert [span.count for span in device.scheduler.schedule().spans] == [300]
    device.scheduler.add(sequence_of([1] * 600, 9))
    assert [span.count for span in device.scheduler.schedule().spans] == [1, 199]


def test_cached_pages_are_reused_last_and_from_their_end():
    allocator = PageAllocator(3)
    first, second, plain = allocator.allocate(3)
    allocator.publish(first, b"a")
    allocator.publish(second, b"ab")
    allocator.release([first, second, plain])
    assert allocator.allocate(2) == [plain, second]
    assert allocator.find([b"a", b"ab"]) == [first]


def test_the_longest_of_a_wave_start_first_but_no_later_wave_overtakes():
    scheduler = Scheduler(Limits(8, 4, 64, 1, (8,)))
    sequences = [Sequence([1], 1 + new, 99) for new in (2, 5, 3, 9)]
    for sequence, now in zip(sequences, (0, 0.1, 1.9, 2.1), strict=True):
        scheduler.add(sequence)
        scheduler.order_wave([sequence], now)
    assert [each.end - 1 for each in scheduler.waiting] == [5, 3, 2, 9]
