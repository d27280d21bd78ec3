import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import models
from configs.parse import parse
from infer import Engine
from tests.checkpoints import CHECKPOINTS, edit_json, with_chat
from tests.support import KERNEL, ON_GPU, full, runs_attention
from tests.train.runs import ROOT, TEXT, rows, run
from train import nanogpt
from train.trainer.optimizer import learning_rate

PRESETS = [file.stem for file in (ROOT / "configs" / "nanogpt").iterdir()]


@pytest.mark.sample(1)
@pytest.mark.filterwarnings("ignore::pallas_kernels.FallbackWarning")  # float32, on a GPU.
@pytest.mark.parametrize(
    ("family", "optimizer", "rate"), [("gpt2", "adamw", 0.01), ("Llama", "SGD", 0.2)]
)
def test_it_learns_and_its_model_generates(family, optimizer, rate, tmp_path, capsys):
    options = {"model.family": family, "optimizer.name": optimizer, "optimizer.learning_rate": rate}
    losses = run(tmp_path / "run", options | {"steps": 60, "sample_tokens": 20, "peak_tflops": 1})
    assert losses[0] == pytest.approx(np.log(len(set(TEXT))), abs=0.1)
    assert losses[-1] < 0.6 * losses[0]
    assert len(capsys.readouterr().out) == 8 + 20 + 1
    assert (tmp_path / "run" / "loss.png").read_bytes().startswith(b"\x89PNG")
    last = rows(tmp_path / "run")[-1]
    assert last["step"] == 60 and last["tokens_per_second"] > 0 and last["mfu"] >= 0

    # The exported weights give the loss that was logged.
    engine = Engine.load(tmp_path / "run" / "model", "float32")
    held_out = np.array(engine.tokenizer.backend.encode(TEXT[int(0.9 * len(TEXT)) :]).ids)
    windows = np.stack(
        [held_out[i : i + 17] for i in np.linspace(0, len(held_out) - 17, 16, dtype=int)]
    )
    model = models.load(tmp_path / "run" / "model", "float32")
    assert model.loss(windows[:, :-1], windows[:, 1:]) == pytest.approx(
        last["validation_loss"], 2e-3
    )
    with pytest.raises(ValueError, match=r"has never seen 'é' \(U\+00E9\)"):
        engine.generate("1 and é")


@pytest.mark.slow
def test_fine_tuning_keeps_the_names_the_tokenizer_and_the_best_weights(tmp_path):
    source, model = with_chat("llama3", tmp_path), tmp_path / "run" / "model"
    (tmp_path / "text.txt").write_text("ab " * 300 + "xyz" * 30)  # Learning hurts in validation.
    options = {"model.pretrained": source, "keep": "best", "validate_every": 1, "steps": 1}
    run(tmp_path / "run", options)
    best = (model / "model.safetensors").read_bytes()
    run(tmp_path / "run", options | {"resume": True, "steps": 4})
    first, *later = (row["validation_loss"] for row in rows(tmp_path / "run"))
    assert first < min(later)
    assert (model / "model.safetensors").read_bytes() == best

    before, after = (safetensors.numpy.load_file(f / "model.safetensors") for f in (source, model))
    assert before.keys() == after.keys()
    assert all(0 < np.abs(np.float32(before[name]) - after[name]).max() < 0.01 for name in before)
    original, tuned = (Engine.load(folder).tokenizer for folder in (source, model))
    assert dataclasses.replace(tuned, backend=original.backend) == original


def test_a_model_from_a_later_release_is_refused(tmp_path):
    folder = shutil.copytree(CHECKPOINTS / "gpt2", tmp_path / "model")
    edit_json(folder / "config.json", lambda config: config.update(pallas_kernels_format=2))
    with pytest.raises(ValueError, match="it has format 2"):
        models.load(folder)


@pytest.mark.rotated
@pytest.mark.slow
@runs_attention
@pytest.mark.parametrize("family", ["gpt2", full("llama")])
def test_the_kernels_train_as_xla_does(family, tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda: jax.local_devices()[:1])
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    options = {"model.family": family, "model.heads": 1, "model.dropout": 0.1, "dtype": "bfloat16"}
    options |= {"steps": 2, "batch_size": 1, "validation_batches": 1}
    if ON_GPU:
        options |= {"steps": 10, "batch_size": 8, "accumulation": 2, "remat": True}
    kernels = run(tmp_path / "kernels", options | {"implementation": KERNEL})
    assert kernels == pytest.approx(run(tmp_path / "xla", options), 0.01)


@pytest.mark.parametrize("name", PRESETS)
def test_presets(name):
    command = parse(nanogpt.Command, "nanogpt", ["--model.dropout", "0.3", "--config", name])
    command.check()
    assert (command.out_dir, command.model.dropout) == (f"runs/{name}", 0.3)


def test_the_schedule():
    command = parse(nanogpt.Command, "nanogpt", ["--config", "shakespeare_char"])
    rates = [learning_rate(command, step) for step in (0, 100, 2550, 5000, 9000)]
    np.testing.assert_allclose(rates, [1e-3 / 101, 1e-3, 5.5e-4, 1e-4, 1e-4], 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be at least 1"),
        ({"model.dropout": 1}, "model.dropout must be at least 0 and below 1"),
        ({"optimizer.learning_rate": ".nan"}, "optimizer.learning_rate must be"),
        ({"optimizer.name": "lion"}, "one of adamw, sgd"),
        ({"model.heads": 5}, "32 is no multiple of model.heads 5"),
        ({"model.depth": 5}, "model.depth"),
        ({"model": "gpt2"}, "model is a section; give model.pretrained, model.family"),
        ({"dtype": "float16"}, "one of auto, bfloat16, float32"),
        ({"accumulation": 3}, "batch_size 8 must be a multiple of accumulation 3"),
        ({"model.context": 4000}, "validation data has 779 tokens"),
        ({"data.path": "absent.txt"}, "absent.txt does not exist"),
        ({"resume": True}, "holds no run to resume"),
    ],
    ids=json.dumps,
)
def test_bad_settings(options, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        run(tmp_path / "run", options)
    assert not list(tmp_path.glob("run/*"))
