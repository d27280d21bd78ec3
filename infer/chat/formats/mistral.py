"""Mistral's two formats: a JSON list of calls, and since its 11th tokenizer a name with [ARGS]."""

import collections
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from infer.chat.formats.base import Format, Tools
from infer.chat.messages import Message
from infer.chat.tools import Call, Function, Toolbox, call_at, call_with_arguments_at
from infer.text.rules import Rules, literal

_ID = "[a-zA-Z0-9]{9}"
_NAME = re.compile(r"\s*([^\[\s]+)(?:\[CALL_ID\]\w*)?\[ARGS\]")


class _Mistral(Format):
    opening = "[TOOL_CALLS]"
    other_tags = "[ARGS]", "[CALL_ID]"

    def adapted(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """Gives each call and its result an id of nine letters and digits, as templates insist."""
        unanswered = collections.deque[str]()
        results = []
        for place, message in enumerate(messages):
            if calls := message.get("tool_calls"):
                ids = [_id(call.get("id", (place, i))) for i, call in enumerate(calls)]
                unanswered = collections.deque(ids)
                calls = [call | {"id": own} for call, own in zip(calls, ids, strict=True)]
                message = message | {"tool_calls": calls}
            elif message["role"] == "tool":
                in_turn = unanswered.popleft() if unanswered else place
                message = message | {"tool_call_id": _id(message.get("tool_call_id", in_turn))}
            results.append(message)
        return super().adapted(results, tools)


class MistralArgs(_Mistral):
    @staticmethod
    def recognizes(template: str) -> bool:
        return _Mistral.opening in template and "[ARGS]" in template

    def read_calls(self, text: str, tools: Toolbox) -> tuple[list[Call], str] | None:
        name = _NAME.match(text)
        found = call_with_arguments_at(name[1], text[name.end() :]) if name else None
        return found and ([found[0]], found[1])

    def written(self, name: str, arguments: Any) -> str:
        return f"{name}[ARGS]{json.dumps(arguments, ensure_ascii=False)}"

    def call_rule(self, function: Function, rules: Rules) -> str:
        start = rules.terminal(rf'{literal(function.name)} ("[CALL_ID]" /{_ID}/)? "[ARGS]"')
        return f"{start} {rules.json(function.schema, function.strict)}"


class MistralList(_Mistral):
    @staticmethod
    def recognizes(template: str) -> bool:
        return _Mistral.opening in template

    def read_calls(self, text: str, tools: Toolbox) -> tuple[list[Call], str] | None:
        calls: list[Call] = []
        while (text := text.lstrip()).startswith("," if calls else "["):
            if not (found := call_at(text[1:])):
                return None
            calls.append(found[0])
            text = found[1]
        return (calls, text[1:]) if calls and text.startswith("]") else None

    def with_calls(self, content: str, calls: Sequence[Mapping[str, Any]]) -> str:
        functions = [call["function"] for call in calls]
        return f"{content}{self.opening}{json.dumps(functions, ensure_ascii=False)}"

    def call_rule(self, function: Function, rules: Rules) -> str:
        start = literal(f'{{"name": {json.dumps(function.name)}, "arguments": ')
        end = rules.terminal(rf'/(, "id": "{_ID}")?\}}/')
        return f"{start} {rules.json(function.schema, function.strict)} {end}"

    def any_call_rule(self, tools: Toolbox, rules: Rules) -> str:
        call = super().any_call_rule(tools, rules)
        others = "" if tools.is_single else f'(", " {call})*'
        return rules.rule(rf'/ ?\[/ {call} {others} "]"')


def _id(given: object) -> str:
    text = str(given)
    return text if re.fullmatch(_ID, text) else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]
