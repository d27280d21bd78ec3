"""Reads the usual JSON forms of a conversation."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from infer.engine.jsonl import blaming
from infer.text import chat_template
from infer.text.messages import normalized

_FORMS = '"messages", "conversations", "prompt" and "completion", or "text"'
# OpenAI's and ShareGPT's names.
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}


@dataclasses.dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    trained: list[int]  # The indices of the trained messages.
    tools: Any
    template_arguments: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Plain:
    """Text with no template. Only the completion is trained."""

    prompt: str
    completion: str


def read(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields the JSON values on a file's lines, or in its one array, each with its place."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            is_array = file.read(2**12).lstrip().startswith("[")
            file.seek(0)
            if is_array:
                yield from _array(path, file.read())
                return
            for number, line in enumerate(file, 1):
                if line.strip():
                    with blaming(place := f"{path}, line {number}"):
                        value = json.loads(line)
                    yield place, value
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None


def _array(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    return ((f"{path}, record {number}", each) for number, each in enumerate(values, 1))


def parse(value: Any, has_template: bool) -> Chat | Plain:
    """Reads one record. Without a template, a prompt and a completion are joined as they are."""
    match record := _keyed(value):
        case {"messages": turns} | {"conversations": turns}:
            messages = _messages(turns)
            first = 1  # An opening greeting answers nothing.
            if record.get("system") and messages[0]["role"] != "system":
                messages = _messages(record["system"], "system") + messages
        case {"prompt": str(prompt), "completion": str(completion)} if not has_template:
            return Plain(prompt, completion)
        case {"prompt": prompt, "completion": completion}:
            messages = _messages(prompt, "user")
            first = len(messages)
            messages = messages + _messages(completion, "assistant")
        case {"text": str(text)}:
            return Plain("", text)
        case _:
            keys = ", ".join(record) or "none"
            raise ValueError(f"it must be an object with {_FORMS}, but its keys are {keys:.200}")
    if not (trained := [i for i in range(first, len(messages)) if _is_trained(messages[i])]):
        raise ValueError("it has no assistant's answer to train on")
    arguments = record.get("template_arguments", record.get("chat_template_kwargs"))
    tools = record.get("tools") or None
    tools = _inner_json("tools", tools) if isinstance(tools, str) else tools
    return Chat(messages, trained, tools, chat_template.checked(arguments))


def _keyed(value: Any) -> dict[str, Any]:
    """Lowers the keys' case and drops nulls, which exports from tables write for absent keys."""
    if not isinstance(value, dict):
        return {}
    return {key.lower(): each for key, each in value.items() if each is not None}


def _messages(turns: Any, role_of_text: str = "") -> list[dict[str, Any]]:
    if role_of_text and isinstance(turns, str):
        turns = [{"role": role_of_text, "content": turns}]
    return normalized(list(map(_message, turns)) if isinstance(turns, list) else None)


def _message(turn: Any) -> dict[str, Any]:
    message = _keyed(turn)
    role = message.pop("from", message.get("role"))
    content = message.pop("value", None)
    if (name := str(role).lower()) not in _ROLES:
        raise ValueError(f"a message's role must be system, user, assistant or tool, not {role!r}")
    if name == "function_call":
        call = {"type": "function", "function": _inner_json(name, content)}
        return message | {"role": "assistant", "content": "", "tool_calls": [call]}
    return {"content": content} | message | {"role": _ROLES[name]}


def _inner_json(name: str, text: Any) -> Any:
    try:
        return json.loads(text)
    except (TypeError, ValueError) as error:
        raise ValueError(f"its {name} must be JSON: {error}") from None


def _is_trained(message: Mapping[str, Any]) -> bool:
    """Returns whether a message is an answer to train. OpenAI's files skip one by a weight of 0."""
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f"a message's weight must be 0 or 1, not {message['weight']!r}")
    return message["role"] == "assistant" and message.get("weight", 1) == 1
