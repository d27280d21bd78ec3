"""gpt-oss's format, in which an answer is several messages, each with a header and a channel."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from infer.chat.formats.base import Expected, Format, Tools
from infer.chat.messages import THINKING, Message, paragraphs
from infer.chat.scanner import Part, Scanner, Waiting
from infer.chat.tools import Call, Function, call_with_arguments_at
from infer.text.rules import ANY_TEXT, Rules, literal

_START = "<|start|>assistant"
_MESSAGE = "<|message|>"
_END = "<|end|>"
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")
_KIND = rf'(/( ?<\|constrain\|>| )json/)? "{_MESSAGE}"'  # A header may end with its content's kind.


class Harmony(Format):
    other_tags = "<|start|>", "<|channel|>", "<|constrain|>", _MESSAGE, _END
    endings = "<|call|>", "<|return|>"
    one_call_per_turn = True
    explains_tools = True

    @staticmethod
    def recognizes(template: str) -> bool:
        return f"<|channel|>final{_MESSAGE}" in template

    def adapted(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """Makes any text beside a call part of its thinking, which is all the template shows."""

        def without_text(message: Message) -> Message:
            thinking = paragraphs(message.get(THINKING, ""), message["content"])
            return message | {"content": "", THINKING: thinking}

        messages = [without_text(x) if x["content"] and "tool_calls" in x else x for x in messages]
        messages, tools = super().adapted(messages, tools)
        described = [
            {**tool, "function": {"description": "", **tool["function"]}} for tool in tools
        ]
        return messages, described

    def with_calls(self, content: str, calls: Sequence[Mapping[str, Any]]) -> str:
        return content + json.dumps([call["function"] for call in calls], ensure_ascii=False)

    def read(self, answer: Scanner, expected: Expected) -> Waiting[None]:
        kinds = set()
        while not expected.continues and (yield from answer.starts_with("<|", "to=")):
            if (end := (yield from answer.find(_MESSAGE))) is None:
                return answer.skip(len(answer.text))  # The answer was cut off in a header.
            header = answer.text[:end]
            answer.skip_past(_MESSAGE)
            channel = found[1] if (found := _CHANNEL.search(header)) else ""
            recipient = _RECIPIENT.search(header) if expected.tools.functions else None
            read = recipient and functools.partial(_call, recipient[1])
            if read and (yield from answer.emit_calls(0, _END, read)):
                answer.skip(len(_END) if answer.text else 0)
                continue
            kind: Any = "thinking" if channel == "analysis" else "content"
            if kind in kinds:  # No token spells this separator, so its start is negative.
                answer.parts.append(Part(kind, "\n\n", -2))
            kinds.add(kind)
            if channel == "final":
                break
            if (yield from answer.emit_until(kind, _END)):
                answer.skip_past(_END)
        yield from answer.emit_rest()

    def call_rule(self, function: Function, rules: Rules) -> str:
        to = literal(f" to=functions.{function.name}")
        channel = '"<|channel|>commentary"'
        header = rules.terminal(f"({to} {channel} | {channel} {to}) {_KIND}")
        return f"{header} {rules.json(function.schema, function.strict)}"

    def grammar(self, expected: Expected, rules: Rules) -> str:
        tools = expected.tools
        text = rules.rule(expected.content) if expected.content else rules.terminal(ANY_TEXT)
        if expected.continues:
            return text
        channels = "analysis" if expected.content or tools.is_required else "analysis|commentary"
        aside = rules.lazy(f'"<|channel|>" /{channels}/ "{_MESSAGE}" {ANY_TEXT} "{_END}"')
        final = rules.terminal(f'"<|channel|>final" {_KIND}')
        endings = [] if tools.is_required else [f"{final} {text}"]
        endings += [self.any_call_rule(tools, rules)] if tools.functions else []
        return f'({aside} "{_START}")* ({" | ".join(endings)})'


def _call(name: str, text: str) -> tuple[list[Call], str] | None:
    found = call_with_arguments_at(name, text)
    return ([found[0]], "") if found and not found[1].strip() else None
