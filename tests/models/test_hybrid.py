"""Qwen3.5, whose layers are mostly recurrent. Its logits are in test_checkpoints.py."""

import string

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import models
from infer import quantize
from models.nn.linear import linears
from tests.checkpoints import CHECKPOINTS, copy_checkpoint, edit_json, with_tokenizer
from tests.infer.engines import exact_arithmetic  # noqa: F401
from tests.models.test_checkpoints import assert_matches_transformers, edit_tensors, expected
from tests.models.test_quantized import logits_of
from tests.train.runs import rows, run


def test_packed_documents_are_each_as_alone():
    model = models.load(CHECKPOINTS / "qwen3.5", "float32")
    tokens, logits = expected(CHECKPOINTS / "qwen3.5")
    ids = np.repeat([[0, 1]], 20, axis=1)
    packed = jax.jit(lambda m: m.logits(m.hidden_states(tokens.reshape(1, 40), segment_ids=ids)))
    np.testing.assert_allclose(packed(model).reshape(logits.shape), logits, atol=1e-4)


@pytest.mark.slow
def test_as_published_with_a_drafting_head_and_no_layer_types(tmp_path):
    def edit(config):
        text = config["text_config"]
        del text["layer_types"]
        text |= {"full_attention_interval": 2, "mtp_num_hidden_layers": 1}

    folder = copy_checkpoint("qwen3.5-multimodal", tmp_path)
    edit_json(folder / "config.json", edit)
    edit_tensors(folder, lambda tensors: tensors | {"mtp.fc.weight": np.ones((16, 32), np.float32)})
    assert_matches_transformers(folder)


def test_the_decay_rates_stay_in_float32():
    mixer = models.load(CHECKPOINTS / "qwen3.5", "bfloat16").layers[0].linear_attn
    assert (mixer.A_log.dtype, mixer.conv1d.weight.dtype) == (jnp.float32, jnp.bfloat16)


def test_an_fp8_checkpoint_whose_gates_are_not_converted(tmp_path):
    def in_fp8(tensors):
        for name in [name for name in tensors if name.endswith(("_proj.weight", "_qkv.weight"))]:
            scales = np.full((1, 1), 2.0**-6, np.float32)
            tensors[f"{name}_scale_inv"] = scales
            tensors[name] = (tensors[name].astype(np.float32) * 64).astype(ml_dtypes.float8_e4m3fn)
        return tensors

    folder = copy_checkpoint("qwen3.5-multimodal", tmp_path)
    edit_tensors(folder, in_fp8)
    method = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=method))
    model, (tokens, logits) = models.load(folder, "float32"), expected(folder)
    assert model.layers[0].linear_attn.in_proj_qkv.is_quantized
    assert 0 < np.abs(logits_of(model, tokens) - logits).mean() < 0.15 * np.abs(logits).mean()


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize("calibrated", [False, True])
def test_quantizing_leaves_the_gates_dense(calibrated, tmp_path):
    (tmp_path / "text.txt").write_text(f"{string.ascii_lowercase} " * 20)
    flags = [f"--model={with_tokenizer('qwen3.5-moe', tmp_path)}", f"--out_dir={tmp_path / 'out'}"]
    flags += [f"--calibration={tmp_path / 'text.txt'}"] * calibrated
    quantize.main([*flags, "--quantize=int8", "--dtype=float32", "--implementation=xla"])
    model = models.load(tmp_path / "out", "float32")
    dense = {name.split(".")[-1] for name, y in linears(model).items() if not y.is_quantized}
    assert dense == {"in_proj_a", "in_proj_b", "shared_expert_gate"}
    tokens, logits = expected(CHECKPOINTS / "qwen3.5-moe")
    assert 0 < np.abs(logits_of(model, tokens) - logits).mean() < 0.2 * np.abs(logits).mean()
    if not calibrated:
        rounded = models.load(CHECKPOINTS / "qwen3.5-moe", "float32", "int8")
        np.testing.assert_array_equal(logits_of(model, tokens), logits_of(rounded, tokens))


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize("start", ["new", "whole", "adapter"])
def test_the_saved_model_is_the_trained_one(start, tmp_path):
    (tmp_path / "text.txt").write_text("abcdefghijklmno " * 100)
    options = {"model.family": "qwen3_5", "model.layers": 4}
    if start != "new":
        base = with_tokenizer("qwen3.5-moe", tmp_path)
        options = {"model.pretrained": base, "lora.rank": 4 * (start == "adapter")}
    options |= {"steps": 10, "validation_batches": 1, "batch_size": 4, "remat": start == "whole"}
    losses = run(tmp_path / "run", options)
    assert losses[-1] < losses[0]
    held_out = np.tile([*range(1, 16), 0], 10)
    windows = np.stack([held_out[i : i + 17] for i in np.linspace(0, 143, 4, dtype=int)])
    loss = models.load(tmp_path / "run" / "model", "float32").loss(windows[:, :-1], windows[:, 1:])
    assert loss == pytest.approx(rows(tmp_path / "run")[-1]["validation_loss"], 1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_types": ["mamba", "full_attention"]}, "full_attention or linear_attention"),
        ({"linear_num_value_heads": 3}, "no multiple of 2 key heads"),
        ({"linear_conv_kernel_dim": 4}, "conv1d.weight"),
    ],
)
def test_bad_configs(changes, message, tmp_path):
    folder = copy_checkpoint("qwen3.5", tmp_path)
    edit_json(folder / "config.json", lambda config: config.update(changes))
    with pytest.raises(ValueError, match=message):
        models.load(folder)
