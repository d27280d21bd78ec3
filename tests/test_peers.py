"""What we write for transformers and PEFT opens there with our logits, or does not open at all."""

import json
import os
import subprocess

import numpy as np
import pytest
from PIL import Image

import models
from infer import Engine, merge, quantize
from infer.text.tokenizer import Tokenizer
from models.checkpoint.lora import save_adapter
from models.checkpoint.read import Checkpoint, named_parameters
from models.vision.checkpoint import ImageCheckpoint
from tests.checkpoints import CHECKPOINTS, edit_json, with_chat
from tests.models.test_quantized import logits_of
from tests.picture_chats import TOWERS, answered_chat, chat, data_url
from tests.train.runs import ROOT, run
from tests.train.test_cnn import write_folders
from train import cnn
from train.language.lora import Lora

PYTHON = ROOT / ".venv-peers" / "bin" / "python"
FAMILIES = {folder.name: folder for folder in sorted(CHECKPOINTS.iterdir())}
FAMILIES |= {name: TOWERS / name for name in ("smolvlm", "qwen3-vl", "qwen3-vl-moe")}
# transformers cannot open these when they are quantized.
ONLY_OURS = "gpt2", "gpt2-untied", "granitemoe", "gpt-oss", "gemma4-moe", "qwen3-vl-moe"
TOKENS = np.arange(12)[None] * 7 % 19

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON.exists(), reason="needs `make .venv-peers/installed`"),
]


def in_peers(jobs, tmp_path):
    files = tmp_path / "jobs.json", tmp_path / "results.json"
    files[0].write_text(json.dumps(jobs, default=str))
    command = [PYTHON, "-P", ROOT / "tests" / "open_in_peers.py", *files]
    subprocess.run(command, check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    return json.loads(files[1].read_text())


def assert_open_alike(folders, tmp_path, bases=None, refused=(), tolerance=1e-4):
    jobs = {
        name: {"folder": folder, "tokens": TOKENS.tolist(), "base": (bases or {}).get(name)}
        for name, folder in folders.items()
    }
    for name, result in (results := in_peers(jobs, tmp_path)).items():
        ours = logits_of(models.load(folders[name], "float32"), TOKENS)
        if name in refused:
            assert refused[name] in result["error"]
            continue
        assert (result.get("error"), result.get("missing")) == (None, []), name
        np.testing.assert_allclose(
            result["logits"], ours, atol=tolerance * abs(ours).max(), err_msg=name
        )
    return results


def quantized(source, folder, *flags):
    quantize.main([f"--model={source}", f"--out_dir={folder}", *flags])
    return folder


@pytest.mark.rotated
def test_every_family_as_saved(tmp_path):
    for name in FAMILIES:
        models.save(models.load(FAMILIES[name], "float32"), tmp_path / name)
    assert_open_alike({name: tmp_path / name for name in FAMILIES}, tmp_path)


@pytest.mark.rotated
def test_every_family_quantized(tmp_path):
    folders = {x: quantized(FAMILIES[x], tmp_path / x, "--quantize=fp8") for x in FAMILIES}
    assert_open_alike(folders, tmp_path, refused=dict.fromkeys(ONLY_OURS, "no file named model."))


@pytest.mark.rotated
def test_every_familys_adapter(tmp_path):
    random = np.random.default_rng(0)
    for name in FAMILIES:
        base = Checkpoint.open(FAMILIES[name], "float32")
        Lora(rank=2).attach(base.model, seed=0)
        factors = {key: p for key, p in named_parameters(base.model).items() if ".lora_" in key}
        weights = {key: np.float32(random.normal(0, 0.1, p.shape)) for key, p in factors.items()}
        (tmp_path / name).mkdir()
        save_adapter(base, str(FAMILIES[name]), None, 4, 0, weights, tmp_path / name)
    assert_open_alike({name: tmp_path / name for name in FAMILIES}, tmp_path, FAMILIES)


@pytest.mark.rotated
def test_new_models_in_every_scheme(tmp_path):
    sizes = {"model.width": 64, "model.mlp_width": 64, "steps": 1}
    folders = {}
    for name, options in {
        "gpt2": {"model.tied": False},
        "llama": {"model.family": "llama"},
        "mixtral": {"model.family": "llama", "model.experts": 2},
    }.items():
        run(tmp_path / name, sizes | options)
        folders[name] = tmp_path / name / "model"
    for name, flags in [
        ("llama", ["--quantize=int4+head"]),
        ("llama", ["--quantize=int4", "--zero_points", "--group_size=32"]),
        ("llama", ["--quantize=int8", "--zero_points"]),
        ("mixtral", ["--quantize=int4"]),
        ("mixtral", ["--quantize=int4", "--zero_points"]),
        ("mixtral", ["--quantize=int8"]),
    ]:
        label = name + "".join(flags)
        folders[label] = quantized(folders[name], tmp_path / label, *flags)
    refused = {"mixtral--quantize=int4--zero_points": "conversion"}
    # transformers unpacks integer experts in bfloat16.
    assert_open_alike(folders, tmp_path, refused=refused, tolerance=5e-3)


def test_tuned_models_keep_their_tokens_and_their_bases_sampling(tmp_path):
    base = with_chat("llama3", tmp_path)
    sampling = {"do_sample": True, "temperature": 0.6, "top_k": 20}
    edit_json(base / "generation_config.json", lambda values: values.update(sampling))
    (tmp_path / "text.txt").write_text("ab ba " * 99)
    folders = {"merged": tmp_path / "merged"}
    for name, rank in ("whole", 0), ("adapter", 2):
        run(tmp_path / name, {"model.pretrained": base, "lora.rank": rank, "steps": 2})
        folders[name] = tmp_path / name / "model"
    merge.main([f"--model={folders['adapter']}", f"--out_dir={folders['merged']}"])
    for result in assert_open_alike(folders, tmp_path, {"adapter": base}).values():
        assert (result["ids"], result["temperature"]) == (
            Tokenizer.read(base).encode("ab ba", 9),
            0.6,
        )


@pytest.mark.rotated
@pytest.mark.parametrize("name", ["smolvlm", "gemma3"])  # The others' processors need torchvision.
def test_tuned_and_quantized_models_keep_their_towers(name, tmp_path):
    (file := tmp_path / "a.jsonl").write_text(
        json.dumps({"messages": answered_chat()}, default=data_url)
    )
    options = {"model.pretrained": TOWERS / name, "data.path": file, "model.context": 512}
    run(tmp_path / "run", options | {"model.tune_tower": True, "steps": 2})
    folders = {"tuned": tmp_path / "run" / "model"}
    folders["fp8"] = quantized(folders["tuned"], tmp_path / "fp8", "--quantize=fp8")
    messages = json.loads(json.dumps(chat(), default=data_url))
    jobs = {key: {"folder": folder, "messages": messages} for key, folder in folders.items()}
    for key, result in in_peers(jobs, tmp_path).items():
        assert (result.get("error"), result.get("missing")) == (None, []), key
        ours = Engine.load(folders[key], "float32").chat(
            chat(), prompt_logprobs=True, max_new_tokens=1
        )
        np.testing.assert_allclose(result["logprobs"], ours.prompt_logprobs, atol=1e-3, err_msg=key)


@pytest.mark.rotated
def test_a_resnet(tmp_path):
    image = next(write_folders(tmp_path / "images", size=32).glob("top/*.PNG"))
    flags = "--model.family=resnet18", "--steps=2", "--batch_size=8", "--dtype=float32"
    cnn.main([f"--data.path={tmp_path / 'images'}", f"--out_dir={tmp_path / 'run'}", *flags])
    folder = tmp_path / "run" / "model"
    [result] = in_peers({"": {"folder": folder, "image": image}}, tmp_path).values()
    assert (result.get("error"), result.get("missing")) == (None, [])
    preprocessing = ImageCheckpoint.open(folder).preprocessing()
    pixels = preprocessing.normalized(preprocessing.pixels(Image.open(image))[None])
    ours = logits_of(models.load(folder, "float32"), pixels)
    np.testing.assert_allclose(result["logits"], ours, atol=1e-3 * abs(ours).max())
