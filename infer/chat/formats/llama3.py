"""Llama 3's format, in which a call is a JSON object that starts the answer."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from infer.chat.formats.base import Expected, Format
from infer.chat.scanner import SPACE, Part, Scanner, Waiting
from infer.chat.tools import Function, Toolbox, call_at
from infer.text.rules import ANY_TEXT, Rules
from infer.text.schema import moved

_STARTS = '{"name":', '{"type":"function"'


class Llama3(Format):
    one_call_per_turn = True
    endings = ("<|eom_id|>",)

    @staticmethod
    def recognizes(template: str) -> bool:
        return any(sign in template for sign in ("<|python_tag|>", "ipython", '"parameters":'))

    def with_calls(self, content: str, calls: Sequence[Mapping[str, Any]]) -> str:
        functions = (call["function"] for call in calls)
        objects = [{"name": each["name"], "parameters": each["arguments"]} for each in functions]
        written = "; ".join(json.dumps(each, ensure_ascii=False) for each in objects)
        return f"{written}\n{content}" if content else written

    def read_text_and_calls(self, answer: Scanner, expected: Expected) -> Waiting[None]:
        while True:
            start = "".join(answer.text.lstrip(SPACE)[:256].split())
            if not any(each.startswith(start[: len(each)]) for each in _STARTS):
                return
            if answer.is_final:
                break
            yield
        while (found := call_at(answer.text)) and expected.tools.named(found[0].name):
            answer.parts.append(Part("call", found[0].arguments, name=found[0].name))
            answer.skip(len(answer.text) - len(found[1].lstrip(f";{SPACE}")))

    def call_rule(self, function: Function, rules: Rules) -> str:
        # As a schema it has the lexemes of any other JSON, so the two can be alternatives.
        arguments = moved(function.schema, "/properties/parameters")
        properties = {"name": {"const": function.name}, "parameters": arguments}
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        return rules.json(schema | {"additionalProperties": False}, function.strict)

    def calls_rule(self, tools: Toolbox, rules: Rules) -> str:
        tag = rules.token("<|python_tag|>")
        return rules.rule(f"{tag}{'?' * bool(tag)} {self.any_call_rule(tools, rules)}")

    def free_rule(self, tools: Toolbox, rules: Rules, first: str) -> str:
        text = rules.terminal(rf"{first} & (/\s*[^{{\s]/ {ANY_TEXT})")
        return rules.rule(rf"/\n\n/? {self.calls_rule(tools, rules)} | {text}")
