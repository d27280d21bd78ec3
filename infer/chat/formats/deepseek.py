"""DeepSeek's two formats: V3's and R1's has the arguments in a code block, and V3.1's does not."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from infer.chat.formats.base import Format, Tools
from infer.chat.messages import Message
from infer.chat.repairs import with_instructions
from infer.chat.tools import Call, Function, Toolbox, call_with_arguments_at, in_usual_form
from infer.text.rules import Rules, literal


def _tag(words: str) -> str:
    return f"<\uff5c{words.replace(' ', '▁')}\uff5c>"


_BEGIN, _SEPARATOR, _END = map(_tag, ("tool call begin", "tool sep", "tool call end"))
_INSTRUCTIONS = "You can call these functions:\n{}\n\nTo call one, write this:\n{}"


class DeepSeek(Format):
    """V3.1's format. One pair of tags holds all calls of an answer."""

    opening = _tag("tool calls begin")
    closing = _tag("tool calls end")
    other_tags = _BEGIN, _SEPARATOR, _END
    explains_tools = True

    # The text before a call's name, before its arguments, after them, and between two calls.
    parts: ClassVar[tuple[str, str, str, str]] = _BEGIN, _SEPARATOR, _END, ""

    @staticmethod
    def recognizes(template: str) -> bool:
        return DeepSeek.opening in template

    def adapted(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """Lists the tools in the system message, since the published templates take none."""
        if self.shows_tools or not tools:
            return super().adapted(messages, tools)
        lines = (json.dumps(in_usual_form(tool)["function"], ensure_ascii=False) for tool in tools)
        example = {"name": "NAME", "arguments": {"a parameter": "its value"}}
        text = _INSTRUCTIONS.format("\n".join(lines), self.with_calls("", [{"function": example}]))
        return with_instructions(messages, text), []

    def read_calls(self, text: str, tools: Toolbox) -> tuple[list[Call], str] | None:
        first, second, last = (re.escape(part) for part in self.parts[:3])
        calls = []
        while name := re.match(rf"\s*{first}([^\s<]+){second}", text):
            found = call_with_arguments_at(name[1], text[name.end() :])
            if not (found and (end := re.match(last, found[1]))):
                return None
            calls.append(found[0])
            text = found[1][end.end() :]
        return (calls, text) if calls else None

    def written(self, name: str, arguments: Any) -> str:
        first, second, last, _ = self.parts
        return f"{first}{name}{second}{json.dumps(arguments, ensure_ascii=False)}{last}"

    def with_calls(self, content: str, calls: Sequence[Mapping[str, Any]]) -> str:
        texts = (self.written(**each["function"]) for each in calls)
        return f"{content}{self.opening}{self.parts[3].join(texts)}{self.closing}"

    def call_rule(self, function: Function, rules: Rules) -> str:
        first, second, last, _ = self.parts
        arguments = rules.json(function.schema, function.strict)
        return f"{literal(first + function.name + second)} {arguments} {literal(last)}"

    def any_call_rule(self, tools: Toolbox, rules: Rules) -> str:
        call = super().any_call_rule(tools, rules)
        return call if tools.is_single else rules.rule(f"{call} ({literal(self.parts[3])} {call})*")


class DeepSeekFenced(DeepSeek):
    parts = f"{_BEGIN}function{_SEPARATOR}", "\n```json\n", f"\n```{_END}", "\n"

    @staticmethod
    def recognizes(template: str) -> bool:
        return DeepSeek.recognizes(template) and "```json" in template
