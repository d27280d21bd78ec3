"""Real clients, on their default settings, run a tool loop with a real model."""

import asyncio
import json

import pydantic
import pytest

from tests.server.servers import KEY, serving

pytestmark = [pytest.mark.hub, pytest.mark.rotated]

MODEL = "ibm-granite/granite-4.0-350m"
EVENTS = asyncio.Runner()  # The clients keep their connections from one run to the next.
QUESTIONS = "What is the weather in Bonn?", "What is the weather in Cork?"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Get the current weather in a city."}
# With a temperature of 0 by default, no client needs a setting for the answers to be repeatable.
PATCH = """
capacity.buckets = lambda *_: capacity.Buckets((1,), (64,))
jax.config.update("jax_disable_most_optimizations", False)
serve.defaults_of = lambda _: {"temperature": 0.0, "max_new_tokens": 80}
"""


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"{len(city) + 13} degrees and rainy"


class Weather(pydantic.BaseModel):
    city: str
    degrees: int


def with_openai(server, streams):
    """Each client yields the final answer to each question."""
    messages = []
    tools = [{"type": "function", "function": FUNCTION | {"parameters": PARAMETERS}}]
    options = {"model": "tiny", "messages": messages, "tools": tools}
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        while messages[-1]["role"] != "assistant":
            if streams:
                with server.client.chat.completions.stream(**options) as stream:
                    reply = stream.until_done().current_completion_snapshot
            else:
                reply = server.client.chat.completions.create(**options)
            messages.append((message := reply.choices[0].message).to_dict())
            for call in message.tool_calls or ():
                result = get_weather(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        yield message.content


def with_responses(server, streams):
    options = {
        "model": "tiny",
        "tools": [{"type": "function", "parameters": PARAMETERS, **FUNCTION}],
    }
    for given in QUESTIONS:
        while given:
            if streams:
                with server.client.responses.stream(input=given, **options) as stream:
                    response = stream.get_final_response()
            else:
                response = server.client.responses.create(input=given, **options)
            options["previous_response_id"] = response.id
            given = [
                {"type": "function_call_output", "call_id": item.call_id}
                | {"output": get_weather(**json.loads(item.arguments))}
                for item in response.output
                if item.type == "function_call"
            ]
        yield response.output_text


def with_anthropic(server, streams):
    messages = []
    options = {"model": "tiny", "messages": messages, "max_tokens": 80}
    options["tools"] = [FUNCTION | {"input_schema": PARAMETERS}]
    for given in QUESTIONS:
        while given:
            messages.append({"role": "user", "content": given})
            if streams:
                with server.anthropic.messages.stream(**options) as stream:
                    message = stream.get_final_message()
            else:
                message = server.anthropic.messages.create(**options)
            messages.append({"role": "assistant", "content": message.content})
            given = [
                {"type": "tool_result", "tool_use_id": x.id, "content": get_weather(**x.input)}
                for x in message.content
                if x.type == "tool_use"
            ]
        yield message.content[0].text


def with_openai_agents(server, streams, output_type=None):
    import agents

    agents.set_tracing_disabled(True)
    tools = [agents.function_tool(get_weather)]
    agent = agents.Agent("forecaster", model="tiny", tools=tools, output_type=output_type)

    async def answers():
        items, found = [], []
        for question in QUESTIONS:
            items.append({"role": "user", "content": question})
            if streams:
                result = agents.Runner.run_streamed(agent, items)
                assert [event async for event in result.stream_events()]
            else:
                result = await agents.Runner.run(agent, items)
            items = result.to_input_list()
            found.append(result.final_output)
        return found

    return EVENTS.run(answers())


def with_pydantic_ai(server, streams, provider="openai"):
    import pydantic_ai

    async def answers():
        agent = pydantic_ai.Agent(f"{provider}:tiny", tools=[get_weather])
        history, found = [], []
        for question in QUESTIONS:
            if streams:
                async with agent.run_stream(question, message_history=history) as result:
                    found.append(await result.get_output())
            else:
                found.append((result := await agent.run(question, message_history=history)).output)
            history = result.all_messages()
        return found

    return EVENTS.run(answers())


def with_pydantic_ai_as_anthropic(server, streams):
    return with_pydantic_ai(server, streams, "anthropic")


CLIENTS = [with_openai, with_responses, with_anthropic, with_openai_agents, with_pydantic_ai]
CLIENTS += [with_pydantic_ai_as_anthropic]


@pytest.mark.timeout(1200)
def test_each_client_runs_a_tool_loop_on_cached_prefixes(tmp_path, monkeypatch):
    with serving(MODEL, "--cache_tokens", "4096", patch=PATCH, cache=tmp_path) as server:
        server.wait_for("Ready")
        for name, path in ("OPENAI", "/v1"), ("ANTHROPIC", ""):
            monkeypatch.setenv(f"{name}_BASE_URL", server.url + path)
            monkeypatch.setenv(f"{name}_API_KEY", KEY)
        names = "time_to_first_token_seconds_count", "requests_cached_total"
        for client, streams in [(x, streams) for x in CLIENTS for streams in (False, True)]:
            before = [server.metric(name) for name in names]
            answers = list(client(server, streams))
            turns, hits = (server.metric(x) - old for x, old in zip(names, before, strict=True))
            assert ["17" in answer for answer in answers] == [True] * 2, (client, answers)
            assert turns == 4 and hits >= 3, (client, turns, hits)
        answers = with_openai_agents(server, False, Weather)
        assert answers == [Weather(city=city, degrees=17) for city in ("Bonn", "Cork")]
