"""Hermes' format, which Qwen, SmolLM3 and Granite follow: a JSON object between two tags."""

import json
from typing import Any

from infer.chat.formats.base import Format
from infer.chat.tools import Call, Function, Toolbox, call_at
from infer.text.rules import Rules, literal


class Hermes(Format):
    opening = "<tool_call>"
    closing = "</tool_call>"
    separator = "\n"

    @staticmethod
    def recognizes(template: str) -> bool:
        return Hermes.opening in template

    def read_calls(self, text: str, tools: Toolbox) -> tuple[list[Call], str] | None:
        found = call_at(text)
        return found and ([found[0]], found[1])

    def written(self, name: str, arguments: Any) -> str:
        return f"\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n"

    def call_rule(self, function: Function, rules: Rules) -> str:
        start = f'\n{{"name": {json.dumps(function.name)}, "arguments": '
        arguments = rules.json(function.schema, function.strict)
        return f"{literal(start)} {arguments} {literal('}\n')}"
