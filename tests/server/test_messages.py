"""`/v1/messages`, through Anthropic's own client and types."""

import json

import anthropic
import jsonschema
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.server.servers import HELLO, SCHEMA, thinking_briefly

WEATHER = {"name": "weather", "input_schema": SCHEMA}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
THINKS = {"type": "enabled", "budget_tokens": 1024}


def essence(message):
    keys = {"type", "text", "thinking", "name", "input"}
    blocks = [block.model_dump(include=keys) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


@pytest.fixture
def ask(server):
    """Asks whole and streamed, and holds the stream, as the client joins it, to the whole reply."""

    def ask(messages=HELLO, extra=None, **options):
        options = {"model": "tiny", "messages": messages, "max_tokens": 300} | options
        options["extra_body"] = {"seed": 0} | (extra or {})
        whole = server.anthropic.messages.create(**options)
        Message.model_validate(whole.to_dict(), strict=True)
        with server.anthropic.messages.stream(**options) as stream:
            assert essence(stream.get_final_message()) == essence(whole)
        for event in server.anthropic.messages.create(stream=True, **options):
            EVENT.validate_python(event.to_dict())
        return whole

    return ask


def test_system_blocks_a_prefill_and_a_stop_sequence(ask, engine):
    texts = "x-anthropic-billing-header: a", "be", "brief"
    system = [{"type": "text", "text": x, "cache_control": {"type": "ephemeral"}} for x in texts]
    messages = [*HELLO, {"role": "assistant", "content": "the"}]
    same = [{"role": "system", "content": "be\nbrief"}, *messages]
    options = {"temperature": 0.5, "top_k": 3, "seed": 0, "continue_final_message": True}
    text = engine.chat(same, max_new_tokens=9, **options).text
    message = ask(messages, system=system, max_tokens=9, metadata={"user_id": "a"})
    assert (message.content[0].text, message.stop_reason) == (text, "max_tokens")
    stopped = ask(messages, system=system, stop_sequences=["never", text[-2:]])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", text[-2:])


def test_thinking_a_call_and_its_result(ask, server, engine):
    options = {"tools": [WEATHER], "thinking": THINKS}
    choice = {"type": "any", "disable_parallel_tool_use": True}
    first = ask(extra=thinking_briefly(engine), tool_choice=choice, **options)
    thinking, call = first.content
    assert (thinking.type, call.name, first.stop_reason) == ("thinking", "weather", "tool_use")
    jsonschema.validate(call.input, SCHEMA)
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": "a"}],
    }
    messages = [*HELLO, {"role": "assistant", "content": first.content}]
    messages.append({"role": "user", "content": [result, {"type": "text", "text": "And?"}]})
    usage = ask(messages, max_tokens=3, **options).usage
    counted = server.anthropic.messages.count_tokens(model="tiny", messages=messages, **options)
    assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens
    assert usage.cache_read_input_tokens >= 64


def test_a_limit_past_the_context_ends_the_answer_there(server):
    messages = [{"role": "user", "content": "é" * 2000}]
    body = {"messages": messages, "max_tokens": 32_000, "ignore_eos": True}
    reply = json.loads(server.send("/v1/messages", body)[1])
    assert reply["stop_reason"] == "model_context_window_exceeded"


def test_json_by_schema(ask):
    [block] = ask(output_config={"format": {"type": "json_schema", "schema": SCHEMA}}).content
    jsonschema.validate(json.loads(block.text), SCHEMA)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_2025"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "'image'"),
        ({"messages": [{"role": "user", "content": "é" * 3000}]}, "prompt is too long"),
        ({"tool_choice": {"type": "tool", "name": "absent"}}, "absent"),
        ({"mcp_servers": []}, "mcp_servers"),
    ],
)
def test_refusals_have_anthropics_shape(change, named, server):
    status, text = server.send(
        "/v1/messages?beta=true", {"messages": HELLO, "max_tokens": 1} | change
    )
    reply = anthropic.types.ErrorResponse.model_validate_json(text)
    assert (status, reply.error.type) == (400, "invalid_request_error")
    assert named in reply.error.message


def test_a_wrong_key(server):
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        server.anthropic.with_options(api_key="7").messages.count_tokens(
            model="tiny", messages=HELLO
        )
