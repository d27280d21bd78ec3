"""What a user does with a loaded model: its public methods, and `models.save`."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import models
from tests.checkpoints import CHECKPOINTS, FIXTURES, QUANTIZED, with_chat
from tests.models.test_checkpoints import expected
from tests.models.test_quantized import logits_of
from tests.support import precise_xla

TOKENS = np.arange(12).reshape(2, 6)


@pytest.mark.parametrize(
    "name", ["granite", "gemma2", pytest.param("gpt2", marks=pytest.mark.slow)]
)
def test_hidden_states_logits_and_loss_agree_with_transformers(name):
    model, (tokens, logits) = (
        models.load(CHECKPOINTS / name, "float32"),
        expected(CHECKPOINTS / name),
    )
    labels = np.roll(tokens, -1, axis=1)
    labels[:, -1] = -100

    @jax.jit
    def run(model):
        return model.logits(model.hidden_states(tokens)[:, -1]), model.loss(tokens, labels)

    with precise_xla():
        last, loss = run(model)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
    np.testing.assert_allclose(last, logits[:, -1], atol=1e-4)
    np.testing.assert_allclose(loss, losses.mean(), atol=1e-4)


@pytest.mark.parametrize("name", ["llama3", "qwen2", "gpt2-untied"])
def test_a_changed_model_is_saved_in_the_layout_of_transformers(name, tmp_path):
    source, out = with_chat(name, tmp_path), tmp_path / "new" / "saved"
    model = jax.tree.map(lambda w: w * 2, models.load(source, "float32"))
    models.save(model, out)
    before, after = (load_file(folder / "model.safetensors") for folder in (source, out))
    assert before.keys() == after.keys()
    for key, tensor in before.items():
        np.testing.assert_array_equal(after[key], tensor.astype(np.float32) * 2)
    old, new = (json.loads((folder / "config.json").read_text()) for folder in (source, out))
    assert new | {"dtype": old["dtype"]} == new | old
    for file in "tokenizer.json", "tokenizer_config.json", "chat_template.jinja":
        assert (out / file).read_bytes() == (source / file).read_bytes()


@pytest.mark.parametrize("name", ["gemma3-multimodal", "olmo2", "phi3"])
def test_saving_undoes_what_loading_did(name, tmp_path):
    models.save(models.load(CHECKPOINTS / name, "bfloat16"), tmp_path)
    before, after = (load_file(f / "model.safetensors") for f in (CHECKPOINTS / name, tmp_path))
    np.testing.assert_equal(after, before)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("base", {"quantize": "int4"}),
        ("base", {"quantize": "fp8"}),
        ("awq", {}),
        ("base", {"adapter": QUANTIZED / "lora"}),
    ],
)
def test_quantized_and_adapted_models_load_back_the_same(source, options, tmp_path):
    model = models.load(QUANTIZED / source, "float32", **options)
    models.save(model, tmp_path / "saved")
    again = models.load(tmp_path / "saved", "float32")
    np.testing.assert_array_equal(logits_of(again, TOKENS), logits_of(model, TOKENS))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (QUANTIZED / "gptq-desc-act", {}, "desc_act"),
        (QUANTIZED / "base", {"quantize": "int8", "adapter": QUANTIZED / "lora"}, "an adapter"),
        (FIXTURES / "vision" / "basic", {}, "takes a language model"),
    ],
)
def test_what_cannot_be_saved_leaves_no_folder(source, options, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        models.save(models.load(source, jnp.float32, **options), tmp_path / "saved")
    assert not list(tmp_path.iterdir())


def test_saving_replaces_nothing(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises((OSError, ValueError), match="another folder"):
        models.save(models.load(CHECKPOINTS / "gpt2"), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
