"""Reads an answer while it arrives.

A format's parser is a generator, which yields when it must wait for more text. It decides nothing
that later text could change, so the result is the same however the answer is cut up.
"""

import math
from collections.abc import Callable, Generator
from typing import Literal, NamedTuple

from infer.chat.tools import Call

type Kind = Literal["thinking", "content", "call"]
type Waiting[T] = Generator[None, None, T]
# It takes a text, and returns the calls with which that starts and the text after them.
type CallReader = Callable[[str], tuple[list[Call], str] | None]

SPACE = " \t\r\n"


class Part(NamedTuple):
    kind: Kind
    text: str  # For a call this is its arguments, as JSON.
    start: int = 0  # Where thinking or content starts in the answer.
    name: str = ""


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # What has arrived, and is not yet taken.
        self.taken = 0  # The number of characters before that.
        self.is_final = False
        self.parts: list[Part] = []

    def skip(self, count: int) -> None:
        self.text = self.text[count:]
        self.taken += count

    def emit(self, kind: Kind, count: int) -> None:
        if count:
            self.parts.append(Part(kind, self.text[:count], self.taken))
            self.skip(count)

    def skip_space(self) -> Waiting[None]:
        while True:
            self.skip(len(self.text) - len(self.text.lstrip(SPACE)))
            if self.text or self.is_final:
                return
            yield

    def starts_with(self, *tags: str) -> Waiting[bool]:
        """Returns whether the text starts with one of the tags, after any white space."""
        while not (text := self.text.lstrip(SPACE)).startswith(tags):
            if self.is_final or not any(tag.startswith(text) for tag in tags):
                return False
            yield
        return True

    def skip_past(self, tag: str) -> None:
        self.skip(self.text.index(tag) + len(tag))

    def find(self, tag: str, start: int = 0) -> Waiting[int | None]:
        """Returns where the tag next starts, or None if the answer ends without it."""
        while (found := self.text.find(tag, start)) < 0:
            if self.is_final:
                return None
            start = max(start, len(self.text) - len(tag))
            yield
        return found

    def emit_until(self, kind: Kind, tag: str) -> Waiting[bool]:
        """Emits all before the tag but its white space, and returns whether the tag came."""
        while (end := self.text.find(tag)) < 0:
            text = self.text
            if self.is_final:
                self.emit(kind, len(text.rstrip(SPACE) if kind == "thinking" else text))
                self.skip(len(self.text))
                return False
            starts = range(max(len(text) - len(tag), 0), len(text) + 1)
            held = next(i for i in starts if tag.startswith(text[i:]))
            self.emit(kind, len(text[:held].rstrip(SPACE)))
            yield
        self.emit(kind, len(self.text[:end].rstrip(SPACE)))
        return True

    def emit_rest(self) -> Waiting[None]:
        while True:
            self.emit("content", len(self.text))
            if self.is_final:
                return
            yield

    def wait_for_end(self) -> Waiting[None]:
        while not self.is_final:
            yield

    def emit_calls(self, start: int, end_tag: str, read: CallReader) -> Waiting[bool]:
        """Emits the calls from `start` on and skips their text, or returns False if there are none.

        They are read up to each `end_tag` in turn, since that may also stand inside a string.
        """
        end: int | None = start - 1
        while end is not None:
            end = yield from self.find(end_tag, end + 1)
            body = self.text[start:end]
            if found := read(body):
                self.parts += [Part("call", call.arguments, name=call.name) for call in found[0]]
                self.skip(start + len(body) - len(found[1]))
                return True
        return False


class Parser:
    """Takes an answer apart into thinking, content and calls. It drops the space around tags."""

    def __init__(self, read: Callable[[Scanner], Waiting[None]]) -> None:
        self._scanner = Scanner()
        self._steps = read(self._scanner)

    @property
    def taken(self) -> float:
        """How many of the answer's characters are settled."""
        return math.inf if self._scanner.is_final else self._scanner.taken

    def feed(self, text: str, final: bool) -> list[Part]:
        scanner = self._scanner
        scanner.text += text
        scanner.is_final = final
        next(self._steps, None)
        parts = scanner.parts
        scanner.parts = []
        return parts
