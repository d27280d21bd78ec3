"""The engine on Qwen3.5. test_loop.py fuzzes the same logic on a fake device."""

import dataclasses

import pytest
from flax import nnx

import models
import pallas_kernels as pk
from benchmarks import random_llama
from infer import Engine
from infer.engine.device import capacity
from infer.engine.scheduler import Scheduler
from tests.checkpoints import CHECKPOINTS
from tests.infer.engines import exact_arithmetic, ids  # noqa: F401
from tests.infer.test_states import (
    CONTEXT,
    assert_plain_logprobs,
    engine_of,
    few_buckets,  # noqa: F401
)
from tests.support import KERNEL, runs_attention, two_devices


def hybrid(name="qwen3.5", dtype="float32", layers=2):
    """The tiny checkpoint with a longer context, and with states that outlast a page."""
    model = models.load(CHECKPOINTS / name, dtype)
    model.layers = nnx.List(model.layers[:layers])
    model.layers[0].linear_attn.dt_bias[...] -= 3
    kept = model.config.layers[:layers]
    model.config = dataclasses.replace(model.config, context=CONTEXT, layers=kept)
    return model


def generate(engine, model, prompts, atol=2e-4, **options):
    """Checks each answer against the model without a cache. Returns the tokens that were reused."""
    states = [state for [state] in engine.prepare(prompts, ignore_eos=True, **options)]
    for prompt, result in zip(prompts, engine.completions(states), strict=True):
        assert_plain_logprobs(model, prompt, result, atol)
    return [state.cached_tokens for state in states]


@pytest.mark.slow
def test_chunks_reused_slots_evictions_and_a_later_turn(monkeypatch):
    evicted = []
    evict = Scheduler._evict
    monkeypatch.setattr(Scheduler, "_evict", lambda *given: evicted.append(evict(*given)))
    model = hybrid()
    engine = engine_of(model, cache_tokens=448)
    prompts = [ids(length, length) for length in (1, 90, 33, 2, 64, 120)]
    generate(engine, model, prompts, max_new_tokens=70, logprobs=0)
    assert evicted

    generate(engine, model, [ids(150)], max_new_tokens=9)
    assert generate(engine, model, [ids(148) + ids(20, 1)], max_new_tokens=9) == [128]


@pytest.mark.slow
def test_drafts_that_are_accepted_and_rejected():
    model = hybrid()
    engine = engine_of(model, speculate="ngram")
    drafter = engine._loop.speculator.drafter

    def spoiled(*given, draft=drafter.draft):
        return {each: (*tokens[:2], 47, *tokens[3:]) for each, tokens in draft(*given).items()}

    drafter.draft = spoiled
    generate(engine, model, [[1, 2] * 9, ids(9) * 20], max_new_tokens=300, logprobs=0)
    statistics = engine.statistics()
    assert 0 < statistics.accepted_tokens < statistics.drafted_tokens


@pytest.mark.slow
def test_a_model_with_no_attention():
    engine = engine_of(model := hybrid(layers=1))
    assert generate(engine, model, [ids(140)] * 2, max_new_tokens=5, logprobs=0) == [0, 128]


@pytest.mark.slow
@two_devices
@pytest.mark.parametrize(("name", "devices"), [("qwen3.5", 2), ("qwen3.5-moe", 2)])
def test_split_over_devices(name, devices):
    engine = engine_of(model := hybrid(name), tensor_parallel=devices)
    generate(engine, model, [ids(80), ids(80)], max_new_tokens=5, logprobs=0)


@pytest.mark.rotated
@pytest.mark.slow
@runs_attention
def test_on_the_kernels():
    model = hybrid(dtype="float16")
    with pk.use_implementation(KERNEL):
        engine = engine_of(model, cache_tokens=256)
        assert generate(engine, model, [ids(75)] * 2, 0.05, max_new_tokens=3, logprobs=0) == [0, 64]


def test_a_recurrent_draft_model_is_refused():
    with pytest.raises(ValueError, match="cannot take back a wrong guess"):
        Engine(hybrid(), random_llama.numbered_words(48), speculate=hybrid())


@pytest.mark.parametrize("gibibytes", [3, 20, 55])
def test_states_snapshots_and_pages_fit_the_memory(gibibytes, monkeypatch):
    monkeypatch.setattr(capacity, "_free_bytes", lambda _: gibibytes * 2**30)
    model = nnx.eval_shape(lambda: random_llama.build(random_llama.QWEN35_9B))
    sizes = capacity.affordable(capacity.Buckets((8, 32, 64, 128, 256), (2048,)), model, None)
    limits = capacity.limits([model], sizes, None, None)
    [pool] = limits.pools
    states = (limits.rows + limits.snapshots) * limits.slot_bytes
    assert limits.slot_bytes == 24 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)
    assert states + pool.pages * pool.page_bytes <= gibibytes * 2**30 - capacity.step_bytes(
        model, sizes
    )
    assert limits.longest >= 1024 * limits.rows and limits.snapshots >= limits.rows // 2
