import jax
import numpy as np
import pytest

import models
import pallas_kernels as pk
from infer import Engine, Request
from tests.checkpoints import edit_json, with_chat, with_tokenizer
from tests.infer.engines import (  # noqa: F401
    LETTERS,
    assert_greedy,
    exact_arithmetic,
    logits_of,
    small_engine,
)
from tests.support import KERNEL, runs_attention

PROMPTS = ["a", "the quick brown fox", "  x  "]  # A space has id 0, as padding does.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return with_tokenizer("mistral", tmp_path_factory.mktemp("engine"))


@pytest.fixture(scope="module")
def engine(folder):
    return small_engine(folder)


def encode(text):
    return [" abcdefghijklmnopqrstuvwxyz".index(letter) for letter in text]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mistral", "gpt2"])
def test_greedy_tokens_with_this_devices_buckets(name, tmp_path):
    folder = with_tokenizer(name, tmp_path)
    [result] = Engine.load(folder, "float32").generate("abc", max_new_tokens=23, ignore_eos=True)
    assert (len(result.token_ids), result.finish_reason) == (23, "length")
    assert_greedy(folder, encode("abc"), result)


@pytest.mark.slow
@runs_attention
def test_end_to_end_on_the_kernels(tmp_path):
    folder = with_tokenizer("llama3", tmp_path)
    with pk.use_implementation(KERNEL), pk.explain() as choices:
        results = small_engine(folder, "float16").generate(PROMPTS[:2], max_new_tokens=4)
    assert {choice.implementation for choice in choices} == {KERNEL}
    for prompt, result in zip(PROMPTS[:2], results, strict=True):
        assert_greedy(folder, encode(prompt), result, margin=0.05)


def test_an_engine_follows_the_implementation_that_is_set(engine):
    engine.generate("a", max_new_tokens=1)
    with pk.use_implementation("pallas"), pytest.raises(ValueError, match="cannot use"):
        engine.generate("a", max_new_tokens=1)
    assert engine.generate("a", max_new_tokens=1)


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


def test_seeds_give_the_tokens_of_earlier_releases(engine):
    results = engine.generate(["ab", "ab"], max_new_tokens=12, temperature=3, top_k=20, seed=5)
    assert [result.text for result in results] == ["hjed  xilu n", "zuwvhvpnwui"]


def test_text_ids_and_requests(engine):
    options = {"max_new_tokens": 5, "temperature": 2}
    [text], [longer] = (
        engine.generate("abc", **options | {"max_new_tokens": n}, seed=1) for n in (5, 9)
    )
    own = Request([1, 2, 3], max_new_tokens=9, seed=1)
    assert engine.generate(["abc", own, own], **options, seed=1) == [text, longer, longer]
    for prompt in [1, 2, 3], np.array([[1, 2, 3]]), Request("abc"):
        assert engine.generate(prompt, **options, seed=1, top_k=None) == [text]
    assert engine.generate([]) == []


def test_n_is_as_if_the_prompt_were_repeated(engine):
    options = {"max_new_tokens": 9, "temperature": 9, "seed": 0}
    assert engine.generate(["a", "b"], n=3, **options) == engine.generate([*"aaabbb"], **options)


def test_log_probabilities_are_the_models_own(engine, folder):
    prompt, options = encode(PROMPTS[1]), {"temperature": 3, "top_k": 9, "presence_penalty": 2}
    scored = Request(prompt, logprobs=3, prompt_logprobs=True)
    result, plain = engine.generate([scored, "a"], max_new_tokens=7, ignore_eos=True, **options)
    tokens = prompt + result.token_ids
    table = np.array(jax.nn.log_softmax(logits_of(folder, tokens[:-1])))
    expected = table[np.arange(len(table)), tokens[1:]]
    np.testing.assert_allclose(result.prompt_logprobs + result.logprobs, expected, atol=1e-4)
    for top, row in zip(result.top_logprobs, table[-7:], strict=True):
        assert top == pytest.approx({i: row[i] for i in row.argsort()[-3:]}, abs=1e-4)
    assert plain.logprobs is plain.top_logprobs is plain.prompt_logprobs is None


@pytest.mark.parametrize("length", [1, 64])
def test_a_prompt_that_is_only_scored_may_fill_the_context(engine, length):
    [result] = engine.generate("a" * length, max_new_tokens=0, prompt_logprobs=True)
    assert (len(result.prompt_logprobs), result.token_ids) == (length - 1, [])


def test_penalties_and_biases(engine, folder):
    penalties = {"repetition_penalty": 1.5, "presence_penalty": 0.3, "frequency_penalty": 0.2}
    tokens, biases = encode("hello"), {3: 2.5, "4": -np.inf}
    [result] = engine.generate(
        tokens, max_new_tokens=40, ignore_eos=True, logit_bias=biases, **penalties
    )
    for i, token in enumerate(result.token_ids):
        logits = logits_of(folder, tokens)[-1, :LETTERS]
        logits[[3, 4]] += 2.5, -np.inf
        logits[tokens] = np.where(logits > 0, logits / 1.5, logits * 1.5)[tokens]
        times = np.bincount(result.token_ids[:i], minlength=LETTERS)
        assert token == (logits - 0.3 * (times > 0) - 0.2 * times).argmax()
        tokens.append(token)


def test_stop_ids_and_ignoring_eos(tmp_path):
    engine = small_engine(with_chat("mistral", tmp_path))
    [ended] = engine.generate("a", logit_bias={27: 99}, logprobs=0)
    logprob = jax.nn.log_softmax(logits_of(tmp_path / "mistral", encode("a"))[-1])[27]
    assert (ended.logprobs, ended.end_token_id) == ([], 27)
    assert ended.end_logprob == pytest.approx(float(logprob), abs=1e-4)
    [going] = engine.generate("a", logit_bias={27: 99}, ignore_eos=True, max_new_tokens=3)
    [stopped] = engine.generate("a", logit_bias={5: 99}, stop_token_ids=[5])
    assert (ended.finish_reason, going.token_ids) == ("eos", [27] * 3)
    assert (stopped.finish_reason, stopped.token_ids, stopped.text) == ("stop", [], "")
    assert (stopped.end_token_id, stopped.end_logprob, going.end_token_id) == (5, None, None)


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
    [result] = small_engine(folder).generate("a", **options)
    assert result.token_ids == whole.token_ids[: whole.token_ids.index(eos)]
    assert result.finish_reason == "eos"


def test_only_chat_applies_the_template(tmp_path):
    engine = small_engine(with_chat("mistral", tmp_path))
    answer = engine.chat([{"role": "user", "content": "hi"}], max_new_tokens=9)
    assert [answer] == engine.generate("u hi<end>a ", max_new_tokens=9)
    assert [answer] != engine.generate("hi", max_new_tokens=9)
    parts = [{"role": "user", "content": [{"type": "text", "text": text} for text in "hi"]}]
    both = engine.chat([parts, Request(parts, max_new_tokens=9)], max_new_tokens=0)
    assert [result.text for result in both] == ["", answer.text]
    assert engine.chat(parts, max_new_tokens=9, n=2) == [answer, answer]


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
        ([1.5], {}, "must be a string or a list of token ids"),
        (None, {}, "must be a string"),
        ([1, 48], {}, "id 48, but the ids are 0 to 47"),
        ([-1], {}, "id -1"),
        ([], {}, "0 tokens"),
        ([{"role": "user", "content": "a"}], {}, "messages go to chat"),
        ("a", {"n": 2}, "n must be 1"),
        ("a", {"logprobs": 21}, "logprobs must be 0 to 20"),
        ("a", {"logit_bias": {28: 1}}, "logit_bias has the id 28"),
        ("a", {"logit_bias": {1: float("nan")}}, "logit_bias"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty"),
        ("a", {"temperature": "1"}, "temperature"),
        ("a", {"tools": [{}]}, "tools is an option of chats"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 0}, "top_p"),
        ("a", {"max_new_tokens": 2.5}, "max_new_tokens"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"temprature": 1}, "'temprature'; the nearest is 'temperature'"),
    ],
)
def test_bad_input_is_refused_at_once(engine, prompt, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        engine.stream(prompt, **options)


def test_logits_that_are_not_finite_are_an_error(folder):
    engine = small_engine(folder)
    model = models.load(folder, "float32")
    engine.update_weights(jax.tree.map(lambda weight: weight * np.nan, model))
    with pytest.raises(FloatingPointError, match="not finite after 2 tokens"):
        engine.generate("ab", max_new_tokens=1)
    with pytest.raises(FloatingPointError):
        list(engine.stream("ab", max_new_tokens=1))
    engine.update_weights(model)
    assert len(engine.generate("ab", max_new_tokens=1)[0].token_ids) == 1
