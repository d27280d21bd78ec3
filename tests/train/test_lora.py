import json
import shutil
import string

import jax
import numpy as np
import pytest

import models
import pallas_kernels as pk
from infer import Engine, perplexity
from models.checkpoint.read import named_parameters
from models.nn.linear import linears
from tests.checkpoints import CHECKPOINTS, QUANTIZED, with_tokenizer
from tests.models.test_checkpoints import edit_tensors, expected
from tests.models.test_quantized import logits_of
from tests.support import assert_parity, unpacks_in_registers
from tests.train.runs import finish, losses, on_cpu, run, start
from train.language.lora import Lora


def options(tmp_path, name="base", within=QUANTIZED, **others):
    (tmp_path / "text.txt").write_text(f"{string.ascii_lowercase} " * 100)
    base = with_tokenizer(name, tmp_path, within)
    return {"model.pretrained": base, "lora.rank": 4, "optimizer.learning_rate": 0.02} | others


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "within", "quantize"),
    [("base", QUANTIZED, ""), ("gptq-desc-act", QUANTIZED, ""), ("gpt2", CHECKPOINTS, "int4")],
)
def test_the_saved_adapter_is_the_trained_one(name, within, quantize, tmp_path, capsys):
    settings = options(tmp_path, name, within, steps=40, sample_tokens=5)
    history = run(tmp_path / "run", settings | {"model.quantize": quantize})
    assert history[-1] < history[0] - 1
    folder = tmp_path / "run" / "model"
    assert not (folder / "model.safetensors").exists()
    capsys.readouterr()
    exact = "--dtype=float32", "--implementation=xla"
    perplexity.main([f"--model={folder}", f"--text={tmp_path / 'text.txt'}", "--window=17", *exact])
    assert np.log(float(capsys.readouterr().out)) == pytest.approx(history[-1], abs=0.15)


@pytest.mark.slow
def test_targets_and_alpha(tmp_path):
    run(tmp_path / "run", options(tmp_path) | {"lora.targets": "Q_proj, v_proj", "lora.alpha": 3})
    folder = tmp_path / "run" / "model"
    config = json.loads((folder / "adapter_config.json").read_text())
    assert (config["target_modules"], config["lora_alpha"]) == (["q_proj", "v_proj"], 3)
    tuned, base = (named_parameters(models.load(each)) for each in (folder, tmp_path / "base"))
    changed = {name.split(".")[-2] for name in base if (tuned[name][...] != base[name][...]).any()}
    assert changed == {"q_proj", "v_proj"}
    assert Engine.load(tmp_path / "base", adapter=folder).generate("ab", max_new_tokens=2)


@pytest.mark.rotated
@pytest.mark.slow
@on_cpu
def test_resuming_and_sharding_change_nothing(tmp_path):
    settings = options(tmp_path) | {"model.quantize": "int4", "optimizer.decay_steps": 6}
    whole = run(tmp_path / "whole", settings)
    finish(start(tmp_path / "split", settings | {"steps": 3, "fsdp": True}, devices=2))
    run(tmp_path / "split", settings | {"resume": True})
    np.testing.assert_allclose(losses(tmp_path / "split"), whole, rtol=1e-4)
    with pytest.raises(SystemExit, match=r"model\.quantize was 'int4'"):
        run(tmp_path / "split", settings | {"resume": True, "model.quantize": "int8"})


@pytest.mark.slow
def test_the_base_cannot_change_or_be_replaced(tmp_path):
    settings, base = options(tmp_path, steps=1), tmp_path / "base"
    run(tmp_path / "run", settings)
    edit_tensors(base, lambda tensors: {name: -tensor for name, tensor in tensors.items()})
    with pytest.raises(SystemExit, match=r"model\.pretrained was 'weights of checksum"):
        run(tmp_path / "run", settings | {"resume": True})
    inside = shutil.copytree(base, tmp_path / "other" / "model")
    with pytest.raises(SystemExit, match="would replace its base"):
        run(inside.parent, settings | {"overwrite": True, "model.pretrained": inside})


def test_an_adapter_saved_in_format_1_opens():
    """Its logits are from PEFT, which read this very folder."""
    tokens, logits = expected(QUANTIZED / "format-1-lora")
    model = models.load(QUANTIZED / "base", "float32", adapter=QUANTIZED / "format-1-lora")
    np.testing.assert_allclose(logits_of(model, tokens), logits, atol=1e-4)


@pytest.mark.rotated
@pytest.mark.slow
@unpacks_in_registers
def test_an_adapted_layers_gradients_on_the_kernels():
    model = models.load(QUANTIZED / "base", "bfloat16", "int4", adapter=QUANTIZED / "lora")

    def gradients(mlp, x):
        def total(a, x):
            layer = jax.tree.map(lambda leaf: leaf, mlp.gate_proj)
            layer.lora_A.set_value(a)
            return layer(x, "silu").astype("float32").sum()

        return jax.grad(total, (0, 1))(mlp.gate_proj.lora_A[...], x)

    with pk.explain() as choices:
        assert_parity(gradients, model.layers[0].mlp, model.embed_tokens.weight[...])
    assert "quant_matmul" in {choice.op for choice in choices}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lora.targets": "qkv"}, "the model has no qkv, only down_proj, "),
        ({"model.pretrained": ""}, r"lora\.rank needs model\.pretrained"),
        ({"lora.rank": 0, "model.quantize": "int4"}, r"model\.quantize needs lora\.rank"),
        ({"lora.rank": 0}, r"is quantized, so it needs lora\.rank"),
        ({"model.quantize": "int8"}, "quantized already"),
        ({"model.fp8": True}, "needs weights that are not quantized"),
        ({"lora.dropout": 1}, r"lora\.dropout"),
        ({"lora.rank": -1}, r"lora\.rank"),
    ],
)
def test_bad_settings(change, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        run(tmp_path / "run", options(tmp_path, "awq") | change)


def test_the_adapters_drop_their_inputs_independently():
    model, ones = models.load(QUANTIZED / "base", "float32"), np.ones((8, 512, 64), np.float32)
    Lora(4, dropout=0.25).drop_inputs(model, jax.random.key(0))
    first, second, *_ = (np.asarray(y.lora_dropout(ones)) for y in linears(model).values())
    assert first.mean() == pytest.approx(1, abs=0.01)
    for other in second, np.roll(first, 1, axis=1), np.roll(first, 1, axis=2):
        assert ((first == 0) & (other == 0)).mean() == pytest.approx(0.25**2, abs=0.003)
