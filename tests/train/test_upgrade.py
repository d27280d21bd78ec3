"""Runs in format 1. The fingerprints here are those that the releases stored for the same files."""

import json
import os
import shutil

import numpy as np
import pytest
import yaml

import models
from tests import tokenizer_cases
from tests.checkpoints import FIXTURES, edit_json, with_chat
from tests.train.runs import TEXT, losses, run
from tests.train.test_chats import LESSONS, written
from tests.train.test_resume import contents, resume


def as_format_1(folder, fingerprint, *absent_settings):
    def edit(facts):
        del facts["model_step"], facts["model_loss"]
        facts["version"] = 1
        facts["identity"]["data"] = fingerprint

    edit_json(folder / "checkpoints" / "1" / "progress" / "metadata", edit)
    settings = yaml.safe_load((folder / "run.yaml").read_text())
    for section, key in ("model", "tied"), *absent_settings:
        del settings[section][key]
    (folder / "run.yaml").write_text(yaml.safe_dump(settings))


@pytest.mark.slow
def test_the_first_releases_run_goes_on_as_it_was(tmp_path, monkeypatch, capsys):
    """The fixture stopped at step 4 of 6. Its metrics hold the losses that came next."""
    folder = shutil.copytree(FIXTURES / "run-format-1", tmp_path / "run")
    monkeypatch.chdir(folder)
    expected, before = losses(folder), contents(folder)
    with pytest.raises(SystemExit, match=r"data was .540 \+ 60 tokens"):
        resume(folder, "--data.validation=0.2")
    assert contents(folder) == before | {folder / ".lock": b""}
    resume(folder)
    assert "from format 1 to 2\nFrom step 4, it goes on as it was" in capsys.readouterr().err
    assert os.listdir("checkpoints") == ["6"]
    assert losses(folder) == pytest.approx(expected, 1e-3)
    resume(folder)
    assert "Upgraded" not in capsys.readouterr().err


@pytest.mark.slow
def test_old_tokens_and_a_head_that_was_trained_apart(tmp_path, capsys):
    tokenizer = tokenizer_cases.written("prepend, not legacy", tmp_path)
    run(tmp_path / "first", {"data.tokenizer": tokenizer, "model.family": "llama", "steps": 1})
    options = {"model.pretrained": tmp_path / "first" / "model", "data.tokenizer": tokenizer}
    run(folder := tmp_path / "run", options | {"model.tied": False, "steps": 1})
    as_format_1(folder, "6681 + 743 tokens, checksum d7c77304", ("data", "format"))
    for steps in 2, 3:
        run(
            folder, options | {"config": "finetune", "keep": "last", "resume": True, "steps": steps}
        )
    assert capsys.readouterr().err.count("From step 1, the text has the tokens that inference") == 1
    model = models.load(folder / "model")
    assert len(losses(folder)) == 3
    assert not np.array_equal(model.lm_head.matrix, model.embed_tokens.matrix)


@pytest.mark.slow
def test_a_new_model_keeps_the_vocabulary_that_it_has_embeddings_for(tmp_path, capsys):
    tokenizer = tokenizer_cases.written("prepend, not legacy", tmp_path)
    run(folder := tmp_path / "run", {"data.tokenizer": tokenizer, "steps": 1})
    as_format_1(folder, "6681 + 743 tokens, checksum d7c77304")
    facts = folder / "checkpoints" / "1" / "progress" / "metadata"
    edit_json(facts, lambda facts: facts["identity"].update(bos_token_id=None))
    edit_json(tokenizer / "tokenizer_config.json", lambda config: config.update(pad_token="<new>"))
    resume(folder, "--steps=2")
    errors = capsys.readouterr().err
    assert "which has no further tokens" in errors and "bos_token_id is 1, where" in errors
    assert len(losses(folder)) == 2


@pytest.mark.slow
def test_a_text_whose_test_file_was_trained(tmp_path, capsys):
    (data := tmp_path / "data").mkdir()
    (data / "train.txt").write_text(TEXT)
    (data / "test.txt").write_text(TEXT[:999])
    run(folder := tmp_path / "run", {"data.path": data, "steps": 1})
    as_format_1(folder, "7906 + 879 tokens, checksum 57ffa62a")
    resume(folder, "--steps=2")
    assert "From step 1, these files are no longer trained on" in capsys.readouterr().err


@pytest.mark.slow
def test_chats_whose_bad_answers_and_test_file_were_trained(tmp_path, capsys):
    (data := tmp_path / "data").mkdir()
    written(data, [row | {"label": i % 3 > 0} for i, row in enumerate(LESSONS)], "train.jsonl")
    written(data, LESSONS[:4], "test.jsonl")
    options = {"model.pretrained": with_chat("llama3", tmp_path), "model.context": 48}
    run(folder := tmp_path / "run", options | {"data.path": data, "steps": 1})
    as_format_1(folder, "conversations of checksum f3b2cc5f")
    resume(folder, "--steps=2")
    errors = capsys.readouterr().err
    assert "From step 1, 16 rows follow keys" in errors and "no longer trained" in errors
    assert "the next validation replaces the model" in errors and "from step 2, with" in errors
    facts = json.loads((folder / "checkpoints" / "2" / "progress" / "metadata").read_text())
    assert facts["version"] == 2
