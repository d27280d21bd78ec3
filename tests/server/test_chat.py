"""Chats, tools and JSON. The model is random, so all its order comes from grammars and biases."""

import copy
import dataclasses
import json
import pathlib
import re

import jsonschema
import pydantic
import pytest
from anthropic.types import ErrorResponse
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import ResponseFailedEvent

from infer.server.bodies import ChatBody
from infer.server.errors import ApiError
from infer.server.routes import chat, messages, responses
from infer.server.served import Served
from tests.server.servers import HELLO, LLAMA, SCHEMA, TOOLS, favouring, thinking_briefly

FORMAT = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
WEATHER = {"type": "function", "function": {"name": "weather"}}
STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]


@pytest.fixture
def ask(server):
    """Asks twice, and holds the stream, as the client joins it, to the whole reply."""

    def essence(choice):
        message = choice.message
        calls = [(c.function.name, c.function.arguments) for c in message.tool_calls or ()]
        thought = getattr(message, "reasoning_content", None)
        return message.content or "", thought, calls, choice.finish_reason

    def ask(messages=HELLO, **options):
        options = {"model": "tiny", "messages": messages, "seed": 0, "max_tokens": 300} | options
        whole = server.client.chat.completions.create(**options)
        ChatCompletion.model_validate(whole.to_dict(), strict=True)
        state = ChatCompletionStreamState()
        for chunk in server.client.chat.completions.create(stream=True, **options):
            state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True))
        joined = state.current_completion_snapshot.choices
        assert list(map(essence, joined)) == list(map(essence, whole.choices))
        return whole.choices

    return ask


def test_a_plain_answer_is_the_engines(ask, engine):
    messages = [{"role": "developer", "content": [{"type": "text", "text": "be </s> brief"}]}]
    [choice] = ask(messages, temperature=0, max_tokens=9, logprobs=True, top_logprobs=2)
    same = [{"role": "system", "content": "be </s> brief"}]
    expected = engine.chat(same, max_new_tokens=9, logprobs=2)
    entries = choice.logprobs.content
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert [each.logprob for each in entries] == pytest.approx(expected.logprobs, abs=1e-4)
    assert (
        bytes(b for each in entries for b in each.bytes).decode(errors="replace") == expected.text
    )
    assert {len(each.top_logprobs) for each in entries} == {2}


def test_json_by_schema(ask):
    choices = ask(response_format=FORMAT, n=3, reasoning_effort="none")
    assert len({choice.message.content for choice in choices}) > 1
    for choice in choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)


def test_any_json_object(ask, engine):
    closing = {engine.tokenizer.backend.token_to_id("}"): 50}
    [choice] = ask(
        response_format={"type": "json_object"}, logit_bias=closing, reasoning_effort="none"
    )
    assert json.loads(choice.message.content) == {}


@pytest.mark.parametrize("opened_by", ["template", "model"])
def test_thinking_comes_apart_and_before_the_json(opened_by, ask, engine):
    arguments = {"enable_thinking": True} if opened_by == "template" else {}
    biases = favouring(engine, end_think=3)
    if not arguments:
        biases |= favouring(engine, think=8)
    extra = {"chat_template_kwargs": arguments, "top_k": 0}
    options = {"temperature": 1, "frequency_penalty": 2, "logit_bias": biases, "extra_body": extra}
    [choice] = ask(response_format=FORMAT, **options)
    assert choice.message.reasoning_content
    assert "</think>" not in choice.message.reasoning_content
    jsonschema.validate(json.loads(choice.message.content), SCHEMA)


@pytest.mark.parametrize(
    "options",
    [
        {"tools": TOOLS, "tool_choice": WEATHER},
        {"tools": TOOLS[:1], "tool_choice": "required"},
        {"tools": STRICT, "parallel_tool_calls": False},
        {
            "tools": TOOLS,
            "tool_choice": {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "required", "tools": [WEATHER]},
            },
        },
    ],
)
def test_a_tool_is_called_and_its_result_taken(options, ask, engine):
    biases = favouring(engine, call=50, eos=20)
    [choice] = ask(logit_bias=biases, reasoning_effort="none", **options)
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "weather"
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    result = {"role": "tool", "tool_call_id": call.id, "content": "rain"}
    [after] = ask([*HELLO, choice.message, result], tools=TOOLS, tool_choice="none", max_tokens=3)
    assert after.message.tool_calls is None


def test_logprobs_are_those_of_the_content_whole_or_streamed(server, engine):
    extra = thinking_briefly(engine)
    options = {"model": "tiny", "messages": HELLO, "logprobs": True, "extra_body": extra}
    options |= {"response_format": FORMAT, "max_tokens": 300}
    [choice] = server.client.chat.completions.create(**options).choices
    spelled = bytes(byte for each in choice.logprobs.content for byte in each.bytes)
    assert choice.message.reasoning_content and spelled.decode() == choice.message.content
    chunks = [
        each.choices[0] for each in server.client.chat.completions.create(stream=True, **options)
    ]
    streamed = [entry.bytes for each in chunks if each.logprobs for entry in each.logprobs.content]
    assert streamed == [each.bytes for each in choice.logprobs.content]


def test_a_schema_that_is_not_strict_and_one_with_a_stop_string(ask):
    class Loose(pydantic.BaseModel):
        tags: set[int]
        path: pathlib.Path
        data: bytes
        key: pydantic.UUID4

    loose = {"type": "json_schema", "json_schema": {"schema": Loose.model_json_schema()}}
    [choice] = ask(response_format=loose, stop="tags", reasoning_effort="none")
    assert choice.message.content.replace(" ", "") == '{"'


def test_with_tools_the_model_sees_the_schema_of_its_answer(server):
    body = {"messages": HELLO, "tools": TOOLS[1:], "response_format": FORMAT}
    tokens = json.loads(server.send("/tokenize", body)[1])["tokens"]
    assert "maxLength" in json.loads(server.send("/detokenize", {"tokens": tokens})[1])["prompt"]


@pytest.mark.parametrize(
    ("extra", "pattern"),
    [
        ({"regex": r"^\d{2}/[a-c]$"}, r"\d\d/[a-c]"),
        ({"choices": ["yes", "no", "n/a"]}, "yes|no|n/a"),
        ({"structured_outputs": {"choice": ['"é"']}}, '"é"'),
        ({"structured_outputs": {"regex": "a\nb"}}, "a\nb"),
    ],
)
def test_a_pattern_or_a_list_of_choices(extra, pattern, ask, server, engine):
    [choice] = ask(extra_body=extra, reasoning_effort="none")
    [other] = server.client.completions.create(model="tiny", prompt="a", extra_body=extra).choices
    texts = [choice.message.content, other.text]
    if "structured_outputs" not in extra:
        texts.append(engine.chat(HELLO, **extra).text)
    assert all(re.fullmatch(pattern, text) for text in texts)


def test_min_tokens_and_a_continued_message(ask, server, engine):
    messages = [*HELLO, {"role": "assistant", "content": "the old"}]
    options = {"continue_final_message": True, "min_tokens": 5}
    options["logit_bias"] = favouring(engine, eos=99)
    expected = engine.chat(messages, **options)
    assert (len(expected.token_ids), expected.finish_reason) == (5, "eos")
    assert engine.render_chat(messages, continue_final_message=True).endswith("] the old")
    [choice] = ask(messages, temperature=0, extra_body=options)
    assert choice.message.content == expected.text


def test_the_engine_gives_a_message_and_holds_strict_tools(engine):
    biases = favouring(engine, call=50, eos=20, think=-50)
    message = engine.chat(HELLO, tools=STRICT, logit_bias=biases, max_new_tokens=130).message
    jsonschema.validate(json.loads(message["tool_calls"][0]["function"]["arguments"]), SCHEMA)


def test_tokens_are_those_of_the_engine_and_of_usage(server, engine):
    def post(path, **body):
        return json.loads(server.send(path, body)[1])

    reply = post("/tokenize", prompt="é a", return_token_strs=True)
    assert reply["tokens"] == engine.tokenize("é a") and reply["max_model_len"] == engine.context
    assert reply["count"] == len(reply["token_strs"]) == len(reply["tokens"])
    bare = post("/tokenize", prompt="é a</s>", add_special_tokens=False)["tokens"]
    assert post("/detokenize", tokens=bare) == {"prompt": "é a</s>"}
    tokens = post("/tokenize", messages=HELLO, tools=TOOLS)["tokens"]
    assert engine.detokenize(tokens) == engine.render_chat(HELLO, tools=TOOLS)
    usage = post("/v1/chat/completions", messages=HELLO, tools=TOOLS, max_tokens=1)["usage"]
    assert usage["prompt_tokens"] == len(tokens)
    assert post("/tokenize", prompt="é" * 3000)["count"] > engine.context
    assert post("/detokenize", tokens=[999])["error"]["param"] == "tokens"
    assert post("/tokenize")["error"]["param"] == "prompt"


def test_several_calls(ask, engine):
    biases = favouring(engine, eos=-50)
    options = {"tools": TOOLS[1:], "tool_choice": "required", "reasoning_effort": "none"}
    [choice] = ask(logit_bias=biases, max_tokens=130, **options)
    calls = choice.message.tool_calls
    assert len({call.id for call in calls}) == len(calls) > 1
    assert {(c.function.name, c.function.arguments.replace(" ", "")) for c in calls} == {
        ("time", "{}")
    }
    assert choice.finish_reason == "length"


def prepare(served, content):
    return chat.prepare(served, ChatBody.parse(content))


def served_with(engine, template):
    other = copy.copy(engine)
    tokenizer = dataclasses.replace(engine.tokenizer, template=template)
    other._intake = dataclasses.replace(engine._intake, tokenizer=tokenizer)
    return Served("tiny", other, {})


@pytest.mark.parametrize("options", [{"tools": TOOLS, "tool_choice": WEATHER}, {"tools": STRICT}])
def test_a_call_in_the_style_of_llama(options, engine):
    token = engine.tokenizer.backend.token_to_id
    biases = {token("<|python_tag|>"): 50, token("<think>"): -50}
    body = {"messages": HELLO, "logit_bias": biases, **options}
    reply = prepare(served_with(engine, LLAMA), json.dumps(body).encode())
    [result] = engine.completions([reply.choices[0].state])
    assert result.text.replace(" ", "").strip().startswith('{"name":"weather","parameters":{')
    [call] = reply.whole()["choices"][0]["message"]["tool_calls"]
    jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)


@pytest.mark.parametrize(
    ("route", "body", "kind"),
    [
        (responses, responses.ResponsesBody(input="a", stream=True), ResponseFailedEvent),
        (messages, messages.MessagesBody(messages=HELLO, max_tokens=9), ErrorResponse),
    ],
    ids=["responses", "messages"],
)
def test_a_failure_ends_a_stream_in_its_apis_shape(route, body, kind, engine):
    reply = route.prepare(Served("tiny", engine, {}), body)
    reply.choices[0].state.fail(FloatingPointError("not finite"))
    with pytest.raises(ApiError) as caught:
        list(reply.events())
    name, data, *_ = reply.line(reply.failure(caught.value)).splitlines()
    assert name == f"event: {kind.model_validate_json(data[6:]).type}" and "not finite" in data


def test_tools_in_another_style_are_refused(engine):
    body = json.dumps({"messages": HELLO, "tools": TOOLS}).encode()
    with pytest.raises(ApiError, match="calls them in a way that is not supported"):
        prepare(served_with(engine, "[TOOLS]{{ tools }}{{ messages }}"), body)


def test_json_in_the_final_channel_of_gpt_oss(engine):
    served = served_with(engine, "{# <|channel|>final<|message|> #}{{ messages }}")
    biases = {engine.tokenizer.backend.token_to_id("f"): 50}
    body = {"messages": HELLO, "response_format": FORMAT, "logit_bias": biases}
    reply = prepare(served, json.dumps(body).encode())
    [result] = engine.completions([reply.choices[0].state])
    assert result.text.startswith("<|channel|>final")
    jsonschema.validate(json.loads(reply.whole()["choices"][0]["message"]["content"]), SCHEMA)
