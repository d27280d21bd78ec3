"""Brings a chat's messages from OpenAI's form into the one that chat templates expect."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

type Messages = Sequence[Mapping[str, Any]]

_DEEPEST = 128
_TOO_DEEP = f"values may be nested at most {_DEEPEST} deep"


def normalized(messages: Any) -> list[dict[str, Any]]:
    """Returns messages in which each content is one string, and each call's arguments an object."""
    if not isinstance(messages, Sequence) or not messages or not all(map(_is_message, messages)):
        raise ValueError("messages must be a list of dicts, each with a role and a content")
    results = []
    for message in messages:
        result = {**message, "content": _text(message.get("content") or "")}
        if calls := result.pop("tool_calls", None):
            result["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [None]))
        results.append(result)
    return results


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


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    return isinstance(content, str | list) or (content is None and bool(message.get("tool_calls")))


def _text(content: str | list[Any]) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        match part:
            case {"type": "text", "text": str()}:
                continue
            case {"type": str(kind)} if kind != "text":
                raise ValueError(f"a message has a part of type {kind!r}, but only text is read")
        raise ValueError('a part of a message must be {"type": "text", "text": ...}')
    return "".join(part["text"] for part in content)


def _call(call: Any) -> dict[str, Any]:
    if not isinstance(call, Mapping):
        raise ValueError("tool_calls must be a list of dicts")
    match call:
        case {"function": {"arguments": str(arguments)} as function}:
            try:
                parsed = json.loads(arguments or "{}")
            except ValueError as error:
                raise ValueError(f"a tool call's arguments are not JSON: {error}") from None
            except RecursionError:
                raise ValueError(_TOO_DEEP) from None
            return {**call, "function": {**function, "arguments": parsed}}
    return dict(call)
