"""Layers that declare their state: freed windows, the pools' sizes, and a mixer of a user's own."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import models
import pallas_kernels as pk
from benchmarks import random_llama
from infer import Engine
from infer.engine.device import capacity
from models.nn.layers import Init
from models.nn.linear import Linear
from models.nn.mlp import MLPSpec
from models.nn.split import AxisRun, TensorSplit
from models.text.config import DecoderConfig, LayerSpec
from models.text.llama import Llama
from models.text.mixers.attention import AttentionSpec
from models.text.rope import RopeConfig
from models.text.state import Paged
from pallas_kernels.presets import MODELS
from tests.checkpoints import CHECKPOINTS
from tests.infer.engines import BUCKETS, exact_arithmetic, ids  # noqa: F401
from tests.support import KERNEL, runs_attention, two_devices

CONTEXT = 512
WINDOWED = [
    *("gemma2", "gpt-oss", "ministral", "mistral", "gemma3"),
    *("mixtral", "phi3", "qwen2", "qwen3-moe", "smollm3"),
]


@pytest.fixture(autouse=True)
def few_buckets(monkeypatch):
    monkeypatch.setattr(capacity, "buckets", lambda *_: BUCKETS)


def with_windows(name, window, dtype="float32"):
    """A family's tiny checkpoint with a longer context. Its windows get this size."""
    small = models.load(CHECKPOINTS / name, dtype)
    layers = tuple(
        dataclasses.replace(each, mixer=dataclasses.replace(each.mixer, window=window))
        if each.mixer.window
        else each
        for each in small.config.layers
    )
    config = dataclasses.replace(small.config, context=CONTEXT, layers=layers)
    outline = nnx.eval_shape(lambda: Llama(config, Init(jnp.float32, nnx.Rngs(0))))
    return jax.tree.unflatten(jax.tree.structure(outline), jax.tree.leaves(small))


def engine_of(model, **options):
    """Its cache starts as NaN, which must never reach a result."""
    engine = Engine(model, random_llama.numbered_words(model.vocabulary), **options)
    runner = engine._loop.runner
    runner._allocate()
    runner._cache = jax.tree.map(lambda pages: pages * np.nan, runner._cache)
    return engine


def assert_plain_logprobs(model, prompt, result, atol=2e-4):
    tokens = [*prompt, *result.token_ids]
    with pk.use_implementation("xla"):
        logits = jax.jit(Llama.__call__)(model, np.pad(tokens, (0, CONTEXT - len(tokens)))[None])
    table = np.asarray(jax.nn.log_softmax(logits[0]))[len(prompt) - 1 : len(tokens) - 1]
    chosen = table[np.arange(len(table)), result.token_ids]
    np.testing.assert_allclose(chosen, table.max(axis=1), atol=atol)
    if result.logprobs:
        np.testing.assert_allclose(result.logprobs, chosen, atol=atol)


def run(engine, prompt, **options):
    """Returns the result, the tokens that were computed, and the most pages that were held."""
    [[state]] = engine.prepare([prompt], ignore_eos=True, **options)
    packer, computed, held = engine._loop.runner.packer, [], []

    def record(step, *others, pack=packer.pack):
        computed.extend(span.size for span in step.spans)
        held.append(engine.statistics().cache_pages_used)
        return pack(step, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packer, "pack", record)
        [result] = engine.completions([state])
    return result, sum(computed), max(held)


@pytest.mark.slow
@pytest.mark.rotated
@pytest.mark.parametrize("name", WINDOWED)
def test_pages_behind_a_window_are_freed_and_a_later_turn_still_hits(name):
    model = with_windows(name, 70)
    engine, prompt = engine_of(model, cache_tokens=1024), ids(330)
    result, _, held = run(engine, prompt, max_new_tokens=60)
    assert_plain_logprobs(model, prompt, result)
    full_pools = sum(spec.window is None for spec in model.config.paged_specs)
    assert held <= 7 * full_pools + 4 < 7 * len(model.config.paged_specs)

    prompt += [*result.token_ids, 1, 2]
    result, computed, _ = run(engine, prompt, max_new_tokens=3, logprobs=0)
    assert computed == len(prompt) - 6 * 64 + 2
    assert_plain_logprobs(model, prompt, result)


@pytest.mark.slow
def test_with_windows_in_all_layers_a_prompt_may_be_longer_than_the_cache():
    model = with_windows("mistral", 20)
    engine, prompts = engine_of(model, cache_tokens=128), [ids(400), ids(150, 1)]
    assert engine.longest_sequence == CONTEXT
    results = engine.generate(prompts, max_new_tokens=70, ignore_eos=True)
    for prompt, result in zip(prompts, results, strict=True):
        assert len(result.token_ids) == 70
        assert_plain_logprobs(model, prompt, result)
    with pytest.raises(ValueError, match="needs a cache of 128 tokens, but it holds 64"):
        engine_of(model, cache_tokens=64).stream(ids(400))


@pytest.mark.rotated
@pytest.mark.slow
@runs_attention
def test_freed_windows_on_the_kernels():
    model = with_windows("mistral", 20, "float16")
    with pk.use_implementation(KERNEL):
        result, *_ = run(engine_of(model, cache_tokens=128), ids(135), max_new_tokens=2, logprobs=0)
    assert_plain_logprobs(model, ids(135), result, atol=0.05)


@pytest.mark.parametrize("gibibytes", [0.25, 3, 20, 100])
def test_the_default_pools_fit_the_memory_and_take_no_shorter_sequence(gibibytes, monkeypatch):
    monkeypatch.setattr(capacity, "_budget", lambda *_: int(gibibytes * 2**30))
    model = nnx.eval_shape(lambda: random_llama.build(MODELS["gemma-3-4b"]))
    limits = capacity.limits(
        [model], capacity.Buckets((256,), (2048,)), jax.devices("cpu")[0], None
    )
    windowed, full = limits.pools
    assert sum(pool.pages * pool.page_bytes for pool in limits.pools) <= gibibytes * 2**30
    assert (windowed.page_bytes, full.page_bytes) == (29 * 2**18, 5 * 2**18)
    assert limits.longest >= min(0.87 * gibibytes * 2**30 / (34 * 4096), 256 * 2048)
    assert windowed.pages <= min(full.pages, 256 * 18 + 32)


@dataclasses.dataclass(frozen=True)
class AverageSpec:
    """A mixer that nothing else knows of: it averages a projection over a window."""

    heads: int
    name, rope = "average", None

    @property
    def state(self):
        return Paged(((self.heads, 8),) * 2, window=9)

    def build(self, width, init):
        return Average(self, width, init)

    def share(self, devices):
        return AverageSpec(self.heads // devices)

    def flops_per_token(self, context):
        return 2 * 9 * 8 * self.heads


class Average(nnx.Module):
    def __init__(self, spec, width, init):
        heads = AxisRun("heads", spec.heads, 8)
        self.spec = spec
        self.first = Linear(width, heads.size, init, split=TensorSplit.outputs(heads))
        self.last = Linear(heads.size, width, init, split=TensorSplit.inputs(heads))

    def __call__(self, x, branch, step, state):
        v = self.first(x, norm=branch.input_norm).reshape(*x.shape[:2], self.spec.heads, 8)
        mean, state = step.layout.attend((0 * v, v, v), self.spec.state, state, step.dropout)
        return branch.end(self.last, mean.reshape(*x.shape[:2], -1), x), state


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=two_devices)])
def test_a_new_mixer_beside_attention_of_two_sizes(devices):
    mixers = AttentionSpec(4, 2, 8, RopeConfig(8)), AverageSpec(2), AttentionSpec(2, 1, 16)
    config = DecoderConfig(32, CONTEXT, 16, tuple(LayerSpec(each, MLPSpec(32)) for each in mixers))
    outline = nnx.eval_shape(lambda: Llama(config, Init(jnp.float32, nnx.Rngs(0))))
    random = np.random.default_rng(0)
    model = jax.tree.map(lambda w: jnp.asarray(random.normal(0, 0.4, w.shape), w.dtype), outline)
    engine = engine_of(model, cache_tokens=256, tensor_parallel=devices)
    result, *_ = run(engine, ids(140), max_new_tokens=4)
    assert_plain_logprobs(model, ids(140), result)
