"""Chat fine-tuning with pictures, on tiny checkpoints of each family with a vision tower."""

import base64
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from safetensors.numpy import load_file, save_file

import models
from infer import Engine, merge
from infer.chat import pictures
from models.files.tensors import list_tensors
from tests.checkpoints import edit_json, with_chat
from tests.picture_chats import TOWERS, answered_chat, data_url, digest, picture, user
from tests.support import full, precise_xla
from tests.train.runs import finish, losses, on_cpu, rows, run, start
from train import evaluate
from train.language.command import Command
from train.language.model import Model
from train.language.source import Data
from train.trainer.devices import Placement
from train.trainer.run_folder import RunFolder

FAMILIES = sorted(folder.name for folder in TOWERS.iterdir())
ONE, TWO = picture(9, 30, 1), picture(20, 11, 2)
ANSWER = {"role": "assistant", "content": "a bee"}


def write_chats(file, chats):
    file.write_text("".join(json.dumps({"messages": x}, default=data_url) + "\n" for x in chats))
    return file


def command_of(name, file, **model):
    settings = Model(str(TOWERS / name), context=512, **model)
    data = Data(str(file), validation=0)
    return Command(
        str(file.with_name("run")), batch_size=4, dtype="float32", model=settings, data=data
    )


def opened(command):
    Path(command.out_dir).mkdir(exist_ok=True)
    return command.open_data(RunFolder(command.out_dir))


def options_of(name, file):
    return {"model.pretrained": TOWERS / name, "data.path": file, "model.context": 256}


def two_answers(file):
    """Only the picture says which answer is right."""
    chats = [[user(x, "add"), ANSWER | {"content": y}] for x, y in ((ONE, "bee"), (TWO, "cab"))]
    return write_chats(file, chats * 10)


def stored(folder):
    return {each.name: each.read(is_bound=True) for each in list_tensors(folder)}


@pytest.mark.slow
@pytest.mark.rotated
@precise_xla()
@pytest.mark.parametrize("name", FAMILIES)
def test_the_loss_and_the_gradients_are_transformers(name, tmp_path):
    command = command_of(
        name, write_chats(tmp_path / "a.jsonl", [answered_chat()]), tune_tower=True
    )
    task = command.task(opened(command))
    placement = Placement(command)
    weights, frozen = jax.tree.map(placement.weight, (task.weights, task.frozen))

    def loss(weights, frozen, batch):
        return task.loss(weights | frozen, jax.tree.map(lambda x: x[0], batch), None)[0]

    batch = placement.batch(task.training_batch(0))
    with jax.set_mesh(placement.mesh):
        value, gradients = jax.jit(jax.value_and_grad(loss))(weights, frozen, batch)
    expected = load_file(TOWERS / name / "training.safetensors")
    assert value == pytest.approx(expected["loss"], 1e-4)
    [table] = (key for key in expected if key.endswith("embed_tokens.weight"))
    ours = {key.removeprefix("tower."): x for key, x in gradients.items() if "tower." in key}
    assert len(ours) > 20
    for key, gradient in (ours | {table: gradients["embed_tokens.weight"]}).items():
        tolerance = 2e-3 * expected[key][0] + 1e-6
        np.testing.assert_allclose(digest(gradient), expected[key], atol=tolerance, err_msg=key)


@pytest.mark.slow
@precise_xla()
@pytest.mark.parametrize("name", ["qwen3.5", pytest.param("gemma4", marks=pytest.mark.rotated)])
def test_packed_chats_have_the_loss_that_the_engine_gives_each(name, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(pictures, "_KEPT_BYTES", 1)  # Each is read from the disk again.
    chats = [[user("a", ONE, "b", TWO, "c")], [user(TWO)], [user("cab")], [user(ONE, "d" * 50)]]
    chats = [[*each, ANSWER] for each in chats]
    file = write_chats(tmp_path / "chats.jsonl", chats)
    flags = "--batch_size=4", "--dtype=float32", "--implementation=xla"
    evaluate.main([f"--model={TOWERS / name}", f"--data={file}", *flags])
    engine = Engine.load(TOWERS / name, "float32", cache_tokens=1024)
    asked = [[*each, user("")] for each in chats]
    results = engine.chat(asked, prompt_logprobs=True, max_new_tokens=1)
    after = len("user:\nassistant:")
    answers = [each.prompt_logprobs[-len("a bee\n") - after : -after] for each in results]
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(-np.mean(answers), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"model.tune_tower": True}, marks=pytest.mark.rotated),
        pytest.param({"lora.rank": 8, "dtype": "bfloat16"}, marks=pytest.mark.rotated),
        full({"model.tune_tower": True, "dtype": "bfloat16", "implementation": "pallas"}),
    ],
    ids=str,
)
def test_a_tuned_model_answers_by_the_picture_and_is_saved_whole(options, tmp_path, capsys):
    options = options_of("smolvlm", two_answers(tmp_path / "chats.jsonl")) | options
    run(tmp_path / "run", options | {"steps": 60, "batch_size": 4, "sample_tokens": 3})
    assert capsys.readouterr().out.endswith(("assistant:bee\n", "assistant:cab\n"))
    folder = tmp_path / "run" / "model"
    if "lora.rank" in options:
        merge.main([f"--model={folder}", f"--out_dir={(folder := tmp_path / 'merged')}"])
    results = Engine.load(folder).chat([[user(x, "add")] for x in (ONE, TWO)], max_new_tokens=3)
    assert [each.text for each in results] == ["bee", "cab"]
    before, after = stored(TOWERS / "smolvlm"), stored(folder)
    assert before.keys() == after.keys()
    for key in "vision_model.embeddings.patch_embedding", "connector.modality_projection.proj":
        is_same = np.array_equal(*(each[f"model.{key}.weight"] for each in (before, after)))
        assert is_same != ("model.tune_tower" in options)


@on_cpu
@pytest.mark.slow
@pytest.mark.rotated
def test_split_weights_a_resume_and_a_replaced_base(tmp_path):
    options = options_of("gemma3", two_answers(tmp_path / "chats.jsonl"))
    options |= {"model.tune_tower": True, "batch_size": 8, "steps": 3, "validate_every": 1}
    options |= {"accumulation": 2, "remat": True}
    split = start(tmp_path / "split", options | {"fsdp": True}, devices=2)
    whole = run(tmp_path / "whole", options)
    finish(split)
    assert losses(tmp_path / "split") == pytest.approx(whole, 1e-3)
    run(tmp_path / "resumed", options | {"steps": 2})
    assert run(tmp_path / "resumed", options | {"resume": True}) == whole
    again = options | {"model.pretrained": tmp_path / "whole" / "model", "overwrite": True}
    run(tmp_path / "whole", again | {"keep": "last", "save_every": 1})
    assert len(rows(tmp_path / "whole")) == 3
    assert stored(tmp_path / "whole" / "model").keys() == stored(TOWERS / "gemma3").keys()


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_saved_model_has_its_checkpoints_tensors_and_processor(name, tmp_path):
    models.save(model := models.load(TOWERS / name, "bfloat16"), tmp_path)
    before, after = stored(TOWERS / name), stored(tmp_path)
    assert before.keys() == after.keys()
    for key, tensor in before.items():
        if tensor.shape != after[key].shape and ".experts." in key:  # transformers reads both.
            tensor = tensor.mT
        np.testing.assert_array_equal(
            *(np.array(x, "f4") for x in (tensor, after[key])), key, strict=True
        )
    again = models.load(tmp_path, "bfloat16")
    jax.tree.map(np.testing.assert_array_equal, again, model)
    file = "processor_config.json"
    assert (tmp_path / file).read_bytes() == (TOWERS / name / file).read_bytes()


def test_a_tower_is_not_copied_from_a_file_that_was_laid_out_anew(tmp_path):
    base = shutil.copytree(TOWERS / "smolvlm", tmp_path / "base")
    model = models.load(base, "bfloat16")
    save_file({k: np.float32(x) for k, x in stored(base).items()}, base / "model.safetensors")
    with pytest.raises(ValueError, match="has changed since the model was loaded"):
        models.save(model, tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_every_form_of_a_row_gives_the_same_sequence(tmp_path):
    for name, image in ("one.png", ONE), ("two.png", TWO):
        image.save(tmp_path / name)
    names = ["one.png", "two.png"]
    held = [{"bytes": (tmp_path / name).read_bytes(), "path": "gone.png"} for name in names]
    text = {"type": "text", "text": "add"}
    urls = ["data:image/png;base64," + base64.b64encode(x["bytes"]).decode() for x in held]
    in_urls = [{"type": "image_url", "image_url": {"url": url}} for url in urls]

    def chat(content):
        return [{"role": "user", "content": content}, ANSWER]

    tagged = [{"from": "human", "value": "<image><image>\nadd"}, {"from": "gpt", "value": "a bee"}]
    forms = [
        {"messages": chat([*({"type": "image", "path": name} for name in names), text])},
        {"messages": chat([*in_urls, text])},
        {"messages": chat([{"type": "image", "text": None}] * 2 + [text]), "Images": names},
        {"conversations": tagged, "image": names},
        {"prompt": "add", "completion": "a bee", "images": names},
    ]
    (tmp_path / "a.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, forms)))
    table = pyarrow.Table.from_pylist([{"messages": chat("add"), "images": held}])
    pyarrow.parquet.write_table(table, tmp_path / "b.parquet")
    (tmp_path / "c.csv").write_text(
        'prompt,completion,images\nadd,a bee,"[""one.png"",""two.png""]"'
    )
    found = []
    for name in "a.jsonl", "b.parquet", "c.csv":
        chats = opened(command_of("qwen3.5", tmp_path / name))
        found += [(chats.sequence(i)[0].tolist(), chats.views[i]) for i in chats.training]
    assert found == found[:1] * 7
    assert len(found[0][1]) == 2


def test_a_folder_of_pictures_and_a_row_that_starts_with_one_are_chats(tmp_path):
    (folder := tmp_path / "data").mkdir()
    ONE.save(folder / "one.PNG")
    rows = [{"image": x, "prompt": "a", "completion": "b"} for x in (picture(200, 200), "one.PNG")]
    (folder / "a.jsonl").write_text("\n".join(json.dumps(x, default=data_url) for x in rows))
    assert len(opened(command_of("smolvlm", folder)).views) == 2


def test_a_changed_picture_changes_the_fingerprint(tmp_path):
    file = write_chats(tmp_path / "a.jsonl", [[user({"path": "a.png"}), ANSWER]])
    fingerprints = set()
    for seed in 0, 1:
        picture(9, 9, seed).save(tmp_path / "a.png")
        fingerprints.add(opened(command_of("smolvlm", file)).fingerprint())
    assert len(fingerprints) == 2


def test_pictures_get_a_longer_context_by_default(tmp_path):
    model = shutil.copytree(TOWERS / "smolvlm", tmp_path / "model")
    edit_json(
        model / "config.json", lambda x: x["text_config"].update(max_position_embeddings=8192)
    )
    for first, context in (user("image"), 1024), (user(ONE), 2048):
        file = write_chats(tmp_path / "a.jsonl", [[first, ANSWER]])
        command = Command(str(tmp_path / "run"), model=Model(str(model)), data=Data(str(file)))
        assert command.fitting_defaults()["model"]["context"] == context


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"messages": [user({"path": "gone.png"}), ANSWER]}, {}, "line 1: .*gone.png"),
        ({"prompt": "a", "completion": "b", "image": "https://a/b"}, {}, "no address is fetched"),
        ({"messages": [user(None), ANSWER]}, {}, 'places for 1 of its "images", not 0'),
        ({"prompt": "<image>", "completion": "b", "images": [ONE, TWO]}, {}, "for 1 of .* not 2"),
        ({"messages": [user("a"), user(ONE) | {"role": "assistant"}]}, {}, "an answer has a pic"),
        ({"messages": [user(ONE), ANSWER]}, {"model.context": 16}, "raise model.context from 16"),
        ({"messages": [user(ONE), ANSWER]}, {"data.pictures": False}, "data.pictures is false"),
        ({"messages": [user(ONE), ANSWER]}, {"model.pretrained": "text"}, "reads no pictures"),
        ({"messages": [user("a"), ANSWER]}, {"model.tune_tower": True}, "chats with pictures"),
        (
            {"chosen": "ab", "rejected": "ac", "image": ONE},
            {"method": "dpo"},
            "dpo reads only text",
        ),
        (
            {"prompt": "a", "image": ONE},
            {"method": "grpo", "reward": "exact", "grpo.max_new_tokens": 4},
            "grpo reads only",
        ),
        ({"messages": []}, {"model.tune_tower": True, "lora.rank": 2}, "needs tuning in full"),
    ],
)
def test_bad_input(row, options, message, tmp_path):
    (file := tmp_path / "chats.jsonl").write_text(json.dumps(row, default=data_url))
    if "model.pretrained" in options:
        options = {"model.pretrained": with_chat("llama3", tmp_path)}
    with pytest.raises(SystemExit, match=message):
        run(tmp_path / "run", options_of("smolvlm", file) | options)


def test_dpo_refuses_a_picture_far_down_its_file(tmp_path):
    pair = {"chosen": "ab", "rejected": "ac"}
    rows = [json.dumps(row, default=data_url) for row in [pair] * 150 + [pair | {"image": ONE}]]
    (file := tmp_path / "chats.jsonl").write_text("\n".join(rows))
    with pytest.raises(SystemExit, match="dpo reads only text"):
        run(tmp_path / "run", options_of("smolvlm", file) | {"method": "dpo"})
