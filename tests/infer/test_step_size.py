"""The sizes of steps with prompts: those that are compiled, and the one that a load gets."""

from types import SimpleNamespace

import pytest
from flax import nnx

from benchmarks import random_llama
from infer.engine.device import capacity
from infer.engine.limits import Limits, StepCost
from infer.engine.step_size import Load, choose

LLAMA_8B = Limits((), 64, 2**17, 256, (256, 512, 1024, 4096), cost=StepCost(16 * 10**9, 14e9))


def size_for(decoding, prompts, has_queue=False, wave=100):
    return choose(LLAMA_8B, Load(decoding, prompts, 0, has_queue, wave))


def test_short_prompts_ride_along_with_long_answers():
    assert size_for([1000] * 50, [(300, 100)] * 20) == 256


def test_prompts_that_would_hold_back_their_own_answers_take_long_steps():
    assert size_for([200] * 20, [(10_000, 256)] * 20) == 4096


@pytest.mark.parametrize("has_queue", [False, True])
def test_with_nothing_to_decode_steps_are_full(has_queue):
    assert size_for([], [(400, 1)] * 256, has_queue) == 4096


def test_a_lone_arrival_gets_its_first_token_sooner_than_one_of_a_batch():
    load = [1000] * 50, [(4000, 100)]
    assert size_for(*load, wave=1) > size_for(*load, wave=100)


def test_a_step_has_room_beside_the_decoding_rows():
    assert size_for([1000] * 256, [(10, 1)]) > 256


@pytest.mark.parametrize(
    ("sizes", "longest"), [(random_llama.LLAMA_8B, 4096), (random_llama.QWEN3_06B, 8192)]
)
def test_a_larger_model_has_shorter_steps(sizes, longest):
    model = nnx.eval_shape(lambda: random_llama.build(sizes))
    tokens = capacity.buckets(model, SimpleNamespace(platform="gpu")).tokens
    assert tokens[-1] == longest and len(tokens) <= 4


def test_the_default_cache_fills_a_large_gpu():
    model = nnx.eval_shape(lambda: random_llama.build(random_llama.LLAMA_1B))
    memory = {"bytes_limit": 100 * 2**30, "bytes_in_use": 0}
    device = SimpleNamespace(platform="gpu", memory_stats=lambda: memory)
    [pool] = capacity.limits([model], capacity.buckets(model, device), device, None).pools
    assert 0.84 < pool.pages * pool.page_bytes / memory["bytes_limit"] <= 0.9
