import functools
import http.server
import threading

import numpy as np
import pytest

from infer.text.tokenizer import Tokenizer
from models.files import hub
from tests import tokenizer_cases
from tests.checkpoints import with_chat
from tests.train.runs import TEXT
from train.language.corpus import Corpus
from train.language.source import Data
from train.trainer.run_folder import RunFolder


@pytest.fixture
def load(tmp_path):
    def load(path="", **options):
        return Corpus.open(Data(str(path), **options), RunFolder(str(tmp_path / "run")))

    return load


def tokens(corpus):
    return [*corpus.training.tolist(), *corpus.validation.tolist()]


def decoded(corpus):
    return corpus.tokenizer.decode(tokens(corpus))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_text_as_people_save_it(encoding, newline, load, tmp_path, monkeypatch):
    monkeypatch.setattr("infer.text.files._PIECE", 50)
    (tmp_path / "a.txt").write_text(TEXT + "漢字 🙂", encoding, newline=newline)
    corpus = load(tmp_path / "a.txt")
    assert decoded(corpus) == TEXT + "漢字 🙂"
    assert isinstance(corpus.training, np.memmap)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("abc".encode("utf-16"), "a.txt is not UTF-8 text"),
        ("abc".encode("utf-16-le"), "NUL character"),
        ("déjà".encode("latin-1"), "a.txt is not UTF-8 text"),
        (b"", "a.txt is empty"),
    ],
)
def test_files_that_are_no_text(content, message, load, tmp_path):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "a.txt")


def test_a_folders_test_file_is_held_out_but_not_a_file_about_tests(load, tmp_path):
    (data := tmp_path / "data").mkdir()
    for name, text in ("wiki.train.raw", "aaaa"), ("wiki.test.raw", "bbb"):
        (data / name).write_text(text)
    assert (load(data).training.tolist(), load(data).validation.tolist()) == ([0] * 4, [1] * 3)
    (data / "notes").write_text("cc")
    assert len(load(data, validation=0).training) == 9
    (data / "Test.txt").write_text("d")
    assert load(data).validation.tolist() == [3]


def test_a_folder_less_hidden_files_and_the_run(load, tmp_path):
    for name in "b.TXT", "a/c.txt", "d.md", ".git/e.txt", "run/model/f.txt":
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(name + " ")
    assert decoded(load(tmp_path)) == "a/c.txt b.TXT d.md "
    assert decoded(load(tmp_path, pattern="*.txt")) == "a/c.txt b.TXT "


def test_the_default_text_is_the_standard_library(load):
    corpus = load()
    assert len(corpus.training) > 1_000_000
    assert "import " in corpus.tokenizer.decode(corpus.training[:50_000].tolist())


def test_a_download(load, tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        assert decoded(load(url=f"{url}/a.txt")) == TEXT
        with pytest.raises(OSError, match=r"404.*give a copy with --data\.path"):
            load(url=f"{url}/absent.txt")
        server.shutdown()


@pytest.mark.hub
def test_pieces_tokenize_as_the_whole_and_special_names_stay_text(load, tmp_path, monkeypatch):
    monkeypatch.setattr("infer.text.files._PIECE", 40)
    content = TEXT.replace("7 and", "7,  \n\n  it's")
    (tmp_path / "a.txt").write_text(content + " <|endoftext|>")
    whole = (
        Tokenizer.read(hub.folder("openai-community/gpt2", weights=False))
        .backend.encode(content)
        .ids
    )
    ids = tokens(load(tmp_path / "a.txt", tokenizer="openai-community/gpt2"))
    assert ids[: len(whole) - 1] == whole[:-1]
    assert ids.index(50256) == len(ids) - 1


def test_nanogpt_files(load, tmp_path):
    np.arange(20, dtype=np.uint16).tofile(tmp_path / "train.bin")
    np.arange(25, 35, dtype=np.uint16).tofile(tmp_path / "val.bin")
    (tmp_path / "meta.pkl").write_bytes(b"never read")
    with pytest.raises(ValueError, match=r"meta\.pkl is a pickle"):
        load(tmp_path)
    (tmp_path / "input.txt").write_text("cab")
    assert load(tmp_path).tokenizer.decode([0, 1, 2]) == "abc"

    corpus = load(tmp_path / "train.bin", tokenizer=str(with_chat("gpt2", tmp_path)))
    batch = corpus.training_batch(size=200, context=4, seed=0, step=3)
    assert (np.diff(batch) == 1).all() and (batch.min(), batch.max()) == (0, 19)
    with pytest.raises(ValueError, match="holds the id 34, but the tokenizer has 28"):
        corpus.validation_batch(size=2, context=4, batches=1, index=0)


def test_wider_ids(load, tmp_path):
    for name in "train.bin", "val.bin":
        np.arange(20, dtype=np.uint32).tofile(tmp_path / name)
    tokenizer = str(with_chat("gpt2", tmp_path))
    with pytest.raises(ValueError, match=r"more than 16 bits: give --data\.bits"):
        load(tmp_path, tokenizer=tokenizer)
    assert load(tmp_path, tokenizer=tokenizer, bits=32).training.tolist() == list(range(20))


def test_each_document_starts_as_a_prompt_does(load, tmp_path):
    for name in "a.txt", "b.txt":
        (tmp_path / name).write_text("the price")
    folder = tokenizer_cases.written("metaspace", tmp_path)
    corpus = load(tmp_path, pattern="*.txt", tokenizer=str(folder))
    assert tokens(corpus) == [*corpus.tokenizer.encode("the price", 99), 2] * 2
    assert tokens(corpus)[0] == 1
