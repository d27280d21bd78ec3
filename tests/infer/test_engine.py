import jax
import numpy as np
import pytest

import models
import pallas_kernels as pk
from infer import Engine
from infer.engine import decoder
from tests.checkpoints import edit_json, with_chat, with_tokenizer
from tests.support import KERNEL, runs_attention

PROMPTS = ["a", "the quick brown fox", "  x  "]  # A space has id 0, as padding does.


@pytest.fixture(autouse=True)
def exact_arithmetic():
    with pk.use_implementation("xla"), jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return with_tokenizer("mistral", tmp_path_factory.mktemp("engine"))


@pytest.fixture(scope="module")
def engine(folder):
    return Engine.load(folder, "float32")


def encode(text):
    return [" abcdefghijklmnopqrstuvwxyz".index(letter) for letter in text]


def assert_greedy(folder, prompt, result, margin=1e-4):
    logits = models.load(folder, "float32")([encode(prompt) + result.token_ids[:-1]])
    logits = np.array(logits)[0, len(prompt) - 1 :, :28]
    chosen = logits[np.arange(len(logits)), result.token_ids]
    np.testing.assert_allclose(chosen, logits.max(axis=1), atol=margin)


@pytest.mark.parametrize("steps", [1, 5])
def test_greedy_tokens_while_the_cache_grows(folder, steps, monkeypatch):
    monkeypatch.setattr(decoder, "_SHORTEST_PROMPT", 4)
    monkeypatch.setattr(decoder, "_SMALLEST_CACHE", 16)
    monkeypatch.setattr(decoder, "_steps_per_call", lambda: steps)
    [result] = Engine.load(folder, "float32").generate(["abc"], max_new_tokens=23)
    assert (len(result.token_ids), result.finish_reason) == (23, "length")
    assert_greedy(folder, "abc", result)


@runs_attention
def test_end_to_end_on_the_kernels(tmp_path):
    folder = with_tokenizer("llama3", tmp_path)
    with pk.use_implementation(KERNEL), pk.explain() as choices:
        results = Engine.load(folder, "float16").generate(PROMPTS[:2], max_new_tokens=4)
    assert {choice.implementation for choice in choices} == {KERNEL}
    for prompt, result in zip(PROMPTS[:2], results, strict=True):
        assert_greedy(folder, prompt, result, margin=0.05)


@pytest.mark.parametrize("options", [{}, {"temperature": 1.5, "seed": 7}], ids=str)
def test_each_row_is_as_if_alone(engine, options):
    alone = [engine.generate(prompt, max_new_tokens=50, **options)[0] for prompt in PROMPTS]
    assert engine.generate(PROMPTS, max_new_tokens=50, **options) == alone
    assert [result.finish_reason for result in alone] == ["length", "context", "length"]
    assert len(alone[1].token_ids) == 64 - len(PROMPTS[1])


def test_seeds_and_repeats(engine):
    def sample(seed):
        return engine.generate(["a"] * 3, max_new_tokens=30, temperature=9, seed=seed)

    results = sample(1)
    assert results == sample(1) != sample(2)
    assert sample(None) != sample(None)
    assert len({result.text for result in results}) == 3
    assert max(max(result.token_ids) for result in results) < 28  # The tokenizer has no more.


def test_more_prompts_than_one_batch(engine, monkeypatch):
    whole = engine.generate(PROMPTS * 2, max_new_tokens=5, temperature=2, seed=0)
    monkeypatch.setattr("infer.engine.api._BATCH", 3)
    assert engine.generate(PROMPTS * 2, max_new_tokens=5, temperature=2, seed=0) == whole
    assert engine.generate([]) == []


def test_new_prompts_and_values_of_settings_compile_nothing(engine, caplog):
    engine.generate("abcde", max_new_tokens=3)
    engine.generate("abcde", max_new_tokens=3, temperature=2, top_k=9, top_p=0.9)
    with jax.log_compiles():
        engine.generate("abcdef", max_new_tokens=9, top_k=3)
        engine.generate("abcdefg", max_new_tokens=20, temperature=1, top_k=3, top_p=0.5, seed=1)
    assert "Compiling" not in caplog.text


def test_stop_strings_and_streaming(engine):
    options = {"max_new_tokens": 30, "temperature": 9, "seed": 0}
    [whole] = engine.generate("a", **options)
    stop = whole.text[10:13]
    stream = engine.stream("a", stop=["never there", stop], **options)
    assert "".join(stream) == stream.completion.text == whole.text.partition(stop)[0]
    assert stream.completion.finish_reason == "stop"


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_any_of_several_eos_ids(engine, file, tmp_path):
    options = {"max_new_tokens": 20, "temperature": 9, "seed": 0}
    [whole] = engine.generate("a", **options)
    eos, folder = whole.token_ids[8], with_tokenizer("mistral", tmp_path)
    edit_json(folder / file, lambda settings: settings.update(eos_token_id=[47, eos]))
    [result] = Engine.load(folder, "float32").generate("a", **options)
    assert result.token_ids == whole.token_ids[: whole.token_ids.index(eos)]
    assert result.finish_reason == "eos"


def test_only_chat_applies_the_template(tmp_path):
    engine = Engine.load(with_chat("mistral", tmp_path), "float32")
    answer = engine.chat([{"role": "user", "content": "hi"}], max_new_tokens=9)
    assert [answer] == engine.generate("u hi<end>a ", max_new_tokens=9)
    assert [answer] != engine.generate("hi", max_new_tokens=9)


def test_no_new_tokens(engine):
    [result] = engine.generate("a", max_new_tokens=0)
    assert (result.text, result.token_ids, result.finish_reason) == ("", [], "length")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "no token to start from"),
        ("a" * 64, {}, "64 tokens, but a context of 64"),
        pytest.param("a" * 10**7, {}, "cannot fit the context", id="huge"),
        ("a\udc80", {}, "surrogates"),
        ([1, 2], {}, "must be a string"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 0}, "top_p"),
        ("a", {"max_new_tokens": 2.5}, "max_new_tokens"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"temprature": 1}, "temprature"),
    ],
)
def test_bad_input_is_refused_at_once(engine, prompt, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        engine.stream(prompt, **options)
