"""`/v1/responses`: translates a request of OpenAI's Responses API into a chat."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import ConfigDict, Field

from infer.chat.messages import THINKING, append_joined, parts_of
from infer.server.bodies import ChatBody, Count, Object, RequestBody, Sampling, TopCount
from infer.server.errors import bad, renaming
from infer.server.reply import Json, Reply
from infer.server.routes.answers import answers
from infer.server.routes.response_events import ResponseReply
from infer.server.served import Served

_FIELDS = {"messages": "input", "response_format": "text.format", "max_tokens": "max_output_tokens"}
_TEXTS = "input_text", "output_text", "text", "reasoning_text", "summary_text"
_FUNCTION_KEYS = "name", "description", "parameters", "strict"
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature"}
_ECHOED |= {"previous_response_id", "store", "tool_choice", "tools", "top_p", "truncation"}


class Text(Object):
    format: dict[str, Any] = Field(default={"type": "text"})


class Reasoning(Object):
    effort: str | None = None


class ResponsesBody(RequestBody, Sampling):
    model_config = ConfigDict(extra="forbid")

    input: str | list[dict[str, Any]] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: list[dict[str, Any]] = Field([], max_length=128)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: dict[str, Any] = Field({})
    max_output_tokens: Count | None = None
    top_logprobs: TopCount | None = None
    include: list[str] = Field([])
    stream: bool = False
    background: Literal[False] = False
    truncation: Literal["disabled", "auto"] = "disabled"
    metadata: dict[str, str] | None = None
    # Hints to OpenAI's own service, which change nothing here.
    client_metadata: Any = None
    max_tool_calls: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    stream_options: Any = None
    user: Any = None

    @property
    def may_need_a_grammar(self) -> bool:
        return bool(self.tools) or self.text.format.get("type") != "text"


def prepare(served: Served, body: ResponsesBody) -> Reply:
    history = served.history.of(body.previous_response_id) if body.previous_response_id else []
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    messages = _messages([*history, *items], len(history))
    if body.instructions:
        messages.insert(0, {"role": "system", "content": body.instructions})
    output = body.text.format
    with renaming(_FIELDS):
        chat = ChatBody.of(
            body,
            messages=messages,
            tools=[_tool(tool, f"tools[{i}]") for i, tool in enumerate(body.tools)],
            tool_choice=_tool_choice(body.tool_choice),
            parallel_tool_calls=body.parallel_tool_calls,
            response_format={"type": output.get("type"), "json_schema": output},
            reasoning_effort=body.reasoning.effort,
            chat_template_kwargs=body.chat_template_kwargs,
            max_tokens=body.max_output_tokens,
            logprobs="message.output_text.logprobs" in body.include or bool(body.top_logprobs),
            top_logprobs=body.top_logprobs,
            stream=body.stream,
        )
        choices = answers(served, chat)

    def on_end(response: Json) -> None:
        if body.store:
            served.history.add(response["id"], [*history, *items, *response["output"]])

    echoed = body.model_dump(include=_ECHOED) | {"model": served.name, "text": {"format": output}}
    return ResponseReply(chat, choices, echoed, on_end)


def _tool(tool: Any, field: str) -> Json:
    if (kind := tool.get("type") if isinstance(tool, dict) else None) != "function":
        raise bad(field, f"only function tools are supported, not {kind!r:.80}")
    return {"type": "function", "function": {key: tool.get(key) for key in _FUNCTION_KEYS}}


def _tool_choice(choice: str | Json) -> str | Json:
    match choice:
        case str():
            return choice
        case {"type": "allowed_tools", "tools": list(tools)}:
            allowed = {
                "mode": choice.get("mode"),
                "tools": [_tool(x, "tool_choice") for x in tools],
            }
            return {"type": "allowed_tools", "allowed_tools": allowed}
    return _tool(choice, "tool_choice")


def _messages(items: list[Json], stored: int) -> list[Json]:
    """Returns the messages of a list of items. Those that one answer made are joined again."""
    messages: list[Json] = []
    for i, item in enumerate(items):
        message = _message(item, f"input[{i - stored}]")
        if message["role"] == "assistant":
            append_joined(messages, message)
        else:
            messages.append(message)
    return messages


def _message(item: Json, field: str) -> Json:
    match item.get("type") or "message", item:
        case "message", {"role": str(role)}:
            return {"role": role, "content": _content(item.get("content"), field)}
        case "reasoning", _:
            thinking = "\n".join(_texts(item.get("content") or item.get("summary"), field))
            if item.get("encrypted_content") and not thinking:
                raise bad(field, "another service's encrypted_content cannot be read")
            return {"role": "assistant", "content": "", THINKING: thinking}
        case "function_call", {"call_id": str(call_id), "name": str(), "arguments": str()}:
            function = {key: item[key] for key in ("name", "arguments")}
            call = {"id": call_id, "function": function}
            return {"role": "assistant", "content": "", "tool_calls": [call]}
        case "function_call_output", {"call_id": str(call_id), "output": output}:
            return {"role": "tool", "tool_call_id": call_id, "content": _content(output, field)}
    raise bad(field, f"this item of type {item.get('type')!r:.80} is malformed or unsupported")


def _content(content: Any, field: str) -> str | list[Json]:
    """Returns a text, or a chat's parts if some part is an image."""
    parts = []
    for part in parts_of(content):
        match part:
            case {"type": "input_image", "image_url": str(url)}:
                parts.append({"type": "image", "url": url})
            case _:
                parts += [{"type": "text", "text": text} for text in _texts([part], field)]
    is_text = all(part["type"] == "text" for part in parts)
    return "\n".join(part["text"] for part in parts) if is_text else parts


def _texts(content: Any, field: str) -> Iterator[str]:
    for part in parts_of(content):
        match part:
            case {"type": kind, "text": str(text)} if kind in _TEXTS:
                yield text
            case {"type": "refusal", "refusal": str(text)}:
                yield text
            case _:
                kind = part.get("type") if isinstance(part, dict) else None
                raise bad(field, f"a part of type {kind!r:.80} is malformed or unsupported")
