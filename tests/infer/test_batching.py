"""Many requests at once: paging, eviction, shared prefixes, threads and new weights."""

import concurrent.futures
import contextlib
import gc
import itertools
from types import SimpleNamespace

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

import models
from infer import Request
from infer.engine.device.compiler import Compiler
from infer.engine.loop import clock
from tests.infer.engines import (  # noqa: F401
    assert_greedy,
    assert_same,
    exact_arithmetic,
    ids,
    logits_of,
    long_checkpoint,
    small_engine,
)
from tests.support import precise_xla

PAGES = 4
LONG = {"ignore_eos": True, "temperature": 2, "seed": 0, "max_new_tokens": 60}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return long_checkpoint(tmp_path_factory.mktemp("batching"))


@pytest.fixture(scope="module")
def engine(folder):
    engine = small_engine(folder, cache_tokens=64 * PAGES)
    engine.warm_up()
    return engine


@pytest.fixture
def launched(engine, monkeypatch):
    """The tokens in each step that is launched."""
    counts, pack = [], engine._loop.runner.packer.pack

    def record(step, *others):
        counts.append(sum(span.size for span in step.spans))
        return pack(step, *others)

    monkeypatch.setattr(engine._loop.runner.packer, "pack", record)
    return counts


def free_pages(engine):
    return PAGES - engine.statistics().cache_pages_used


def test_requests_that_need_more_pages_than_there_are(engine, folder, launched):
    prompts = [ids(60, seed) for seed in range(4)]
    results = engine.generate(prompts, max_new_tokens=80, ignore_eos=True)
    assert sum(launched) > 4 * 140  # Some were evicted, and computed again.
    for prompt, result in zip(prompts, results, strict=True):
        assert len(result.token_ids) == 80
        assert_greedy(folder, prompt, result)


options = st.fixed_dictionaries(
    {"max_new_tokens": st.integers(1, 70), "seed": st.integers(0, 3), "ignore_eos": st.booleans()},
    optional={
        "temperature": st.just(1.5),
        "top_p": st.just(0.8),
        "frequency_penalty": st.just(0.7),
        "prompt_logprobs": st.just(True),
        "logprobs": st.just(1),
    },
)
arrivals = st.tuples(
    st.integers(1, 150), st.integers(0, 1), options, st.integers(0, 3), st.booleans()
)


@hypothesis.settings(max_examples=12)
@hypothesis.given(st.lists(arrivals, min_size=3, max_size=6))
def test_each_request_gets_the_tokens_that_it_gets_alone(engine, events):
    streams = {}
    for length, family, own, reads, cancels in events:
        request = Request(ids(150, family)[:length], **own)
        streams[request] = engine.stream(request)
        list(itertools.islice(streams[request], reads))
        if cancels:
            next(iter(streams.values())).cancel()
    results = {request: stream.completion for request, stream in streams.items()}
    assert free_pages(engine) == PAGES
    for request, result in results.items():
        engine._loop._restart()  # Alone, and with nothing cached.
        [alone] = engine.generate(request)
        if result.finish_reason == "cancelled":
            assert result.token_ids == alone.token_ids[: len(result.token_ids)]
            continue
        assert_same([result], [alone])


@pytest.mark.parametrize(
    "own", [{"logprobs": 2}, {"repetition_penalty": 3, "frequency_penalty": 1}]
)
def test_options_keep_the_bursts_and_give_the_tokens_of_single_steps(engine, launched, own):
    request = Request(ids(9), **LONG | own)
    alone = engine.generate(request)
    assert launched[1:] == [3] * 19 + [2]
    crowded = engine.generate([request, *(Request(ids(9, i), **LONG) for i in (1, 2, 3))])
    assert_same(alone, crowded[:1])


def test_a_long_prompt_is_scored_in_full_steps(engine, folder, launched):
    prompt = ids(128, seed=11)
    [result] = engine.generate(prompt, max_new_tokens=0, prompt_logprobs=True)
    assert launched == [32] * 4  # A step draws only four tokens.
    expected = jax.nn.log_softmax(logits_of(folder, prompt))[np.arange(127), np.array(prompt[1:])]
    assert result.prompt_logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_request_longer_than_the_cache_is_refused_at_once(folder):
    engine = small_engine(folder, cache_tokens=100)
    with pytest.raises(ValueError, match=r"needs a cache of 149 tokens, but it holds 128"):
        engine.stream(ids(100), max_new_tokens=50)


def test_a_cache_that_was_not_chosen_ends_the_text_instead(folder, monkeypatch):
    monkeypatch.setattr("infer.engine.device.capacity._budget", lambda *_: 1)
    engine = small_engine(folder)
    [result] = engine.generate(ids(60), ignore_eos=True)
    assert (len(result.token_ids), result.finish_reason) == (5, "context")
    with pytest.raises(ValueError, match="but it holds 64"):
        engine.stream(ids(65))


def test_a_cached_prefix_is_not_computed_again(engine, folder, launched):
    prompt = ids(128, seed=7)
    first = engine.generate(prompt, max_new_tokens=1)
    assert sum(launched) == 128
    assert engine.generate(prompt, max_new_tokens=1) == first
    assert sum(launched) == 128 + 64  # The last token's logits are needed.
    [result] = engine.generate([*prompt, 1, 2], max_new_tokens=1, ignore_eos=True)
    assert sum(launched) == 128 + 64 + 2
    assert_greedy(folder, [*prompt, 1, 2], result)


def test_new_weights_reuse_nothing_old_and_compile_nothing(engine, folder, caplog):
    prompt, model = ids(130, seed=8), models.load(folder, "float32")
    other = jax.tree.map(lambda w: w[::-1], model)
    expected = jax.nn.log_softmax(other([prompt]))[0, -1].tolist()
    [before] = engine.generate(prompt, **LONG)
    stream = engine.stream(prompt, **LONG)
    next(stream)
    with jax.log_compiles():
        engine.update_weights(other)
        [after] = engine.generate(prompt, max_new_tokens=1, ignore_eos=True, logprobs=0)
        assert len(stream.completion.token_ids) == 60 and stream.completion != before
        engine.update_weights(model)
        assert engine.generate(prompt, **LONG) == [before]
    assert "Compiling" not in caplog.text
    assert after.logprobs == pytest.approx([expected[after.token_ids[0]]], abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["bfloat16"], "is bfloat16.*engine's is float32"), (["float32", "int8"], "is absent")],
)
def test_other_weights_are_refused_by_name(engine, folder, arguments, message):
    with pytest.raises(ValueError, match=message):
        engine.update_weights(models.load(folder, *arguments))


def test_nothing_compiles_after_the_warm_up(engine, folder, caplog):
    every = {"top_k": 3, "min_p": 0.1, "logprobs": 2, "prompt_logprobs": True, "logit_bias": {1: 2}}
    with jax.log_compiles():
        for count, own in itertools.product((1, 2, 3, 9), ({}, {"top_p": 0.5}, every)):
            prompts = [ids(5 + 11 * i, count) for i in range(count)]
            engine.generate(prompts, max_new_tokens=6, temperature=1, **own)
        assert "Compiling" not in caplog.text
        small_engine(folder).generate("a", max_new_tokens=1)
        assert "Compiling" in caplog.text  # So the check above could have failed.


def test_threads_share_the_engine(engine):
    prompts = [ids(10 + 9 * i, i) for i in range(8)]
    expected = [result.text for result in engine.generate(prompts, **LONG)]

    def read(prompt):
        with precise_xla():
            return "".join(engine.stream(prompt, **LONG))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(read, prompts)) == expected


@pytest.mark.parametrize("how", ["cancel", "drop"])
def test_a_stream_that_is_left_frees_its_pages_by_the_next_step(engine, how):
    stream, other = engine.stream(ids(70), **LONG), engine.stream("a", **LONG)
    next(stream), next(other)
    assert free_pages(engine) == PAGES - 3
    if how == "cancel":
        stream.cancel()
    else:
        del stream
        gc.collect()
    engine._loop._drive(engine._loop._advance)
    assert free_pages(engine) == PAGES - 1
    assert len(other.completion.token_ids) == 60
    assert how == "drop" or stream.completion.finish_reason == "cancelled"


def test_an_interrupt_ends_one_call_and_spares_the_others(engine, monkeypatch):
    [expected] = engine.generate("ab", **LONG, presence_penalty=1)
    stream, runner = engine.stream("ab", **LONG, presence_penalty=1), engine._loop.runner
    next(stream)

    def interrupted(packed, launch=runner.launch):
        launch(packed)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner, "launch", interrupted)
        engine.generate("b", **LONG)
    assert stream.completion == expected
    assert free_pages(engine) == PAGES


def test_times_count_the_queue_but_not_a_readers_pauses(engine, monkeypatch):
    ticks, pauses = itertools.count(), [0]
    monkeypatch.setattr(
        clock, "time", SimpleNamespace(perf_counter=lambda: next(ticks) + pauses[0])
    )
    stream = engine.stream("a", **LONG)
    for _ in stream:
        engine._loop._fetcher.submit(int).result()  # The device has finished too.
        pauses[0] += 10**6
    assert 0 < stream.completion.seconds_to_first_token < 100
    assert 0.01 < stream.completion.tokens_per_second < 10
    waits = [each.seconds_to_first_token for each in engine.generate(["a"] * 5, **LONG)]
    assert waits[4] > 10 * waits[0]  # There are four slots.


def test_sliding_reads_the_last_tokens_that_fit(engine, folder):
    tokens = ids(252)
    [result] = engine.generate(tokens, max_new_tokens=9, ignore_eos=True, slide=True)
    assert result.finish_reason == "length"
    for token in result.token_ids:
        logits = logits_of(folder, tokens[-256:])[-1, :28]
        assert logits[token] == pytest.approx(logits.max(), abs=1e-4)
        tokens.append(token)
    [longer] = engine.generate(tokens[:-1], max_new_tokens=1, ignore_eos=True, slide=True)
    assert longer.token_ids == tokens[-1:]


def test_programs_are_kept_if_lowering_adds_a_setting_to_jax():
    def lower(_):
        jax.make_user_context()
        return jax.jit(lambda: 1).lower()

    compiler = Compiler(contextlib.nullcontext)
    compiler.compile(["first"], lower)
    compiler.compile(["second"], lower)
    compiler.follow_settings()
    assert not compiler.lacks(["first", "second"])
