"""Gemma 4's format. Its arguments are like JSON, with bare keys and a token for a string's quotes.

Strings have no escapes, and the keys are in alphabetical order.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from infer.chat.formats import parameters
from infer.chat.formats.base import Format
from infer.chat.formats.parameters import NOTES, OF_OBJECTS, OF_STRINGS, Schema
from infer.chat.tools import Call, Function, Toolbox, call_with_arguments_at
from infer.text import schema as schemas
from infer.text.rules import ANY_TEXT, Rules, literal

_QUOTE = '<|"|>'
_NAME = re.compile(r"\s*call:([^\s{]+)(?={)")
_KEY = r'[^\s:,{}\[\]<"]([^:,{}\[\]<]*[^\s:,{}\[\]<])?'
_STRING_OR_KEY = re.compile(
    rf"{re.escape(_QUOTE)}(?P<string>.*?){re.escape(_QUOTE)}|(?<=[{{,])\s*(?P<key>{_KEY})(?=\s*:)",
    re.DOTALL,
)
_DEEPEST = 6  # A grammar lets arrays and objects nest this deep.
_OF_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_ENFORCED = NOTES | OF_OBJECTS | OF_STRINGS | _OF_NUMBERS | {"items", "minItems", "maxItems"}


class Gemma4(Format):
    opening = "<|tool_call>"
    closing = "<tool_call|>"
    other_tags = _QUOTE, "<|channel>"
    endings = "<|tool_response>", "<turn|>"

    def __init__(self, template: str, shows_tools: bool) -> None:
        super().__init__(template, shows_tools)
        self.think = "<|channel>thought", "<channel|>"
        self.think_token = "<|channel>"

    @staticmethod
    def recognizes(template: str) -> bool:
        return Gemma4.opening in template and Gemma4.closing in template

    def read_calls(self, text: str, tools: Toolbox) -> tuple[list[Call], str] | None:
        def quoted(found: re.Match[str]) -> str:
            return json.dumps(found["key"] or found["string"], ensure_ascii=False)

        if not (name := _NAME.match(text)):
            return None
        found = call_with_arguments_at(name[1], _STRING_OR_KEY.sub(quoted, text[name.end() :]))
        return found and ([found[0]], found[1])

    def written(self, name: str, arguments: Any) -> str:
        return f"call:{name}{_written(arguments)}"

    def with_thinking(self, thinking: str, content: str) -> str:
        return f"{self.think[0]}\n{thinking}\n{self.think[1]}{content}"

    def call_rule(self, function: Function, rules: Rules) -> str:
        arguments = _Grammar(function, rules).value(function.schema, _DEEPEST)
        if not arguments:
            raise ValueError(
                f"the arguments of {function.name} must nest more than {_DEEPEST} deep"
            )
        return f"{literal(f'call:{function.name}')} {arguments}"


def _written(value: Any) -> str:
    if isinstance(value, Mapping):
        keys = sorted(value, key=str.lower)
        return f"{{{','.join(f'{key}:{_written(value[key])}' for key in keys)}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return f"{_QUOTE}{value}{_QUOTE}" if isinstance(value, str) else json.dumps(value)


class _Grammar:
    """Makes the rules for one function's values. An empty rule stands for no possible value."""

    def __init__(self, function: Function, rules: Rules) -> None:
        self._function = function
        self._rules = rules
        self._made: dict[tuple[str, int], str] = {}

    def value(self, part: Any, depth: int) -> str:
        key = json.dumps(part, default=dict), depth
        if key not in self._made:
            options = [] if part is False else parameters.alternatives(self._function.schema, part)
            choices = [rule for each in options for rule in self._by_type(each, depth) if rule]
            self._made[key] = self._rules.rule(" | ".join(choices)) if choices else ""
        return self._made[key]

    def _by_type(self, schema: Schema, depth: int) -> list[str]:
        kinds = schemas.types(schema)
        unenforced = schema.keys() - _ENFORCED
        unenforced |= schema.keys() & {"enum", "const"} if kinds & {"array", "object"} else set()
        if self._function.strict and unenforced:
            raise ValueError(f"this model's calls cannot be held to {min(unenforced)}")
        choices = []
        if "string" in kinds:
            quote = literal(_QUOTE)
            text = f"({parameters.string_rule(schema)} & ~({ANY_TEXT} {quote} {ANY_TEXT}))"
            choices.append(self._rules.terminal(f"{quote} {text} {quote}"))
        if scalars := kinds & {"number", "boolean", "null"}:  # These are written as in JSON.
            own = {
                key: schema[key] for key in schema.keys() & {*_OF_NUMBERS, "type", "enum", "const"}
            }
            both = {"allOf": [own, {"type": sorted(scalars)}]}
            choices.append(self._rules.json(both, self._function.strict))
        if "array" in kinds and depth:
            choices.append(self._array(schema, depth - 1))
        if "object" in kinds and depth:
            choices.append(self._object(schema, depth - 1))
        return choices

    def _array(self, schema: Schema, depth: int) -> str:
        least = int(schema.get("minItems", 0))
        most = schema.get("maxItems")
        if most == 0 or not (item := self.value(schema.get("items", {}), depth)):
            return "" if least else '"[" "]"'
        further = f"{max(least - 1, 0)},{'' if most is None else int(most) - 1}"
        items = item if most == 1 else f'{item} ("," {item}){{{further}}}'
        return f'"[" ({items}){"" if least else "?"} "]"'

    def _object(self, schema: Schema, depth: int) -> str:
        required = schema.get("required", [])
        properties = schema.get("properties", {})
        others = schema.get("additionalProperties", {})
        if not (properties or required):
            value = self.value(others, depth)
            member = f"{self._rules.terminal(rf'/{_KEY}:/')} {value}"
            return f'"{{" ({member} ("," {member})*)? "}}"' if value else '"{" "}"'
        # The rules for the keys that are left: as the object's start, and after some other member.
        first = later = ""
        for key in sorted({*properties, *required}, key=str.lower, reverse=True):
            parameters.check_name(key, _KEY)
            if value := self.value(properties.get(key, others), depth):
                member = f"{literal(f'{key}:')} {value}"
                is_needed = key in required
                skipped = "" if is_needed or not first else f" | {first}"
                first = self._rules.rule(f"{member} {later}{skipped}")
                later = self._rules.rule(f'("," {member}){"" if is_needed else "?"} {later}')
            elif key in required:
                return ""
        return f'"{{" {first}{"?" if first and not required else ""} "}}"'
