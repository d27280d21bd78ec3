"""The format of Qwen3-Coder and Qwen3.5, in which each argument is a bare value between tags."""

import re
from typing import Any

from infer.chat.formats import parameters
from infer.chat.formats.hermes import Hermes
from infer.chat.tools import Call, Function, Toolbox
from infer.text.rules import ANY_TEXT, Rules, literal

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
_PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]+)>(?:\n(?:</parameter>|(.*?)\n</parameter>)|(?!\n)(.*?)</parameter>)",
    re.DOTALL,
)
_END = "\n</parameter>"


class Xml(Hermes):
    @staticmethod
    def recognizes(template: str) -> bool:
        return all(sign in template for sign in (Hermes.opening, "<function=", "<parameter="))

    def read_calls(self, text: str, tools: Toolbox) -> tuple[list[Call], str] | None:
        if not (found := _FUNCTION.match(text)):
            return None
        function = tools.named(found[1]) or Function(found[1], {})
        values = []
        while parameter := _PARAMETER.match(text, found.end()):
            found = parameter
            values.append((found[1], found[2] or found[3] or ""))
        before, end, rest = text[found.end() :].partition("</function>")
        return (
            ([parameters.call_of(function, values)], rest) if end and not before.strip() else None
        )

    def written(self, name: str, arguments: Any) -> str:
        values = ((key, parameters.bare(x)) for key, x in dict(arguments).items())
        lines = (f"<parameter={key}>\n{text}{_END}\n" for key, text in values)
        return f"\n<function={name}>\n{''.join(lines)}</function>\n"

    def call_rule(self, function: Function, rules: Rules) -> str:
        def member(key: str) -> str:
            parameters.check_name(key, r"[^>\n]+")
            with_end = f'("</parameter>" | {ANY_TEXT} {literal(_END)})'
            value = parameters.value_rule(function, key, f"{_END}\n", with_end, rules)
            return f"{literal(f'<parameter={key}>\n')} {value}"

        start = literal(f"\n<function={function.name}>\n")
        return f"{start} {parameters.members_rule(function, member)} {literal('</function>\n')}"
