"""Models with experts: their layouts, quantizing and training. test_checkpoints.py has more."""

import shutil
import string

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import models
from infer import quantize
from models.nn.experts import stacks
from tests.checkpoints import CHECKPOINTS, copy_checkpoint, edit_json, with_tokenizer
from tests.infer.engines import assert_greedy, exact_arithmetic, small_engine  # noqa: F401
from tests.models.test_checkpoints import edit_tensors, expected
from tests.models.test_quantized import logits_of
from tests.train.runs import rows, run

NAMES = pytest.mark.parametrize(
    "name", ["qwen3-moe", "mixtral", "gpt-oss", "granitemoe", "qwen3.5-moe"]
)


def in_the_other_layout(name, parent):
    """transformers 5's own names, or for gpt-oss MXFP4."""
    folder = with_tokenizer(name, parent)
    shutil.move(folder / "other-layout.safetensors", folder / "model.safetensors")
    if name == "gpt-oss":
        method = {"quantization_config": {"quant_method": "mxfp4"}}
        edit_json(folder / "config.json", lambda config: config.update(method))
    return folder


def assert_same_tensors(ours, theirs):
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (ours, theirs))
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


@pytest.mark.sample(1)
@NAMES
def test_both_layouts_open_and_the_usual_one_is_saved(name, tmp_path):
    model = models.load(other := in_the_other_layout(name, tmp_path), "bfloat16")
    models.save(model, tmp_path / "saved")
    assert_same_tensors(tmp_path / "saved", other if name == "gpt-oss" else CHECKPOINTS / name)
    if name == "gpt-oss":
        assert {each.matrix.bits for each in stacks(model).values()} == {"fp4"}
        tokens, logits = expected(CHECKPOINTS / name)
        packed = models.load(tmp_path / "saved", "float32")
        np.testing.assert_allclose(logits_of(packed, tokens), logits, atol=1e-4)
        models.save(models.load(CHECKPOINTS / name, "bfloat16"), tmp_path / "dense")
        assert_same_tensors(tmp_path / "dense", CHECKPOINTS / name)


def test_a_missing_expert_is_named(tmp_path):
    folder = copy_checkpoint("mixtral", tmp_path)
    edit_tensors(folder, lambda stored: {k: v for k, v in stored.items() if "3.w2" not in k})
    with pytest.raises(ValueError, match=r"lack layers.0.mlp.experts.3.w2.weight and 1 more"):
        models.load(folder)
    edit_json(folder / "config.json", lambda config: config.update(num_experts_per_tok=5))
    with pytest.raises(ValueError, match="num_experts_per_tok must be at most 4"):
        models.load(folder)


@pytest.mark.slow
def test_the_engine_serves_them(tmp_path):
    folder, prompts = in_the_other_layout("gpt-oss", tmp_path), [[1, 2, 3], [*range(27)] * 2]
    results = small_engine(folder).generate(prompts, max_new_tokens=6, ignore_eos=True)
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(folder, prompt, result)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "scheme"), [("mixtral", "int4"), ("gpt-oss", "fp8")])
def test_quantized_as_it_loads_or_into_a_folder(name, scheme, tmp_path):
    folder, (tokens, _) = with_tokenizer(name, tmp_path), expected(CHECKPOINTS / name)
    quantize.main([f"--model={folder}", f"--out_dir={tmp_path / 'out'}", f"--quantize={scheme}"])
    stored, rounded = (
        models.load(tmp_path / "out", "float32"),
        models.load(folder, "float32", scheme),
    )
    assert all(each.matrix.bits in (4, "fp8") for each in stacks(stored).values())
    np.testing.assert_array_equal(logits_of(stored, tokens), logits_of(rounded, tokens))


@pytest.mark.slow
def test_calibrated_with_zero_points(tmp_path):
    (tmp_path / "text.txt").write_text(f"{string.ascii_lowercase} " * 20)
    flags = [f"--model={with_tokenizer('granitemoe', tmp_path)}", f"--out_dir={tmp_path / 'out'}"]
    flags += [f"--calibration={tmp_path / 'text.txt'}", "--zero_points=true", "--dtype=float32"]
    quantize.main([*flags, "--quantize=int8", "--implementation=xla"])
    tokens, logits = expected(CHECKPOINTS / "granitemoe")
    errors = logits_of(models.load(tmp_path / "out", "float32"), tokens) - logits
    assert 0 < np.abs(errors).mean() < 0.03 * np.abs(logits).mean()


@pytest.mark.rotated
@pytest.mark.slow
def test_balancing_evens_out_the_load(tmp_path):
    options = {"model.family": "llama", "model.experts": 4, "steps": 40, "remat": True}
    for name, weight in ("free", 0), ("balanced", 1):
        losses = run(tmp_path / name, options | {"model.balancing": weight})
        assert losses[-1] < 0.7 * losses[0]
    free, balanced = (rows(tmp_path / name)[-1] for name in ("free", "balanced"))
    assert 1 <= balanced["validation_expert_load_max"] < free["validation_expert_load_max"]
    assert balanced["expert_load_min"] <= 1 == pytest.approx(balanced["balancing_loss"], abs=0.05)
    assert len(stacks(models.load(tmp_path / "balanced" / "model"))) == 2


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize(("name", "rank"), [("granitemoe", 0), ("gpt-oss", 4)])
def test_fine_tuning_saves_what_it_trained(name, rank, tmp_path):
    (tmp_path / "text.txt").write_text("abcdefghijklmno " * 100)
    options = {"model.pretrained": in_the_other_layout(name, tmp_path), "lora.rank": rank}
    losses = run(tmp_path / "run", options | {"validation_batches": 1, "batch_size": 4})
    assert losses[-1] < losses[0]
    held_out = np.tile([*range(1, 16), 0], 10)
    windows = np.stack([held_out[i : i + 17] for i in np.linspace(0, 143, 4, dtype=int)])
    loss = models.load(tmp_path / "run" / "model", "float32").loss(windows[:, :-1], windows[:, 1:])
    assert loss == pytest.approx(rows(tmp_path / "run")[-1]["validation_loss"], 1e-4)
