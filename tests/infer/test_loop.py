"""The real loop, scheduler, memory, packer and drafters, on a fake device."""

import collections
import dataclasses
import random
import types

import numpy as np
import pytest

from infer.engine import grammar
from infer.engine.device.capacity import Buckets
from infer.engine.limits import PoolSize
from infer.engine.loop import Loop
from infer.engine.options import Options
from infer.engine.request_state import RequestState
from infer.engine.scheduler import Scheduler
from infer.engine.speculation.draft_model import DraftModel
from infer.engine.speculation.ngram import Ngrams
from infer.engine.speculation.speculator import Speculator
from models.text.rope import RopeConfig
from tests.infer.fake_device import (
    CONTEXT,
    PAGE,
    VOCABULARY,
    FakeConstraint,
    FakeRunner,
    allowed_after,
    logits_after,
    masks_of,
)

THRESHOLD = 18  # Past it, LongRoPE has other frequencies.
BUCKETS = Buckets((4,), (8, 12))


class Digits:
    is_byte_level = False
    eos_ids, hidden_tokens = (), types.MappingProxyType({})

    def decode(self, ids):
        return "".join(map(str, ids))


class Broken(Digits):
    def decode(self, ids):
        raise RuntimeError("this request's tokenizer is broken")


@pytest.fixture(autouse=True)
def fake_masks(monkeypatch):
    monkeypatch.setattr(grammar, "masks", masks_of)


def request_for(prompt, tokenizer=None, constraint=None, streams=False, **options):
    room = 999 if options.get("slide") else CONTEXT - len(prompt)
    key = np.zeros(2, np.uint32)
    tokenizer = tokenizer or Digits()
    return RequestState(tokenizer, prompt, Options(**options), key, room, streams, constraint)


def advance(loop):
    loop._drive(loop._advance)
    scheduler = loop.roster.scheduler
    for pool in scheduler.memory.pools:
        held = collections.Counter(p for each in scheduler.running for p in pool.held[each.slot])
        assert pool.allocator.users == [held[page] for page in range(pool.size.pages)]
        assert pool.allocator.free == pool.size.pages - len(held)


def finish(loop, *requests):
    loop.submit(list(requests))
    for _ in range(5000):
        if loop.is_idle:
            return
        advance(loop)
    raise AssertionError("the loop is stuck")


def assert_as_if_alone(request, is_masked=False, threshold=10**6):
    tokens, wanted = list(request.prompt), []
    for count, token in enumerate(request.token_ids):
        logits = logits_after(tuple(tokens[-CONTEXT:]), len(tokens) > threshold)
        before = request.token_ids[:count]
        scores = logits - request.options.frequency_penalty * np.bincount(before, minlength=3)
        assert token == np.where(allowed_after(before) | (not is_masked), scores, -np.inf).argmax()
        tokens.append(token)
        wanted.append(logits[token])
    result = request.result()
    stop = request.options.stop
    text = "".join(map(str, request.token_ids))
    assert "".join(request.pieces) == result.text == (text.partition(stop)[0] if stop else text)
    if request.options.logprobs is not None:
        assert result.logprobs == wanted
    if result.finish_reason in ("length", "context"):
        assert len(result.token_ids) == request.limit
    if request.options.prompt_logprobs and result.finish_reason != "cancelled":
        prompt, is_long = tuple(request.prompt), len(request.prompt) > threshold
        scores = [logits_after(prompt[:i], is_long)[prompt[i]] for i in range(1, len(prompt))]
        assert result.prompt_logprobs == scores


def random_pools(rng):
    """Each pool holds at least one sequence: the whole context, or just its window."""
    windows = rng.choice([[None], [None], [6], [9], [None, 5], [8, None], [None, 2, 13], [4, 16]])
    least = [-(-(window - 1) // PAGE) + 1 if window else CONTEXT // PAGE for window in windows]
    return [PoolSize(n + rng.choice([0, 1, 4, 8]), w) for n, w in zip(least, windows, strict=True)]


def random_request(rng, is_long):
    """Prompts start with zeros, so they share prefixes."""
    prompt = [0] * rng.randint(1, 22) + rng.choices(range(VOCABULARY), k=rng.randint(0, 7))
    return request_for(
        prompt,
        Broken() if rng.random() < 0.05 else None,
        FakeConstraint() if rng.random() < 0.12 else None,
        streams=rng.random() < 0.5,
        max_new_tokens=rng.randint(1, 36),
        slide=not is_long and rng.random() < 0.15,
        prompt_logprobs=rng.random() < 0.2,
        logprobs=rng.choice([None, None, None, 0]),
        frequency_penalty=float(rng.random() < 0.12),
        stop=rng.choice([(), (), "212", "110"]),
    )


def run_at_random(seed, seen):
    rng = random.Random(seed)
    buckets = rng.choice([BUCKETS, Buckets((4,), (8, 12), (2,), 3)])
    is_long = rng.random() < 0.3
    ropes = (RopeConfig(2, threshold=THRESHOLD, long_scaling=(1.0,)),) if is_long else ()
    snapshots = rng.choice([None, None, None, 1, 3, 20])
    has_head = seed % 4 == 0
    own_buckets = dataclasses.replace(buckets, burst_rows=(2,), drafts=2) if has_head else buckets
    runner = FakeRunner(random_pools(rng), own_buckets, ropes, snapshots=snapshots)
    draft_model = DraftModel(FakeRunner(random_pools(rng), buckets, ropes, is_draft=True))
    drafter = None if has_head else rng.choice([None, Ngrams(), draft_model])
    loop = Loop(runner, drafter and Speculator(drafter, buckets.burst))
    is_masked = {}
    for _ in range(rng.randint(1, 9)):
        request = random_request(rng, is_long)
        is_masked[request] = request.constraint is not None
        loop.submit([request])
        for _ in range(rng.randint(0, 9)):
            runner.interrupts = rng.random() < 0.02
            try:
                advance(loop)
            except KeyboardInterrupt:
                seen["interrupts"] += 1
        runner.interrupts = False
        if rng.random() < 0.15:
            loop.cancel([rng.choice(list(is_masked))])
        if rng.random() < 0.07:
            loop.set_weights([])
    finish(loop)

    for scheduler in loop.roster.scheduler, draft_model._scheduler:
        assert not any(any(pool.allocator.users) for pool in scheduler.memory.pools)
    if snapshots:
        assert not any(loop.roster.scheduler.memory.snapshots.allocator.users)
        seen["hits on snapshots"] += sum(request.cached_tokens > 0 for request in is_masked)
        seen["replays"] += loop.roster.accepted if drafter else 0
    for request in is_masked:
        if isinstance(request._tokenizer, Broken):
            assert isinstance(request.error, RuntimeError)
        else:
            assert_as_if_alone(request, is_masked[request], THRESHOLD if is_long else 10**6)
    seen["drafting head" if has_head else type(drafter).__name__] += loop.roster.accepted


@pytest.mark.sample(1)
@pytest.mark.parametrize("first_seed", range(0, 600, 200))
def test_at_random_each_request_gets_what_it_gets_alone(first_seed, monkeypatch):
    seen = collections.Counter()

    def evict(scheduler, sequence, evict=Scheduler._evict):
        seen["evictions"] += 1
        if not is_drafting:
            for each in scheduler.running:  # No page is left that only a draft needed.
                ends = [pool.end(each.slot) for pool in scheduler.memory.pools]
                assert max(ends) <= scheduler.limits.pages_for(each.length - each.offset)
        evict(scheduler, sequence)

    def draft(*arguments, draft=DraftModel.draft):
        is_drafting.append(True)
        try:
            return draft(*arguments)
        finally:
            is_drafting.clear()

    is_drafting = []
    monkeypatch.setattr(Scheduler, "_evict", evict)
    monkeypatch.setattr(DraftModel, "draft", draft)
    for seed in range(first_seed, first_seed + 200):
        try:
            run_at_random(seed, seen)
        except BaseException as error:
            error.add_note(f"with the seed {seed}")
            raise
    events = "evictions", "interrupts", "hits on snapshots", "replays"
    assert min(seen[name] for name in (*events, "Ngrams", "DraftModel", "drafting head")) > 20


@pytest.mark.parametrize("windows", [[None], [6], [None, 6]], ids=str)
def test_copies_of_a_prompt_and_a_later_turn_compute_only_what_is_new(windows):
    runner = FakeRunner([PoolSize(99, window) for window in windows], BUCKETS)
    copies = [request_for([1] * 24, max_new_tokens=5) for _ in range(3)]
    finish(loop := Loop(runner), *copies)
    assert runner.computed == 24 + 2 * PAGE + 3 * 4  # The last token's page is computed again.
    runner.computed = 0
    finish(loop, later := request_for([1] * 24 + copies[0].token_ids + [0, 0], max_new_tokens=1))
    assert runner.computed == 3
    assert_as_if_alone(later)


def test_with_recurrent_layers_copies_and_a_later_turn_start_from_a_snapshot():
    runner = FakeRunner([PoolSize(99)], BUCKETS, snapshots=4)
    copies = [request_for([1] * 26, max_new_tokens=5) for _ in range(3)]
    finish(loop := Loop(runner), *copies)
    finish(loop, later := request_for([1] * 26 + copies[0].token_ids + [0, 0], max_new_tokens=1))
    assert [each.cached_tokens for each in (*copies, later)] == [0, 24, 24, 24]
    assert_as_if_alone(later)


def test_a_shared_start_gets_its_snapshot_from_the_second_prompt_that_has_it():
    runner = FakeRunner([PoolSize(99)], BUCKETS, snapshots=8)
    endings = [0] * 9, [2] * 9, [0, 2] * 5, [2, 0] * 5
    requests = [request_for([1] * 16 + ending, max_new_tokens=4) for ending in endings]
    finish(Loop(runner), *requests)
    assert [each.cached_tokens for each in requests] == [0, 0, 16, 16]


def test_a_hit_ends_where_the_pages_of_the_window_are_still_there():
    runner = FakeRunner([PoolSize(99), PoolSize(5, 6)], BUCKETS)
    finish(loop := Loop(runner), request_for([1] * 33, max_new_tokens=1))
    for length, computed in (33, 1), (13, 13):  # The prompt's own end has reused its first pages.
        runner.computed = 0
        finish(loop, request := request_for([1] * length, max_new_tokens=1))
        assert runner.computed == computed
        assert_as_if_alone(request)


def test_a_follow_up_that_fails_ends_only_the_requests_that_need_it():
    runner = FakeRunner([PoolSize(20)], BUCKETS)
    runner.lacks_logprobs = True
    plain, scored = request_for([1, 2]), request_for([2, 1], logprobs=0)
    finish(Loop(runner), plain, scored)
    assert isinstance(scored.error, MemoryError)
    assert_as_if_alone(plain)
