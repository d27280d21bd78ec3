"""The functions that an answer may call, and the calls that it makes."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from infer.chat.messages import map_text

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_CALL_KEYS = {"name", "type", "id", "arguments", "parameters"}


@dataclasses.dataclass(frozen=True)
class Function:
    name: str
    schema: Mapping[str, Any]  # The schema of its arguments.
    strict: bool = False

    @classmethod
    def of(cls, tool: Mapping[str, Any]) -> "Function":
        function = definition(tool)
        if not isinstance(parameters := function.get("parameters") or _NO_ARGUMENTS, Mapping):
            raise ValueError(f"the parameters of {function.get('name')} must be a JSON schema")
        schema = {"type": "object", **parameters}
        return cls(str(function.get("name", "")), schema, bool(function.get("strict")))


@dataclasses.dataclass(frozen=True)
class Toolbox:
    functions: tuple[Function, ...] = ()
    is_required: bool = False
    is_single: bool = False
    is_narrowed: bool = False  # Whether the model is shown other functions too.

    def named(self, name: str) -> Function | None:
        return next((each for each in self.functions if each.name == name), None)


class Call(NamedTuple):
    name: str
    arguments: str  # JSON as the model wrote it, since a float would lose digits.


def checked_tools(tools: Any) -> list[Mapping[str, Any]]:
    if not isinstance(tools, Sequence) or not all(isinstance(each, Mapping) for each in tools):
        raise ValueError("tools must be a list of dicts, each the JSON schema of a function")
    return list(tools)


def definition(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns a tool's function, which some files give without OpenAI's wrapper."""
    return tool["function"] if isinstance(tool.get("function"), Mapping) else tool


def in_usual_form(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a tool as the model is shown it, which is the same from every route and file."""
    function = {**dict.fromkeys(("name", "description", "parameters")), **definition(tool)}
    shown = {k: v for k, v in function.items() if v is not None and k not in ("strict", "type")}
    return {"type": "function", "function": shown}


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_JSON = json.JSONDecoder(parse_constant=_refuse)


def json_at(text: str) -> tuple[Any, str, str] | None:
    """Returns the JSON value with which a text starts, its own text, and the text after it.

    A value that could not be sent back as history does not count.
    """
    try:
        value, end = _JSON.raw_decode(text := text.lstrip())
        map_text(lambda each: each.encode().decode(), value, depth=8)
    except (ValueError, RecursionError):
        return None
    return value, text[:end], text[end:]


def call_with_arguments_at(name: str, text: str) -> tuple[Call, str] | None:
    """Returns a call whose arguments start the text, and the text after them."""
    found = json_at(text)
    return (Call(name, found[1]), found[2]) if found and isinstance(found[0], dict) else None


def call_at(text: str) -> tuple[Call, str] | None:
    """Returns the `{"name": ..., "arguments": ...}` that starts a text, and the text after it."""
    match json_at(text):
        case ({"name": str(name)} as call, own, rest) if name and call.keys() <= _CALL_KEYS:
            key = "arguments" if "arguments" in call else "parameters"
            arguments = call.get(key) or "{}"
            written = arguments if isinstance(arguments, str) else _member(own, key)
            if (found := call_with_arguments_at(name, written)) and not found[1].strip():
                return found[0], rest
    return None


def _member(text: str, key: str) -> str:
    """Returns the text of one value of a valid JSON object that has this key."""
    while True:
        name, end = _JSON.raw_decode(text := text.lstrip("{, \t\r\n"))
        _, end = _JSON.raw_decode(text := text[end:].lstrip(": \t\r\n"))
        if name == key:
            return text[:end]
        text = text[end:]
