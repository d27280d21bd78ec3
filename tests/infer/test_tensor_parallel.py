"""A model that is split over simulated devices, against the same one on a single device."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import models
from benchmarks.random_llama import numbered_words
from infer import Engine, generate
from infer.engine.device import capacity
from infer.engine.device.programs import Shape
from models.nn.experts import stacks
from models.nn.layers import Init
from models.nn.linear import linears
from models.nn.mlp import MLPSpec
from models.quantization.scheme import Scheme
from tests.checkpoints import CHECKPOINTS, QUANTIZED, with_tokenizer
from tests.infer.engines import BUCKETS, exact_arithmetic, ids, small_engine  # noqa: F401

pytestmark = pytest.mark.skipif(jax.local_device_count() < 4, reason="needs four devices")
VOCABULARY = 47


@pytest.fixture(autouse=True)
def few_buckets(monkeypatch):
    monkeypatch.setattr(capacity, "buckets", lambda *_: BUCKETS)


def widened(family, kv_heads=4, scheme=None, seed=0, heads=8):
    """Two layers, with an MLP and a vocabulary that four devices cannot share evenly."""
    small = models.load(CHECKPOINTS / family, "float32")
    sizes = {"heads": heads, "kv_heads": kv_heads}
    if family == "gpt2":
        sizes = {"heads": heads, "kv_heads": heads, "head_dim": 32 // heads}
    layers = tuple(
        dataclasses.replace(
            layer,
            mixer=dataclasses.replace(layer.mixer, **sizes),
            mlp=dataclasses.replace(layer.mlp, width=200 if type(layer.mlp) is MLPSpec else 104),
        )
        for layer in small.config.layers[-2:]
    )
    config = dataclasses.replace(
        small.config, width=32, vocabulary=VOCABULARY, context=64, layers=layers
    )
    random = np.random.default_rng(seed)
    outline = nnx.eval_shape(lambda: type(small)(config, Init(jnp.float32, nnx.Rngs(0))))
    model = jax.tree.map(lambda w: jnp.asarray(random.normal(0, 0.3, w.shape), w.dtype), outline)
    for name, layer in (linears(model) | stacks(model)).items() if scheme else ():
        scheme.apply(name, layer, layer.matrix, jnp.float32)
    return model


def engine_of(model, count=1, **options):
    return Engine(
        model, numbered_words(VOCABULARY), cache_tokens=512, tensor_parallel=count, **options
    )


def assert_alike(engine, alone, **options):
    options = {"max_new_tokens": 5, "prompt_logprobs": True, "ignore_eos": True} | options
    results = (each.generate([ids(11), ids(3, 1)], **options) for each in (engine, alone))
    for ours, theirs in zip(*results, strict=True):
        assert ours.token_ids == theirs.token_ids
        np.testing.assert_allclose(ours.prompt_logprobs, theirs.prompt_logprobs, atol=2e-4)


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kv_heads", "count", "scheme"),
    [
        ("llama-biased-sharded", 4, 2, None),
        ("gpt2", 0, 4, None),
        ("phi3", 2, 4, None),
        ("gemma3", 1, 2, None),
        ("gpt-oss", 2, 4, None),
        ("granitemoe", 4, 4, Scheme("int8")),
        ("qwen3-moe", 4, 4, Scheme("int4", 64)),
        ("llama3", 8, 4, Scheme("int4", 128, symmetric=False)),
        ("phi3", 4, 2, Scheme("fp8")),
    ],
    ids=str,
)
def test_each_family_gives_what_one_device_does(family, kv_heads, count, scheme):
    model = widened(family, kv_heads, scheme)
    assert_alike(engine_of(model, count), engine_of(model))


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "within", "options"),
    [
        ("gpt2-untied", CHECKPOINTS, {}),
        ("mixtral", CHECKPOINTS, {"quantize": "int8"}),
        ("awq", QUANTIZED, {"adapter": QUANTIZED / "lora"}),
        ("base", QUANTIZED, {"adapter": QUANTIZED / "lora"}),
        ("base", QUANTIZED, {"quantize": "int4"}),
        ("gpt2", CHECKPOINTS, {"quantize": "int8+cache+head"}),
    ],
)
def test_loading_puts_only_shares_on_the_devices(name, within, options, tmp_path):
    folder = with_tokenizer(name, tmp_path, within)
    engine = small_engine(folder, tensor_parallel=2, **options)
    assert_alike(engine, small_engine(folder, **options))
    runner = engine._loop.runner
    for array in jax.tree.leaves((runner._weights, runner._cache)):
        assert [2 * len(each.data) for each in array.addressable_shards] == [len(array)] * 2


@pytest.mark.slow
def test_sampling_speculation_and_new_weights():
    model, other = widened("llama3"), widened("llama3", seed=1)
    engine = engine_of(model, 4, speculate=other)
    options = {"temperature": 0.9, "top_p": 0.8, "seed": 0}
    assert_alike(engine, alone := engine_of(model), **options)
    assert_alike(engine, alone, repetition_penalty=1.3, **options)
    engine.update_weights(other)
    assert_alike(engine, engine_of(other))


def test_a_layer_has_two_all_reduces_and_only_logits_are_gathered():
    runner = engine_of(widened("qwen3-moe"), 4)._loop.runner
    text = runner._lower(Shape(4)).compile().as_text()
    found = re.findall(r"= (\S+?)\{\S* (all-\w+|collective-\w+|reduce-scatter)\(", text)
    assert sorted(kind for _, kind in found) == ["all-gather"] + ["all-reduce"] * (1 + 2 * 2)
    assert re.fullmatch(r"f32\[(1,)?4,48\]", dict(map(reversed, found))["all-gather"])


def test_what_cannot_be_split_is_refused(tmp_path):
    with pytest.raises(ValueError, match="6 heads over 3 KV heads; these can: 1, 3, 6"):
        engine_of(widened("llama3", 3, heads=6), 2)
    with pytest.raises(ValueError, match="QK-norm that covers all heads"):
        engine_of(widened("olmo2"), 2)
    with pytest.raises(ValueError, match="16 inputs, and quantized groups need a multiple of 32"):
        engine_of(widened("mistral", scheme=Scheme("int4", 32)), 4)
    with pytest.raises(ValueError, match="desc_act"):
        small_engine(with_tokenizer("gptq-desc-act", tmp_path, QUANTIZED), tensor_parallel=2)
    for count, message in (0, "positive integer"), (99, "this host has only"):
        with pytest.raises(SystemExit, match=message):
            generate.main(["--model", str(tmp_path), "--tensor_parallel", str(count)])
