"""GLM's format: a function's name, and then each argument's key and bare value between tags."""

import re
from typing import Any

from infer.chat.formats import parameters
from infer.chat.formats.base import Format
from infer.chat.tools import Call, Function, Toolbox
from infer.text.rules import ANY_TEXT, Rules, literal

_NAME = re.compile(r"\s*([^\s<{]+)")
_ARGUMENT = re.compile(r"\s*<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
_END = "</arg_value>"


class Glm(Format):
    opening = "<tool_call>"
    closing = "</tool_call>"
    other_tags = "<arg_key>", "</arg_key>", "<arg_value>", _END
    endings = "<|observation|>", "<|user|>"

    @staticmethod
    def recognizes(template: str) -> bool:
        return Glm.opening in template and "<arg_key>" in template

    def read_calls(self, text: str, tools: Toolbox) -> tuple[list[Call], str] | None:
        if not (found := _NAME.match(text)):
            return None
        function = tools.named(found[1])
        # A name alone is a call only if it is known, since it could be any word, or cut short.
        if not (function or _ARGUMENT.match(text, found.end())):
            return None
        function = function or Function(found[1], {})
        values = []
        while argument := _ARGUMENT.match(text, found.end()):
            found = argument
            values.append((found[1].strip(), found[2]))
        return [parameters.call_of(function, values)], text[found.end() :]

    def written(self, name: str, arguments: Any) -> str:
        values = dict(arguments).items()
        return name + "".join(f"{_before(key)}{parameters.bare(x)}{_END}" for key, x in values)

    def with_thinking(self, thinking: str, content: str) -> str:
        return f"{self.think[0]}{thinking}{self.think[1]}{content}"

    def call_rule(self, function: Function, rules: Rules) -> str:
        def member(key: str) -> str:
            parameters.check_name(key, r"[^<\s]([^<]*[^<\s])?")
            value = parameters.value_rule(function, key, _END, f"{ANY_TEXT} {literal(_END)}", rules)
            return f"{literal(_before(key))} {value}"

        return f"{literal(function.name)} {parameters.members_rule(function, member)}"


def _before(key: str) -> str:
    return f"<arg_key>{key}</arg_key><arg_value>"
