"""A rendered chat, and the way to read and to constrain its answer."""

import dataclasses
import functools
import uuid
from typing import Any

from infer.chat.formats.base import Expected, Format
from infer.chat.messages import THINKING, Message
from infer.chat.pictures import View
from infer.chat.scanner import Parser, Part
from infer.text.rules import Rules
from infer.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class ChatPrompt:
    """A chat's tokens. `Engine.prepare` takes one in the place of messages."""

    ids: list[int]
    expected: Expected
    format: Format
    tokenizer: Tokenizer  # Its `decode` keeps the format's tags.
    views: tuple[View, ...] = ()  # Of its pictures, in order.

    def expecting(self, **changes: Any) -> "ChatPrompt":
        expected = dataclasses.replace(self.expected, **changes)
        if expected.tools.is_required:  # The answer is calls alone, so no rule for content applies.
            expected = dataclasses.replace(expected, content="")
        return dataclasses.replace(self, expected=expected)

    @functools.cached_property
    def grammar(self) -> str:
        """The answer's grammar in Lark's syntax, or nothing if the model may write freely."""
        expected = self.expected
        tools = expected.tools
        is_held = tools.is_required or tools.is_narrowed or self.format.always_held
        holds_calls = tools.functions and (is_held or any(x.strict for x in tools.functions))
        if not (expected.content or holds_calls):
            return ""
        rules = Rules(self.tokenizer)
        return rules.grammar(self.format.grammar(expected, rules))

    def parser(self) -> Parser:
        return Parser(functools.partial(self.format.read, expected=self.expected))

    def message(self, text: str) -> Message:
        """Returns a whole answer as a message in OpenAI's form."""
        return as_message(self.parser().feed(text, final=True))


def as_message(parts: list[Part]) -> Message:
    def text_of(kind: str) -> str:
        return "".join(part.text for part in parts if part.kind == kind)

    message: Message = {"role": "assistant", "content": text_of("content")}
    if thinking := text_of("thinking"):
        message[THINKING] = thinking
    if calls := [as_call(part) for part in parts if part.kind == "call"]:
        message["tool_calls"] = calls
    return message


def as_call(part: Part) -> dict[str, Any]:
    function = {"name": part.name, "arguments": part.text}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
