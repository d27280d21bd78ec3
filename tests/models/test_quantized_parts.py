"""Quantizing the activations, the cache and the head."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import models
import pallas_kernels as pk
from models.quantization.plan import Plan
from tests.checkpoints import CHECKPOINTS, QUANTIZED, copy_checkpoint, edit_json
from tests.models.test_checkpoints import edit_tensors, prefill_then_decode
from tests.models.test_quantized import logits_of
from tests.support import assert_parity, hopper_only, precise_xla, runs_attention

TOKENS = np.random.default_rng(0).integers(32, size=(8, 12))


def error(logits, exact):
    return float(np.std(logits - exact) / np.std(exact))


def test_the_words_come_in_any_order_and_case():
    assert Plan.parse(" Cache + FP8+head") == Plan("fp8", cache=True, head=True)
    assert Plan.parse("") == Plan.parse(None) == Plan()


@pytest.mark.parametrize(
    ("quantize", "message"),
    [
        ("fp8+int8", "must be one of int8, int4, fp8, not 'fp8.int8'"),
        ("fp8+kv", "join any of activations, cache, head"),
        ("activations", "needs linear layers in fp8, or in int8"),
        ("int4+activations", "needs linear layers in fp8, or in int8"),
    ],
)
def test_what_cannot_be_done_is_refused(quantize, message):
    with pytest.raises(ValueError, match=message):
        models.load(QUANTIZED / "base", quantize=quantize)


@pytest.mark.rotated
@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["gpt2", "qwen3", "phi3", "qwen3-moe"])
@pytest.mark.parametrize(("scheme", "most"), [("int8", 0.05), ("fp8", 0.2)])
def test_activations_are_rounded_from_65_rows_on(scheme, most, name):
    plain, rounding = (
        models.load(CHECKPOINTS / name, "float32", scheme + more) for more in ("", "+activations")
    )
    assert 0 < error(logits_of(rounding, TOKENS), logits_of(plain, TOKENS)) < most
    np.testing.assert_array_equal(logits_of(rounding, TOKENS[:5]), logits_of(plain, TOKENS[:5]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
def test_the_cache_is_fp8(name):
    dense, small = (models.load(CHECKPOINTS / name, "float32", each) for each in (None, "cache"))
    assert {x.dtype for x in jax.tree.leaves(small.new_states(1))} == {jnp.dtype("float8_e4m3fn")}
    with pk.use_implementation("xla"):
        ours, exact = (jax.jit(prefill_then_decode)(each, TOKENS[:2]) for each in (small, dense))
    assert 0 < error(jax.tree.leaves(ours)[-1], jax.tree.leaves(exact)[-1]) < 0.1


@pytest.mark.rotated
@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["gpt2", "gpt2-untied", "gemma2"])
@pytest.mark.parametrize("scheme", ["int4", "fp8"])
def test_a_quantized_head_is_saved_and_opened(scheme, name, tmp_path):
    plain, model = (models.load(CHECKPOINTS / name, "float32", scheme + s) for s in ("", "+head"))
    assert model.lm_head.is_quantized
    logits = logits_of(model, TOKENS)
    assert 0 < error(logits, logits_of(plain, TOKENS)) < 0.2
    models.save(model, tmp_path / "saved")
    np.testing.assert_array_equal(
        logits_of(models.load(tmp_path / "saved", "float32"), TOKENS), logits
    )
    with precise_xla():
        np.testing.assert_allclose(
            model.loss(TOKENS, TOKENS), pk.cross_entropy(logits, TOKENS), 1e-4
        )


def test_a_quantized_checkpoint_takes_the_parts_alone_and_its_cache_scales_are_left_out(tmp_path):
    folder = copy_checkpoint("compressed-int8", tmp_path, QUANTIZED)
    edit_tensors(folder, lambda ts: ts | {"model.layers.0.self_attn.k_scale": np.float32([0.1])})
    scheme = {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(scheme))
    plain, model = (models.load(folder, "float32", each) for each in (None, "activations+head"))
    assert model.lm_head.matrix.bits == 8
    assert 0 < error(logits_of(model, TOKENS), logits_of(plain, TOKENS)) < 0.2


@pytest.mark.rotated
@pytest.mark.slow
@hopper_only
@runs_attention
@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
def test_whole_models_on_the_kernels(name):
    model = models.load(CHECKPOINTS / name, "bfloat16", "fp8+activations+cache+head")
    assert_parity(prefill_then_decode, model, TOKENS)


@pytest.mark.slow
def test_a_checkpoints_scales_keep_large_keys_and_values_from_saturating(tmp_path):
    def with_large_keys(tensors):
        factors = {"k_proj": 4096, "q_proj": 1 / 4096, "v_proj": 1024, "o_proj": 1 / 1024}
        return {k: w * np.float32(factors.get(k.split(".")[-2], 1)) for k, w in tensors.items()}

    def error_of(folder):
        with pk.use_implementation("xla"):
            both = (models.load(folder, "float32", each) for each in ("cache", None))
            return error(*(jax.jit(prefill_then_decode)(each, TOKENS[:2]) for each in both))

    folder = copy_checkpoint("llama3", tmp_path)
    edit_tensors(folder, with_large_keys)
    assert error_of(folder) > 0.3
    scales = {
        f"model.layers.{i}.self_attn.{kind}_scale": np.float32([scale])
        for i in range(2)
        for kind, scale in (("k", 90), ("v", 30))
    }
    edit_tensors(folder, lambda tensors: tensors | scales)
    models.save(models.load(folder, "float32"), tmp_path / "saved")
    assert error_of(tmp_path / "saved") == error_of(folder) < 0.1
