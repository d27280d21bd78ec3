"""`/v1/responses`, through OpenAI's own client and types."""

import json

import jsonschema
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from infer.server import history
from infer.server.errors import ApiError
from tests.server.servers import HELLO, SCHEMA, thinking_briefly

WEATHER = {"type": "function", "name": "weather", "parameters": SCHEMA, "strict": True}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def essence(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output], response.status


@pytest.fixture
def ask(server):
    """Asks twice, and holds the stream and its deltas to the whole reply."""

    def ask(**options):
        options = {"model": "tiny", "input": "hello", "max_output_tokens": 300} | options
        options["extra_body"] = {"seed": 0} | options.get("extra_body", {})
        whole = server.client.responses.create(**options)
        Response.model_validate(whole.to_dict(), strict=True)
        events = list(server.client.responses.create(stream=True, **options))
        assert [EVENT.validate_python(x.to_dict()).sequence_number for x in events] == [
            *range(len(events))
        ]
        assert essence(events[-1].response) == essence(whole)
        for index, item in enumerate(whole.output):
            own = [x for x in events if getattr(x, "output_index", None) == index]
            text = item.arguments if item.type == "function_call" else item.content[0].text
            assert "".join(getattr(x, "delta", "") for x in own) == text
            assert (own[0].type, own[-1].type) == (
                "response.output_item.added",
                "response.output_item.done",
            )
        return whole

    return ask


def test_a_plain_answer_is_the_engines(ask, engine):
    response = ask(instructions="be brief", temperature=0, max_output_tokens=9)
    expected = engine.chat([{"role": "system", "content": "be brief"}, *HELLO], max_new_tokens=9)
    assert (response.output_text, response.status) == (expected.text, "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert response.usage.output_tokens == 9


def test_reasoning_and_then_json(ask, engine):
    text = {"format": {"type": "json_schema", "name": "trip", "schema": SCHEMA, "strict": True}}
    response = ask(text=text, extra_body=thinking_briefly(engine))
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    jsonschema.validate(json.loads(response.output_text), SCHEMA)


def test_a_call_comes_back_as_input_or_from_the_store(ask, engine):
    choice = {"type": "function", "name": "weather"}
    first = ask(tools=[WEATHER], tool_choice=choice, extra_body=thinking_briefly(engine))
    assert [item.type for item in first.output] == ["reasoning", "function_call"]
    jsonschema.validate(json.loads(first.output[1].arguments), SCHEMA)
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "rain"}
    options = {"tools": [WEATHER], "max_output_tokens": 5}
    given = ask(input=[*HELLO, *first.output, result], **options)
    stored = ask(input=[result], previous_response_id=first.id, **options)
    assert essence(given) == essence(stored)
    assert given.usage.input_tokens == stored.usage.input_tokens > first.usage.input_tokens
    assert stored.usage.input_tokens_details.cached_tokens >= 64


def test_the_fields_that_codex_sends(ask):
    parts = [{"type": "input_text", "text": "hello"}]
    options = {
        "input": [{"type": "message", "role": x, "content": parts} for x in ("developer", "user")]
    }
    options |= {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "a"}
    options |= {"reasoning": {"effort": "low", "summary": "auto"}, "text": {"verbosity": "low"}}
    unstored = ask(max_output_tokens=2, extra_body={"client_metadata": {}}, **options)
    with pytest.raises(openai.BadRequestError, match="is not stored"):
        ask(previous_response_id=unstored.id)


@pytest.mark.parametrize(
    ("change", "field", "named"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools[0]", "web_search"),
        ({"tool_choice": {"type": "mcp"}}, "tool_choice", "mcp"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]", "item_reference"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0]",
            "input_image",
        ),
        ({"input": [{"role": "king", "content": "a"}]}, "input", "'user'"),
        ({"input": "é" * 3000}, "input", "context"),
        ({"background": True}, "background", "False"),
        ({"conversation": "a"}, "conversation", "support"),
        ({"text": {"format": {"type": "grammar"}}}, "text.format", "json_schema"),
    ],
)
def test_refusals_name_their_cause(change, field, named, server):
    status, text = server.send("/v1/responses", {"input": "a"} | change)
    error = json.loads(text)["error"]
    assert (status, error["param"]) == (400, field) and named in error["message"]


def test_the_store_drops_what_was_used_longest_ago(monkeypatch):
    monkeypatch.setattr(history, "_MOST_BYTES", 99)
    store = history.History()
    for name in "abc":
        store.add(name, [{"text": name * 30}])
        store.of("a")
    with pytest.raises(ApiError, match="'b' is not stored"):
        store.of("b")
