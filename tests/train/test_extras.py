"""A validation file of its own, compressed files, data sets and curves."""

import bz2
import gzip
import lzma
import struct
import sys

import pytest

from infer.data import tables
from tests.train.runs import rows, run
from tests.train.test_chats import written
from train.language import source
from train.language.corpus import Corpus
from train.language.source import Data
from train.trainer.run_folder import RunFolder


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("BZ2", bz2), ("xz", lzma)])
def test_compressed_rows(suffix, module, tmp_path):
    packed = module.compress("\ufeffprompt;completion\r\na;b\r\n".encode())
    (path := tmp_path / f"rows.csv.{suffix}").write_bytes(packed)
    assert [row.value for row in tables.read(path)] == [{"prompt": "a", "completion": "b"}]
    assert source.format_of(Data(str(tmp_path)), RunFolder("absent")) == "chats"
    for damaged in packed[:-12], b"plain text, whatever its name":
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"cannot read .*rows\.csv"):
            list(tables.read(path))


def test_a_validation_file_is_never_trained_on(tmp_path):
    (folder := tmp_path / "texts").mkdir()
    for name, text in {"a": "aaa", "held": "hh", "test": "t"}.items():
        (folder / f"{name}.txt").write_text(text)
    data = Data(str(folder), validation_path=str(folder / "held.txt"))
    corpus = Corpus.open(data, run_folder := RunFolder(str(tmp_path / "run")))
    texts = [corpus.tokenizer.decode(x.tolist()) for x in (corpus.training, corpus.validation)]
    assert texts == ["aaa", "hh"]
    with pytest.raises(ValueError, match="must each have files of their own"):
        Corpus.open(Data(f"{folder}/a.txt", validation_path=f"{folder}/a.txt"), run_folder)


@pytest.mark.slow
def test_a_data_sets_splits_keep_their_uses(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "set").mkdir()
    for split in "train", "test":
        written(folder, [{"prompt": split, "completion": "a"}], f"{split}.jsonl")
    splits = source.splits(Data(dataset=str(folder)).located(), RunFolder("absent"), True)
    read = [
        row.value["prompt"] for x in splits.training + splits.validation for row in tables.read(x)
    ]
    assert (read, len(splits.training)) == (["train", "test"], 1)


def events(path):
    """Reads a TFRecord file: each record has a length and two checksums."""
    from tensorboardX.proto.event_pb2 import Event

    data = path.read_bytes()
    while data:
        [size] = struct.unpack_from("<Q", data)
        yield Event.FromString(data[12 : 12 + size])
        data = data[16 + size :]


@pytest.mark.slow
@pytest.mark.rotated
def test_tensorboard_gets_the_start_and_each_step(tmp_path, capsys):
    losses = run(folder := tmp_path / "run", {"curves": "TensorBoard", "steps": 2})
    [path] = (folder / "tensorboard-events").iterdir()
    points = {(x.tag, e.step): x.simple_value for e in events(path) for x in e.summary.value}
    initial = rows(folder)[0]["initial_validation_loss"]
    assert [points["loss", 1], points["loss", 2]] == pytest.approx(losses)
    assert points["validation_loss", 0] == pytest.approx(initial)
    assert f"The start had validation loss {initial:.4f}" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.rotated
def test_wandb_records_an_offline_run(tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    run(tmp_path / "run", {"curves": "wandb", "steps": 2})
    sys.modules["wandb"].teardown()
    [path] = (tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb")
    assert b"gradient_norm" in path.read_bytes()


def test_a_missing_extra_is_named_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(SystemExit, match=r"pip install 'pallas-kernels\[wandb\]'"):
        run(tmp_path / "run", {"curves": "wandb"})
    assert not (tmp_path / "run").exists()
