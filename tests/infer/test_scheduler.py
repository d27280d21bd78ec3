"""Single decisions of the scheduler and the page allocator. test_loop.py runs them at random."""

import types

from flax import nnx

from benchmarks import random_llama
from infer.engine.device import capacity
from infer.engine.limits import Limits, PoolSize, StepCost
from infer.engine.pages import PageAllocator
from infer.engine.scheduler import Scheduler
from infer.engine.sequence import Sequence


def scheduler_of(pages, tokens, rows=8, window=None):
    return Scheduler(Limits((PoolSize(pages, window),), 4, 999, rows, tokens))


def sequence_of(prompt, count):
    return Sequence(list(prompt), len(prompt) + count, len(prompt) + count)


def test_prompts_go_in_small_chunks_only_beside_rows_that_decode():
    cost = StepCost(16 * 10**9, 14e9)
    scheduler = Scheduler(Limits((PoolSize(999),), 4, 999, 8, (200, 500), cost=cost))
    scheduler.add(sequence_of([0] * 300, 99))
    assert [span.size for span in scheduler.schedule().spans] == [300]
    wave = [sequence_of([token] * 600, 9) for token in range(1, 7)]
    for sequence in wave:
        scheduler.add(sequence)
    scheduler.order_wave(wave, 0)
    assert [span.size for span in scheduler.schedule().spans] == [1, 199]


def test_a_draft_takes_no_page_that_a_running_sequence_needs():
    scheduler = scheduler_of(4, (64,))
    older, younger = sequence_of([0] * 2, 9), sequence_of([1] * 4, 9)
    for sequence in older, younger:
        scheduler.add(sequence)
    scheduler.schedule()
    for sequence in older, younger:
        sequence.tokens.append(0)
    spans = scheduler.schedule({older: (0,) * 7}).spans
    assert [(span.sequence, len(span.draft)) for span in spans] == [(older, 5), (younger, 0)]
    assert scheduler.memory.pools[0].allocator.free == 0
    for sequence in older, younger:
        sequence.tokens.append(1)  # The draft was wrong.
    scheduler.schedule()
    assert scheduler.running == [older, younger]
    assert scheduler.memory.pools[0].allocator.free == 1


def test_a_sequence_holds_only_its_window_and_one_step():
    scheduler = scheduler_of(999, (16,), window=9)
    scheduler.add(sequence := sequence_of([0] * 400, 30))
    held = []
    while spans := scheduler.schedule().spans:
        sequence.tokens += [0] * spans[0].samples
        held.append(999 - scheduler.memory.pools[0].allocator.free)
    assert (max(held), max(held[-29:])) == (3 + 4, 3)


def test_cached_pages_are_reused_last_and_from_their_end():
    allocator = PageAllocator(3)
    first, second, plain = allocator.allocate(3)
    allocator.publish(first, b"a")
    allocator.publish(second, b"ab")
    allocator.release([first, second, plain])
    assert allocator.allocate(2) == [plain, second]
    assert allocator.by_key == {b"a": first}


def test_the_longest_of_a_wave_start_first_but_no_later_wave_overtakes():
    scheduler = scheduler_of(8, (8,), rows=1)
    sequences = [Sequence([1], 1 + new, 99) for new in (2, 5, 3, 9)]
    for sequence, now in zip(sequences, (0, 0.1, 1.9, 2.1), strict=True):
        scheduler.add(sequence)
        scheduler.order_wave([sequence], now)
    assert [each.end - 1 for each in scheduler.waiting] == [5, 3, 2, 9]


def test_long_sequences_stop_bursting_once_requests_arrive_among_them():
    def bursts(page_bytes, second_comes_late):
        pools, cost = (PoolSize(99, None, page_bytes),), StepCost(16 * 10**9, 14e9)
        scheduler = Scheduler(Limits(pools, 4, 999, 8, (64,), 4, 8, cost))
        for token in 0, 1:
            scheduler.add(sequence := sequence_of([token] * 20, 99))
            scheduler.order_wave([sequence], 0)
            if second_comes_late or token:
                scheduler.schedule()
        return scheduler.schedule().is_burst

    assert [bursts(*case) for case in ((10**9, False), (10**6, True))] == [True, True]
    assert not bursts(10**9, True)


def test_gemma_4_31b_holds_32768_tokens_in_4_gb():
    model = nnx.eval_shape(lambda: random_llama.build(random_llama.GEMMA4_31B))
    gpu = types.SimpleNamespace(platform="gpu", memory_stats=dict)
    scheduler = Scheduler(capacity.limits([model], capacity.buckets(model, gpu), gpu, 32_768))
    scheduler.add(sequence := sequence_of([0] * (32_768 - 64), 64))
    held = []
    while (step := scheduler.schedule()).spans:
        sequence.tokens += [0] * step.spans[0].samples
        held.append(scheduler.memory.bytes_used)
    assert (round(held[-1] / 1e9, 2), round(max(held) / 1e9, 2)) == (3.58, 5.25)
