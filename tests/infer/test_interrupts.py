"""Ctrl-C at any point loses nothing, and an engine that is dropped or closed frees its memory."""

import contextlib
import gc
import random
import sys
import threading
import types

import jax
import pytest
from flax import nnx

from benchmarks import random_llama
from infer import ImageEngine
from infer.engine.device import capacity
from infer.engine.loop import Loop
from infer.engine.speculation.ngram import Ngrams
from infer.engine.speculation.speculator import Speculator
from pallas_kernels.presets import MODELS
from tests.checkpoints import FIXTURES
from tests.infer.engines import exact_arithmetic, ids, long_checkpoint, small_engine  # noqa: F401
from tests.infer.fake_device import FakeRunner
from tests.infer.test_loop import (
    BUCKETS,
    Broken,
    assert_as_if_alone,
    fake_masks,  # noqa: F401
    random_pools,
    random_request,
)
from tests.support import precise_xla

# An interrupt inside a finalizer is printed and dropped, as Python's own would be.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return long_checkpoint(tmp_path_factory.mktemp("interrupts"))


def interrupted(function, count):
    """Python looks for signals where a function starts, and after a call of one written in C."""

    def profile(frame, event, _):
        nonlocal count
        count -= event in ("call", "c_return") and frame.f_code.co_name != "interrupted"
        if count < 0:
            raise KeyboardInterrupt  # That also removes this function.

    try:
        sys.setprofile(profile)
        function()
        sys.setprofile(None)
    except (KeyboardInterrupt, ValueError) as error:  # JAX's C++ wraps one that passes through it.
        assert "KeyboardInterrupt" in repr(error)
        return True
    return False


def run_with_interrupts(seed):
    rng = random.Random(seed)
    speculator = rng.choice([None, Speculator(Ngrams(), 1)])
    loop = Loop(FakeRunner(random_pools(rng), BUCKETS), speculator)
    requests = [random_request(rng, False) for _ in range(5)]
    requests = [each for each in requests if not isinstance(each._tokenizer, Broken)]
    is_masked = [each.constraint is not None for each in requests]
    reported = set()
    loop.roster.on_progress = lambda each: each.completion and reported.add(each)
    loop.submit(requests)

    def finish():
        loop.run_until(lambda: len(reported) == len(requests))

    count = sum(interrupted(finish, rng.randrange(2500)) for _ in range(12))
    other = threading.Thread(target=finish)  # It cannot take a turn that this thread has left open.
    other.start()
    other.join()
    for request, masked in zip(requests, is_masked, strict=True):
        assert_as_if_alone(request, masked)
    return count


@pytest.mark.slow
def test_every_request_survives_interrupts_at_random_points():
    assert sum(map(run_with_interrupts, range(150))) > 1000


@pytest.mark.slow
def test_the_call_after_an_interrupt_works_while_another_thread_generates(folder):
    engine = small_engine(folder, cache_tokens=512)
    options = {"max_new_tokens": 5, "ignore_eos": True}
    expected = engine.generate(ids(9), **options)
    results, stop, rng = [], threading.Event(), random.Random(0)

    def keep_generating():
        with precise_xla():
            while not stop.is_set():
                results.append(engine.generate(ids(9), **options))

    other = threading.Thread(target=keep_generating)
    for round in range(120):
        if round == 60:
            other.start()
        interrupted(lambda: engine.generate(ids(9), **options), rng.randrange(1500))
        assert engine.generate(ids(9), **options) == expected
    stop.set()
    other.join()
    assert results and all(each == expected for each in results)


@contextlib.contextmanager
def leaving_no_arrays():
    gc.collect()
    before = jax.live_arrays()
    gc.disable()
    try:
        yield
        known = set(map(id, before))
        assert not [x.shape for x in jax.live_arrays() if id(x) not in known and x.size > 64]
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize("drafts", [True, False])
def test_a_dropped_engine_is_freed_without_the_cycle_collector(drafts, folder):
    threads = threading.active_count()
    with leaving_no_arrays():
        engine = small_engine(folder, cache_tokens=512, speculate=folder if drafts else None)
        engine.generate(ids(9), max_new_tokens=4, top_p=0.5, temperature=1, logprobs=0)
        engine.stream(ids(3))  # Its request and its cancellation are never read.
        del engine
    assert threading.active_count() <= threads


@pytest.mark.slow
def test_closing_frees_an_engine_that_is_still_held(folder):
    with leaving_no_arrays(), small_engine(folder, cache_tokens=512) as engine:
        stream = engine.stream(ids(3), ignore_eos=True)
        next(stream)
    assert stream.completion.finish_reason == "cancelled"
    engine.close()
    with pytest.raises(ValueError, match="this engine is closed"):
        engine.generate("a")


@pytest.mark.slow
def test_an_image_engine_is_freed_too():
    with leaving_no_arrays():
        ImageEngine.load(FIXTURES / "flux" / "tiny", "float32")
    with leaving_no_arrays(), ImageEngine.load(FIXTURES / "flux" / "tiny") as engine:
        pass
    with pytest.raises(ValueError, match="this engine is closed"):
        engine.generate("a")


@pytest.mark.parametrize("gibibytes", [1, 3, 8, 60])
def test_the_cache_leaves_room_for_all_that_a_step_can_need(gibibytes):
    free = gibibytes * 2**30
    statistics = {"bytes_limit": free, "bytes_in_use": 0}
    device = types.SimpleNamespace(platform="gpu", memory_stats=lambda: statistics)
    model = nnx.eval_shape(lambda: random_llama.build(MODELS["gemma-3-4b"]))
    sizes = capacity.affordable(capacity.buckets(model, device), model, device)
    limits = capacity.limits([model], sizes, device, None)
    cache = sum(pool.pages * pool.page_bytes for pool in limits.pools)
    assert free / 4 < cache <= free - capacity.step_bytes(model, sizes)
    assert (limits.rows == 256) == (gibibytes >= 8)
