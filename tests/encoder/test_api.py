"""`Encoder`'s arguments, its batches, and the command `infer.embed`."""

import contextlib
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pallas_kernels as pk
from infer import Encoder, embed
from infer.data import vectors
from infer.encoder import packing
from infer.encoder.inputs import Input
from tests.encoder.texts import FOLDER, TEXTS

MANY = [f"{n:b} " * (n % 5) for n in range(600)]  # They make several chunks.


def assert_close(a, b):
    np.testing.assert_allclose(a, b, atol=1e-5, strict=True)


@settings(max_examples=25)
@given(st.lists(st.integers(0, 700), min_size=1, max_size=60), st.sampled_from(["cpu", "gpu"]))
def test_batches_hold_each_text_once_and_whole(lengths, platform):
    inputs = [Input([i + 1] * length) for i, length in enumerate(lengths)]
    seen = []
    for batch in packing.batches(inputs, packing.shapes_for(700, platform)):
        tokens, _, segment_ids, is_pooled = batch.array
        assert len(batch.members) <= batch.shape.texts
        assert (np.diff(segment_ids.ravel()) >= 0).all()
        assert ((is_pooled == 1) == (tokens > 0)).all()
        for slot, member in enumerate(batch.members):
            rows, _ = np.nonzero(own := segment_ids == 2 * slot)
            assert tokens[own].tolist() == inputs[member].ids
            assert len({*rows}) <= 1
        seen += batch.members
    assert sorted(seen) == list(range(len(inputs)))


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_little_of_bulk_work_is_padding(platform):
    lengths = np.random.default_rng(0).integers(10, 500, 2000)
    batches = packing.batches([Input([1] * n) for n in lengths], packing.shapes_for(512, platform))
    assert lengths.sum() / sum(batch.shape.tokens for batch in batches) > 0.95


def test_results_keep_their_order_through_chunks_and_threads(encoder):
    def alone(text):
        with pk.use_implementation("xla"):
            return encoder.embed(text)

    chunks = list(encoder.stream(iter(MANY)))
    assert len(chunks) > 2
    with ThreadPoolExecutor(4) as pool:
        expected = np.stack(list(pool.map(alone, MANY[::20])))
    assert_close(np.concatenate([chunk.vectors for chunk in chunks])[::20], expected)


def test_a_stream_reads_only_a_little_ahead(encoder):
    counter = itertools.count()
    chunk = next(encoder.stream("a" for _ in counter))
    assert next(counter) <= 3 * len(chunk.vectors)


def test_dimensions_prompts_and_no_texts(encoder):
    [whole] = encoder.embed(["find a"])
    short = encoder.embed("a", prompt_name="query", dimensions=5)
    assert_close(short, whole[:5] / np.linalg.norm(whole[:5]))
    assert_close(encoder.embed("a", prompt="find "), whole)
    assert encoder.embed([]).shape == (0, encoder.width)


def test_a_text_is_not_cut_in_silence(encoder):
    fits = "a" * (encoder.max_tokens - 3)  # The others are <s>, a space and </s>.
    assert [chunk.is_cut for chunk in encoder.stream([fits, fits + "a"])] == [[False, True]]
    with pytest.warns(UserWarning, match="limit of 48 tokens were cut"):
        encoder.embed([fits + "a"])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda e: e.embed(["a", None]), TypeError, "text 1 must be a string, not NoneType"),
        (lambda e: e.embed(["\ud800"]), ValueError, "text 0 is not valid Unicode"),
        (lambda e: e.embed(["a"], dimensions=33), ValueError, "dimensions must be 1 to 32"),
        (lambda e: e.embed(["a"], prompt_name="x"), ValueError, "must be query or document"),
        (lambda e: e.embed(["a"], prompt_name="query", prompt=""), ValueError, "give either"),
        (lambda e: e.rerank("a", ["b"]), ValueError, "needs a cross-encoder"),
        (lambda _: Encoder.load(FOLDER / "bert-reranker").embed(["a"]), ValueError, "it reranks"),
        (lambda _: Encoder.load(FOLDER / "bert-reranker").rerank("a", "b"), TypeError, "a list"),
        (lambda _: Encoder.load(FOLDER / "roberta", max_tokens=49), ValueError, "be 3 to 48"),
    ],
)
@pytest.mark.sample(3)
def test_bad_arguments(call, error, message, encoder):
    with pytest.raises(error, match=message):
        call(encoder)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:inputs longer than")
def test_nothing_compiles_after_the_warm_up(caplog):
    labels = []
    progress = lambda label: contextlib.nullcontext(labels.append(label))  # noqa: E731
    encoder = Encoder.load(FOLDER / "bert-old", progress=progress)
    encoder.warm_up()
    with jax.log_compiles():
        for texts in MANY, TEXTS, *([text] for text in TEXTS):
            encoder.embed(texts, dimensions=3)
    assert len(labels) == 1
    assert "Compiling" not in caplog.text


@pytest.fixture
def command(encoder, tmp_path, monkeypatch):
    """Runs `infer.embed` on a file of these bytes, and returns the vectors."""
    monkeypatch.setattr(Encoder, "load", lambda *_, **__: encoder)

    def run(content, *flags, name="texts.jsonl"):
        (tmp_path / name).write_bytes(content.encode())
        paths = f"--input={tmp_path / name}", f"--output={tmp_path / 'out.npy'}"
        embed.main([*paths, "--implementation=xla", *flags])
        return np.load(tmp_path / "out.npy")

    return run


def lines(texts):
    return "".join(json.dumps({"id": i, "text": text}) + "\n" for i, text in enumerate(texts))


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.jsonl", lines(["a b", "c"]), []),
        ("a.jsonl", '\ufeff{"Text": "a b"}\r\n\r\n"c"', []),
        ("a.json", '["a b", "c"]', []),
        ("a.csv", "ID;Body\r\n1;a b\r\n;\r\n2;c\r\n", ["--field=body"]),
    ],
)
@pytest.mark.sample(1)
def test_the_command_reads_the_usual_forms(name, content, flags, command, encoder):
    assert_close(command(content, *flags, name=name), encoder.embed(["a b", "c"]))


def test_the_command_counts_cut_texts_and_overwrites_nothing(command, capsys, tmp_path):
    first = command(lines(["a", TEXTS[2], TEXTS[2]]), "--dimensions=4")
    assert first.shape == (3, 4)
    assert "2 texts were cut at 48 tokens; the first is" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="exists: choose another"):
        command(lines(["b"]))
    assert_close(np.load(tmp_path / "out.npy"), first)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "line 2 is not JSON"),
        ('{"body": "a"}', "line 2: it has no 'text'; its keys are body"),
        ('{"text": 7}', "line 2: the text must be a string, not int"),
        (r'"\ud800"', "line 2: the text is not valid Unicode"),
    ],
)
def test_a_bad_line_is_named_before_any_work(line, message, command, tmp_path):
    with pytest.raises(SystemExit, match=message):
        command(f'"a"\n{line}\n')
    assert [path.name for path in tmp_path.iterdir()] == ["texts.jsonl"]


@pytest.fixture
def interrupted(command, tmp_path):
    """The file of a run that was killed in the middle of a row of its second chunk."""
    append = vectors.VectorFile.append

    def dying(self, rows):
        if self.rows:
            self._file.write(b"torn")
            raise KeyboardInterrupt
        append(self, rows)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(vectors.VectorFile, "append", dying)
        command(lines(MANY))
    [partial] = tmp_path.glob("out.npy*")
    return partial


def test_the_command_resumes(interrupted, command, encoder, capsys):
    assert_close(command(lines(MANY)), encoder.embed(MANY))
    assert "texts have their vectors already" in capsys.readouterr().err
    assert not interrupted.exists()


def test_other_texts_do_not_go_on_in_its_file(interrupted, command, encoder, capsys):
    assert_close(command(lines(MANY[1:])), encoder.embed(MANY[1:]))
    assert f"other texts or settings: {interrupted}" in capsys.readouterr().err
    assert interrupted.exists()


def test_other_weights_do_not_go_on_in_its_file(interrupted, command, encoder, monkeypatch):
    launch = encoder.runner.launch
    monkeypatch.setattr(encoder.runner, "launch", lambda inputs: lambda: -launch(inputs)())
    with pytest.raises(SystemExit, match="is from other weights"):
        command(lines(MANY))
