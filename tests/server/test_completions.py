"""Through OpenAI's own client, against a server process."""

import numpy as np
import pytest
from openai.types import Completion

from tests.infer.engines import logits_of
from tests.server.servers import CONTEXT


@pytest.fixture
def complete(server):
    return lambda prompt, **k: server.client.completions.create(model="tiny", prompt=prompt, **k)


def test_models(server):
    [model] = server.client.models.list()
    assert model == server.client.models.retrieve("tiny")
    assert (model.id, model.object, model.max_model_len) == ("tiny", "model", CONTEXT)


@pytest.mark.parametrize("prompt", ["the old", [5, 6, 7], ["é 東京", "a"], [[5, 6], [9]]])
def test_every_option_reaches_the_engine_whole_or_streamed(prompt, complete, engine):
    options = {"temperature": 0.9, "top_p": 0.9, "seed": 3, "n": 2, "stop": ["e", "zz"]}
    options |= {"presence_penalty": 0.5, "frequency_penalty": 0.2, "logit_bias": {"70": 2}}
    others = {"top_k": 50, "min_p": 0.01, "repetition_penalty": 1.2, "stop_token_ids": [71]}
    expected = engine.generate(prompt, max_new_tokens=12, **options, **others)
    reasons = [{"eos": "stop"}.get(each.finish_reason, each.finish_reason) for each in expected]

    whole = complete(prompt, max_tokens=12, **options, extra_body=others)
    Completion.model_validate(whole.to_dict(), strict=True)
    assert [each.text for each in whole.choices] == [each.text for each in expected]
    assert [each.finish_reason for each in whole.choices] == reasons

    others |= {"max_completion_tokens": 12, "stream_options": {"include_usage": True}}
    *chunks, last = complete(prompt, stream=True, **options, extra_body=others)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for i, choice in enumerate(whole.choices):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == i]
        assert "".join(each.text for each in own) == choice.text
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [reasons[i]]


def test_options_left_out_are_the_checkpoints(complete, engine):
    [expected] = engine.generate([5], seed=1, temperature=0.5, top_k=3, max_new_tokens=16)
    assert complete([5], seed=1, top_p=None).choices[0].text == expected.text
    greedy = complete([5], top_p=0, seed=-1, extra_body={"top_k": -1}).choices[0].text
    assert greedy == engine.generate([5], max_new_tokens=16)[0].text != expected.text


@pytest.mark.parametrize("new", [0, 1])
def test_echo_scores_the_prompt_and_even_a_closing_eos(new, complete, engine, folder):
    text, [eos] = "the 東京 price", engine.tokenizer.eos_ids
    ids = engine.tokenizer.encode(text, 99)
    reply = complete(text, echo=True, logprobs=2, max_tokens=new, logit_bias={eos: 100})
    [choice], logits = reply.choices, logits_of(folder, ids)
    scores = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    assert (choice.text, choice.finish_reason) == (text, "stop" if new else "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(ids), new)
    given = choice.logprobs
    assert given.token_logprobs[0] is given.top_logprobs[0] is None
    expected = [scores[i, token] for i, token in enumerate(ids[1:] + [eos] * new)]
    np.testing.assert_allclose(given.token_logprobs[1:], expected, atol=1e-4)
    best = [max(top.values()) for top in given.top_logprobs[1:]]
    np.testing.assert_allclose(best, scores.max(axis=1)[: len(best)], atol=1e-4)
    assert r"bytes:\xe6\x9d" in given.tokens
    for token, start in zip(given.tokens, given.text_offset, strict=True):
        assert token.startswith(("bytes:", "<")) or text[start:].startswith(token)


def test_offsets_count_a_special_token_that_the_text_names(complete):
    [choice] = complete("a</s>the old", echo=True, logprobs=0, max_tokens=1).choices
    *pairs, (_, last) = zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True)
    assert all(choice.text.startswith(token, start) for token, start in pairs if token != "<s>")
    assert last == len("a</s>the old")


def test_streamed_logprobs_join_to_the_whole(complete):
    options = {"echo": True, "logprobs": 1, "temperature": 0, "max_tokens": 9}
    [whole] = complete("the old", **options).choices
    pieces = [chunk.choices[0] for chunk in complete("the old", stream=True, **options)]
    assert "".join(piece.text for piece in pieces) == whole.text
    for name in "tokens", "text_offset":
        joined = [x for piece in pieces for x in getattr(piece.logprobs, name)]
        assert joined == getattr(whole.logprobs, name)


def test_metrics_count_tokens(server, complete):
    names = "prompt_tokens_total", "generated_tokens_total", "time_to_first_token_seconds_count"
    before = [server.metric(name) for name in names]
    complete([5, 6, 7], max_tokens=5, n=2, extra_body={"ignore_eos": True})
    assert [server.metric(n) - old for n, old in zip(names, before, strict=True)] == [3, 10, 2]
    assert server.metric("cache_pages") == 128
