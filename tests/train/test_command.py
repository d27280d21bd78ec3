import dataclasses
import functools
import json
import os
import shutil

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy

import models
from configs.parse import parse
from infer import Engine
from infer.text.tokenizer import Tokenizer
from tests.checkpoints import CHECKPOINTS, edit_json, with_chat
from tests.support import KERNEL, ON_GPU, full, runs_attention
from tests.train.runs import ROOT, TEXT, rows, run
from train import command, nanogpt
from train.trainer import devices, optimizer
from train.trainer.optimizer import learning_rate
from train.trainer.settings import Hosts

PRESETS = [file.stem for file in (ROOT / "configs" / "nanogpt").iterdir()]


@pytest.mark.slow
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
    needed = ["--reward=exact", "--model.context=1024"] if name == "grpo" else []
    command = parse(nanogpt.Command, "nanogpt", ["--model.dropout=0.3", "--config", name, *needed])
    command.check()
    assert (command.out_dir, command.model.dropout) == (f"runs/{name}", 0.3)


def of_preset(name):
    return parse(nanogpt.Command, "nanogpt", ["--config", name])


def settled(*flags):
    return command._settled(nanogpt.Command, "nanogpt", flags)


def test_fine_tuning_has_its_own_defaults(tmp_path):
    preset = of_preset("finetune")
    (tmp_path / "mine.yaml").write_text("model: {pretrained: a}")
    for flag in "--model.pretrained=a", f"--config={tmp_path / 'mine.yaml'}":
        ours = settled(flag)
        assert (ours.optimizer, ours.steps, ours.keep) == (preset.optimizer, 200, "best")
    adapting = settled("--model.pretrained=a", "--lora.rank=8")
    assert adapting.optimizer == of_preset("qlora").optimizer
    (chats := tmp_path / "chats.jsonl").write_text('{"prompt": "a", "completion": "b"}')
    chatting = settled(f"--model.pretrained={CHECKPOINTS / 'llama3'}", f"--data.path={chats}")
    assert (chatting.epochs, chatting.model.context) == (3, 64)
    given = settled("--model.pretrained=a", "--optimizer.learning_rate=3e-3")
    assert given.optimizer.learning_rate == settled().optimizer.learning_rate == 3e-3


def test_a_resumed_run_keeps_its_settings_under_a_config(tmp_path):
    (tmp_path / "run.yaml").write_text("epochs: 2\nseed: 5\noptimizer: {learning_rate: 0.003}")
    (tmp_path / "mine.yaml").write_text("steps: 9\nmodel: {pretrained: a}")
    ours = settled(f"--out_dir={tmp_path}", "--resume", f"--config={tmp_path / 'mine.yaml'}")
    assert (ours.steps, ours.epochs, ours.seed, ours.optimizer.learning_rate) == (9, None, 5, 3e-3)


def test_settings_that_have_no_effect_are_named():
    flags = "--model.pretrained=a", "--model.width=64", "--data.bits=32", "--optimizer.beta2=0.9"
    assert settled(*flags).unused() == ["model.width", "data.bits"]
    assert [name for name in PRESETS if of_preset(name).unused()] == []


@pytest.mark.slow
@pytest.mark.parametrize(("keep", "step"), [("best", 1), ("last", 3)])
def test_the_last_message_and_the_sampling_are_those_of_the_saved_model(
    keep, step, tmp_path, capsys
):
    base = with_chat("llama3", tmp_path)
    edit_json(base / "generation_config.json", lambda values: values.update(temperature=0.6))
    (tmp_path / "text.txt").write_text("ab " * 300 + "xyz" * 30)  # Learning hurts in validation.
    options = {"model.pretrained": base, "keep": keep, "validate_every": 1, "steps": 3}
    run(tmp_path / "run", options)
    loss = rows(tmp_path / "run")[step - 1]["validation_loss"]
    assert f"from step {step}, with validation loss {loss:.4f}" in capsys.readouterr().err
    assert Tokenizer.read(tmp_path / "run" / "model").generation.values["temperature"] == 0.6


def test_muon_gives_the_other_weights_nesterovs_adamw():
    weights = {"bias": np.ones(3, np.float32)}
    ours = optimizer.build(muon := settled("--optimizer.name=muon"), ())
    rate = functools.partial(learning_rate, muon)
    theirs = optax.nadamw(rate, 0.9, 0.99, weight_decay=0)
    gradients = {"bias": np.float32([0.1, -0.2, 0.3])}
    mesh = jax.make_mesh((1,), ("batch",))
    with jax.set_mesh(mesh), jax.numpy_dtype_promotion("standard"):
        a, b = (jax.jit(x.update)(gradients, x.init(weights), weights)[0] for x in (ours, theirs))
    np.testing.assert_allclose(a["bias"], b["bias"], 1e-5)


@pytest.mark.parametrize(
    ("environment", "visible"),
    [
        ({"SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2"}, "all"),
        ({"SLURM_NTASKS": "16", "SLURM_STEP_NUM_NODES": "2"}, "0"),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, "all"),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, "0"),
        ({"JAX_LOCAL_DEVICE_IDS": "0"}, "0"),
    ],
    ids=str,
)
def test_a_process_that_has_a_host_to_itself_keeps_all_its_gpus(environment, visible, monkeypatch):
    option = "jax_cuda_visible_devices"
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_: jax.config.update(option, "0"))
    monkeypatch.setattr(os, "environ", os.environ | environment)
    devices.connect(Hosts("localhost:1", 2, 0))
    found = jax.config.read(option)
    jax.config.update(option, "all")
    assert found == visible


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
