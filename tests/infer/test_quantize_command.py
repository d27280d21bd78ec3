"""`infer.quantize`, `infer.perplexity`, and generating from what they make."""

import json
import os
import signal

import jax
import numpy as np
import pytest

import models
import pallas_kernels as pk
from infer import Engine, generate, perplexity, quantize
from models.files.new_folder import new_folder
from models.nn.linear import linears
from tests.checkpoints import QUANTIZED, with_chat, with_tokenizer
from tests.models.test_checkpoints import assert_matches_transformers
from tests.models.test_quantized import logits_of
from tests.train.runs import on_cpu

TEXT = "the quick brown fox jumps over the lazy dog and then naps " * 12
EXACT = "--dtype=float32", "--implementation=xla"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


@pytest.fixture
def base(tmp_path):
    return with_tokenizer("base", tmp_path, QUANTIZED)


def saved(source, *flags, name="out"):
    given = f"--model={source}", f"--out_dir={source.parent / name}", *EXACT, *flags
    quantize.main(list({flag.partition("=")[0]: flag for flag in given}.values()))
    return source.parent / name


def ids(text):
    return np.array([" abcdefghijklmnopqrstuvwxyz".index(letter) for letter in text])


@pytest.mark.sample(1)
@pytest.mark.parametrize("scheme", ["int4", "int8", "fp8", "int4+head"])
@pytest.mark.parametrize("name", ["llama3", "gpt2"])
def test_a_saved_model_has_the_weights_of_one_quantized_on_load(name, scheme, tmp_path):
    """It is saved in float32, as on a CPU, and opened in bfloat16, as on a GPU."""
    source = with_tokenizer(name, tmp_path)
    opened = models.load(saved(source, f"--quantize={scheme}"), "bfloat16")
    direct = models.load(source, "bfloat16", scheme)
    jax.tree.map(np.testing.assert_array_equal, opened, direct)


@pytest.mark.slow
def test_zero_points_and_group_size_are_saved(base):
    layer = models.load(saved(base, "--zero_points", "--group_size=64"), "float32").layers[0].mlp
    dense = models.load(base, "float32").layers[0].mlp.down_proj.matrix
    direct = pk.quantize(dense.T, 4, 64, symmetric=False, dtype="bfloat16").astype("float32")
    np.testing.assert_array_equal(pk.dequantize(layer.down_proj.matrix), pk.dequantize(direct))


@pytest.mark.parametrize("name", ["int4", "fp8"])
def test_models_saved_in_format_1_open(name):
    """Their logits are from transformers, which read these very folders."""
    assert_matches_transformers(QUANTIZED / f"format-1-{name}")


@pytest.mark.slow
def test_calibration_brings_the_logits_closer(base, text):
    tokens = ids("a lazy fox naps over the quick dog")[None]
    right = logits_of(models.load(base, "float32"), tokens)

    def error(folder):
        model = models.load(folder, "float32")
        assert all(layer.is_quantized for layer in linears(model).values())
        return np.linalg.norm(logits_of(model, tokens) - right)

    assert error(saved(base, f"--calibration={text}", name="tuned")) < 0.7 * error(saved(base))


@pytest.mark.slow
def test_generating(base, capsys):
    generate.main(
        [f"--model={base}", "--quantize=int4", "--prompt=abc", "--max_new_tokens=9", *EXACT]
    )
    printed = capsys.readouterr().out
    with pk.use_implementation("xla"):
        [result] = Engine.load(saved(base), "float32").generate("abc", max_new_tokens=9)
    assert printed == result.text + "\n"
    assert len(result.token_ids) == 9


@pytest.mark.sample(1)
@pytest.mark.parametrize("count", [2, 41, 50])
def test_perplexity_counts_every_token_but_each_windows_first(base, text, count, capsys):
    perplexity.main(
        [f"--model={base}", f"--text={text}", "--window=20", f"--max_tokens={count}", *EXACT]
    )
    model, losses = models.load(base, "float32"), []
    for window in np.split(ids(TEXT[:count]), range(20, count, 20)):
        log_probabilities = jax.nn.log_softmax(logits_of(model, window[None])[0])
        losses += list(-log_probabilities[np.arange(len(window) - 1), window[1:]])
    assert float(capsys.readouterr().out) == pytest.approx(np.exp(np.mean(losses)), 5e-3)


def test_perplexity_of_chats_is_that_of_their_answers(tmp_path, capsys):
    base = with_chat("llama3", tmp_path)
    rows = [{"prompt": "hi", "completion": answer} for answer in ("yes", "no thanks")]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    perplexity.main([f"--model={base}", f"--text={tmp_path / 'chats.jsonl'}", *EXACT])
    model, prompt, scores = models.load(base, "float32"), [*ids("u hi"), 27, *ids("a ")], []
    for row in rows:
        tokens = np.array([*prompt, *ids(row["completion"]), 27])
        logprobs = jax.nn.log_softmax(logits_of(model, tokens[None])[0])
        scores += list(logprobs[np.arange(len(tokens) - 1), tokens[1:]][len(prompt) - 1 :])
    assert float(capsys.readouterr().out) == pytest.approx(np.exp(-np.mean(scores)), 1e-3)


def test_the_working_folder_is_filled_and_not_replaced(base, tmp_path, monkeypatch):
    (tmp_path / "out" / "lost+found").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "out")
    quantize.main([f"--model={base}", "--out_dir=.", "--quantize=int8"])
    assert not [name for name in os.listdir() if name.startswith(".")]
    assert linears(models.load(".")).popitem()[1].is_quantized


@pytest.mark.parametrize("exists", [False, True])
def test_sigterm_leaves_nothing(exists, base, tmp_path, monkeypatch):
    out = tmp_path / "parent" / "out"
    (out if exists else out.parent).mkdir(parents=True)
    monkeypatch.setattr(quantize, "copy_tokenizer", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        quantize.main([f"--model={base}", f"--out_dir={out}", "--quantize=int8"])
    assert list(out.parent.rglob("*")) == [out] * exists


def test_what_a_kill_left_is_removed_by_the_next_attempt(tmp_path):
    (stale := tmp_path / ".out.pallas-kernels-partial" / "files").mkdir(parents=True)
    (stale / "old").touch()
    with new_folder(tmp_path / "out", "") as folder:
        (folder / "new").touch()
        with pytest.raises(ValueError, match="another process"), new_folder(tmp_path / "out", ""):
            pass
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "new"]


@pytest.mark.slow
def test_perplexity_sees_the_rounding_of_the_cache(base, text, capsys):
    for quantize_as in "none", "cache":
        perplexity.main([f"--model={base}", f"--text={text}", f"--quantize={quantize_as}", *EXACT])
    exact, rounded = map(float, capsys.readouterr().out.split())
    assert exact != rounded == pytest.approx(exact, 0.05)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--quantize=fp8+cache", "not stored"),
        ("--quantize=int3", "one of int8, int4, fp8"),
        ("--group_size=100", "32, 64 or 128"),
        ("--calibration=missing.txt", "missing.txt"),
        ("--calibration_tokens=2000000", "must be 1 to 1048576"),
        ("--out_dir={base}", "is not empty"),
        (f"--model={QUANTIZED / 'awq'}", "quantized already"),
    ],
)
def test_a_refused_quantization_leaves_nothing(base, flag, message):
    before = sorted(base.parent.rglob("*"))
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        saved(base, flag.format(base=base))
    assert sorted(base.parent.rglob("*")) == before


@pytest.mark.parametrize(
    ("content", "flag", "message"),
    [
        (b"a", "--window=8", "a score needs 2"),
        ("abc".encode("utf-16"), "--window=8", "not UTF-8"),
        (b"abc", "--window=65", "exceeds the model's context of 64"),
        (b"abc", "--window=1", "at least 2"),
    ],
)
def test_refused_perplexities(base, text, content, flag, message):
    text.write_bytes(content)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        perplexity.main([f"--model={base}", f"--text={text}", flag])


@on_cpu
@pytest.mark.parametrize(("scheme", "warns"), [("int8", True), ("none", False)])
def test_a_cpu_warns_that_quantized_weights_are_slow(scheme, warns, tmp_path, capsys):
    model = with_tokenizer("llama3", tmp_path)
    generate.main([f"--model={model}", f"--quantize={scheme}", "--prompt=a", "--max_new_tokens=0"])
    assert ("run several times slower" in capsys.readouterr().err) == warns
