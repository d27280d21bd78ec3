"""`/v1/messages` and `/v1/messages/count_tokens`: Anthropic's API."""

import json
import math
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import ConfigDict, Field

from infer.chat.messages import THINKING, append_joined, parts_of
from infer.chat.scanner import Part
from infer.server.bodies import ChatBody, Count, Object, RequestBody, Sampling, Stops
from infer.server.errors import ApiError, bad, renaming
from infer.server.reply import Json, Reply, new_id
from infer.server.routes.answers import Answer, answers
from infer.server.routes.tokens import chat_ids
from infer.server.served import Served

# Claude Code opens its system text with this line. It differs in each request, and would keep any
# prefix from being reused.
_BILLING = "x-anthropic-billing-header:"
_FIELDS = {"stop": "stop_sequences", "response_format": "output_config.format"}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class Turn(Object):
    role: Literal["user", "assistant", "system"]
    content: str | list[dict[str, Any]]


class Tool(Object):
    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False


class ToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Object):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"


class OutputFormat(Object):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Object):
    format: OutputFormat | None = None


class CountBody(RequestBody, Sampling):
    model_config = ConfigDict(extra="forbid")

    messages: list[Turn] = Field(min_length=1, max_length=10_000)
    system: str | list[dict[str, Any]] = ""
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    max_tokens: Count | None = None
    stop_sequences: Stops = Field([])
    stream: bool = False
    # Hints to Anthropic's own service, which change nothing here.
    cache_control: Any = None
    context_management: Any = None
    diagnostics: Any = None
    inference_geo: Any = None
    metadata: Any = None
    service_tier: Any = None
    speed: Any = None

    @property
    def may_need_a_grammar(self) -> bool:
        return bool(self.tools or self.output_config.format or self.output_format)


class MessagesBody(CountBody):
    max_tokens: Count


class _Chat(ChatBody):
    @property
    def chose_its_limit(self) -> bool:
        return False  # The API demands one, so clients send the largest that Claude takes.


def prepare(served: Served, body: MessagesBody) -> Reply:
    with renaming(_FIELDS):
        chat = _as_chat(body)
        return _Reply(chat, answers(served, chat), served.name)


def count_tokens(served: Served, body: CountBody) -> Json:
    with renaming(_FIELDS):
        return {"input_tokens": len(chat_ids(served, _as_chat(body)))}


def _as_chat(body: CountBody) -> ChatBody:
    blocks = [x for x in parts_of(body.system) if not str(x.get("text")).startswith(_BILLING)]
    system = _text(blocks, "system")
    messages = [{"role": "system", "content": system}] if system else []
    for i, turn in enumerate(body.messages):
        for message in _messages(turn, f"messages[{i}]"):
            append_joined(messages, message)
    choice = body.tool_choice
    named = {"type": "function", "function": {"name": choice.name}}
    output = body.output_config.format or body.output_format
    schema = output and {"schema": output.definition, "strict": True}
    thinks = {"enable_thinking": body.thinking.type != "disabled"}
    last = messages[-1] if messages else {}
    return _Chat.of(
        body,
        messages=messages,
        tools=[_tool(tool, f"tools[{i}]") for i, tool in enumerate(body.tools)],
        tool_choice=_CHOICES.get(choice.type, named),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        response_format=schema and {"type": "json_schema", "json_schema": schema},
        chat_template_kwargs=thinks | body.chat_template_kwargs,
        continue_final_message=last.get("role") == "assistant",
        max_tokens=body.max_tokens,
        stop=body.stop_sequences + body.stop,
        stream=body.stream,
    )


def _tool(tool: Tool, field: str) -> Json:
    if tool.type != "custom":
        raise bad(field, f"the hosted tool {tool.type[:80]!r} is not supported")
    function = tool.model_dump(include={"name", "description", "strict"})
    return {"type": "function", "function": function | {"parameters": tool.input_schema}}


def _content(blocks: list[Any], field: str) -> str | list[Json]:
    """Returns a text, or a chat's parts if some block is an image."""
    parts = []
    for block in blocks:
        match block:
            case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
                parts.append({"type": "image", "url": f"data:;base64,{data}"})
            case {"type": "image", "source": {"type": "url", "url": str(url)}}:
                parts.append({"type": "image", "url": url})
            case _:
                parts.append({"type": "text", "text": _text([block], field)})
    return parts if any(part["type"] == "image" for part in parts) else _text(blocks, field)


def _text(blocks: list[Any], field: str) -> str:
    for block in blocks:
        kind = block.get("type") if isinstance(block, dict) else None
        if kind != "text" or not isinstance(block.get("text"), str):
            raise bad(
                field, f"it has a block of type {kind!r:.80} that is malformed or unsupported"
            )
    return "\n".join(block["text"] for block in blocks)


def _messages(turn: Turn, field: str) -> Iterator[Json]:
    """Yields a message for each of a turn's blocks."""
    for block in parts_of(turn.content):
        match turn.role, block:
            case "assistant", {"type": "thinking", "thinking": str(thinking)}:
                yield {"role": "assistant", "content": "", THINKING: thinking}
            case "assistant", {"type": "tool_use", "id": str(), "name": str(), "input": dict()}:
                function = {"name": block["name"], "arguments": block["input"]}
                call = {"id": block["id"], "function": function}
                yield {"role": "assistant", "content": "", "tool_calls": [call]}
            case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
                has_failed = block.get("is_error") or block.get("status") == "failed"
                content = _content(parts_of(block.get("content")), field)
                if has_failed and isinstance(content, str):
                    content = f"Error: {content}"
                elif has_failed:
                    content = [*parts_of("Error:"), *parts_of(content)]
                yield {"role": "tool", "tool_call_id": call_id, "content": content}
            case _:
                yield {"role": turn.role, "content": _content([block], field)}
    if not turn.content and turn.content != "":
        yield {"role": turn.role, "content": ""}


class _Reply(Reply[Answer]):
    def __init__(self, body: ChatBody, choices: list[Answer], model: str) -> None:
        super().__init__(body, choices)
        self._message: Json = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
        self._message |= {"model": model, "content": [], "stop_reason": None, "stop_sequence": None}
        self._blocks: list[Json] = []
        self._open = ""  # The kind of the block that has not been stopped.
        self._has_begun = False

    def whole(self) -> Json:
        *_, last, _ = self.events()
        return self._message | last["delta"] | {"content": self._blocks, "usage": last["usage"]}

    def events(self) -> Iterator[Json]:
        [answer] = self.choices
        parts, _, reason = answer.progress()
        if not self._has_begun:
            self._has_begun = True
            usage = self._usage() | {"output_tokens": 0}
            yield {"type": "message_start", "message": self._message | {"usage": usage}}
        for part in parts:
            if part.kind != self._open or part.kind == "call":
                yield from self._stop_block()
                yield self._start_block(part)
            yield {"type": "content_block_delta", "index": self._index, "delta": self._add(part)}
        if reason:
            yield from self._stop_block()
            yield {"type": "message_delta", "delta": self._ending(reason), "usage": self._usage()}
            yield {"type": "message_stop"}

    def failure(self, error: ApiError) -> Json:
        return error.anthropic_body

    @property
    def _index(self) -> int:
        return len(self._blocks) - 1

    def _start_block(self, part: Part) -> Json:
        blocks: dict[str, Json] = {
            "content": {"type": "text", "text": ""},
            "thinking": {"type": "thinking", "thinking": "", "signature": ""},
            "call": {"type": "tool_use", "id": new_id("toolu_"), "name": part.name, "input": {}},
        }
        self._open = part.kind
        self._blocks.append(dict(block := blocks[part.kind]))
        return {"type": "content_block_start", "index": self._index, "content_block": block}

    def _add(self, part: Part) -> Json:
        block = self._blocks[-1]
        if part.kind == "call":
            block["input"] = json.loads(part.text, parse_float=_number)
            return {"type": "input_json_delta", "partial_json": part.text}
        key = block["type"]
        if not self.body.stream:
            block[key] += part.text
        return {"type": f"{key}_delta", key: part.text}

    def _stop_block(self) -> Iterator[Json]:
        if self._open == "thinking":  # Clients send back only thinking that has a signature.
            signature = self._blocks[-1]["signature"] = new_id("")
            delta = {"type": "signature_delta", "signature": signature}
            yield {"type": "content_block_delta", "index": self._index, "delta": delta}
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}

    def _ending(self, reason: str) -> Json:
        state = self.choices[0].state
        if state.stop_string and reason == "stop":
            return {"stop_reason": "stop_sequence", "stop_sequence": state.stop_string}
        name = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}[reason]
        is_full = reason == "length" and state.drawn < (self.body.max_tokens or 0)
        return {
            "stop_reason": "model_context_window_exceeded" if is_full else name,
            "stop_sequence": None,
        }

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.new_tokens,
        }


def _number(text: str) -> float | str:
    return float(text) if math.isfinite(float(text)) else text  # JSON has no infinity.
