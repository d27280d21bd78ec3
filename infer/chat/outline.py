"""Finds what a template would leave out of a chat, by rendering a stand-in of the same shape.

Each text and call of the stand-in is a short marker, which the result must contain.
"""

import collections
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from infer.chat.messages import THINKING, Message

_MARKER = re.compile(r"q\d+x")
MARKER = "q0x"
QUESTION = {"role": "user", "content": "?"}
_FUNCTION = {"name": MARKER, "description": "a", "parameters": {"type": "object", "properties": {}}}
TOOL = {"type": "function", "function": _FUNCTION, **_FUNCTION}  # Templates take either form.


class Turn(NamedTuple):
    """The shape of one message."""

    role: str
    has_text: bool
    has_thinking: bool
    calls: int

    @classmethod
    def of(cls, message: Message) -> "Turn":
        calls = len(message.get("tool_calls", ()))
        return cls(message["role"], bool(message["content"]), THINKING in message, calls)


class StandIn:
    def __init__(self, turns: tuple[Turn, ...], needs_thinking: bool) -> None:
        self._needs_thinking = needs_thinking
        self._names: dict[str, str] = {}  # What each marker stands for.
        self._unanswered = collections.deque[dict[str, Any]]()
        self.messages = [self._message(turn, number) for number, turn in enumerate(turns, 1)]

    def missing(self, text: str) -> Iterator[str]:
        """Names the parts that the rendered text lacks."""
        found = set(_MARKER.findall(text.lower()))
        return (name for marker, name in self._names.items() if marker not in found)

    def _message(self, turn: Turn, number: int) -> Message:
        name = f"message {number}, of the role {turn.role!r:.40}"
        message: Message = {
            "role": turn.role,
            "content": self._marker(name) if turn.has_text else "",
        }
        if turn.has_thinking:
            message[THINKING] = (
                self._marker(f"the thinking in {name}") if self._needs_thinking else "a"
            )
        if turn.calls:
            message["tool_calls"] = [self._call(f"a call in {name}") for _ in range(turn.calls)]
            self._unanswered = collections.deque(message["tool_calls"])
        if turn.role == "tool":
            message["tool_call_id"] = (
                self._unanswered.popleft()["id"] if self._unanswered else "0" * 9
            )
        return message

    def _call(self, name: str) -> dict[str, Any]:
        function = {"name": self._marker(name), "arguments": {"a": self._marker(name)}}
        return {"id": f"{len(self._names):09}", "type": "function", "function": function}

    def _marker(self, name: str) -> str:
        self._names[marker := f"q{len(self._names) + 1}x"] = name
        return marker
