"""Brings a chat's messages from OpenAI's form into one plain form.

There a content is one string, any thinking is in `reasoning_content`, and each call has a
`function` whose arguments are an object.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

type Message = dict[str, Any]
type Messages = Sequence[Mapping[str, Any]]

THINKING = "reasoning_content"
THINKING_KEYS = THINKING, "reasoning", "thinking"
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_DEEPEST = 128
_TOO_DEEP = f"values may be nested at most {_DEEPEST} deep"


def normalized(messages: Any) -> list[Message]:
    """Returns the messages in the plain form. An unknown role or key is left to the template."""
    if not isinstance(messages, Sequence) or not messages or not all(map(_is_message, messages)):
        raise ValueError("messages must be a list of dicts, each with a role and a content")
    return list(map(_message, messages))


def map_text(change: Callable[[str], str], value: Any, depth: int = 0) -> Any:
    """Changes every string inside lists and dicts."""
    if isinstance(value, str):
        return change(value)
    if (depth := depth + 1) > _DEEPEST:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, list | tuple):
        return [map_text(change, each, depth) for each in value]
    if isinstance(value, Mapping):
        return {map_text(change, key): map_text(change, x, depth) for key, x in value.items()}
    return value


def append_joined(messages: list[Message], message: Message) -> None:
    """Appends a message, or joins it to the last if that has the same role and is no result."""
    if not messages or not messages[-1]["role"] == message["role"] != "tool":
        return messages.append(message)
    last = messages[-1]
    for key in {"content", THINKING} & message.keys():
        both = [each for each in (last.get(key), message[key]) if each]
        if all(isinstance(each, str) for each in both):
            last[key] = "\n".join(both)
        else:
            last[key] = [part for each in both for part in parts_of(each)]
    last.setdefault("tool_calls", []).extend(message.get("tool_calls", ()))


def parts_of(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content or ""}]


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    is_answer = ROLES.get(message["role"].lower()) == "assistant"
    return isinstance(content, str | list) or (content is None and is_answer)


def _message(given: Mapping[str, Any]) -> Message:
    message = {key: value for key, value in given.items() if value is not None}
    role = ROLES.get(given["role"].lower(), given["role"])
    content = message.get("content") or ""
    thoughts = [message.pop(key) for key in THINKING_KEYS if key in message]
    if isinstance(content, list):
        thoughts += [part.get("thinking") for part in content if _is_thought(part)]
        content = "\n".join(_text(part) for part in content if not _is_thought(part))
    if not all(isinstance(each, str) for each in thoughts):
        raise ValueError("a message's thinking must be a string")
    message |= {"role": role, "content": content or message.pop("refusal", "")}
    if thinking := "\n".join(filter(None, dict.fromkeys(thoughts))):
        message[THINKING] = thinking
    calls = message.pop("tool_calls", [])
    if "function_call" in message:
        calls = calls or [message.pop("function_call")]
    if calls:
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [None]))
    if role != "assistant" and (calls or thinking):
        raise ValueError(f"only an assistant has thinking or tool_calls, not the role {role!r}")
    return message


def _is_thought(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "thinking"


def _text(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise ValueError(f"a message has a part of type {kind!r:.80}, which is not supported")
    raise ValueError('a part of a message must be {"type": "text", "text": ...}')


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError("tool_calls must be a list of dicts, each with a function's name")
    if isinstance(arguments := function.get("arguments") or {}, str):
        try:
            arguments = json.loads(arguments)
        except ValueError as error:
            raise ValueError(f"a tool call's arguments are not JSON: {error}") from None
        except RecursionError:
            raise ValueError(_TOO_DEEP) from None
    own = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": call["id"], **own} if call.get("id") else own
