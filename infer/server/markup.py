"""Takes a model's answer apart as it arrives, into thinking, content and tool calls."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple


class Thinking(NamedTuple):
    """The marks that an answer may start with. The first is empty if the prompt has opened it."""

    opening: str
    closing: str
    direct: str = ""  # What starts an answer that has no thinking.


THINK = Thinking("<think>", "</think>")
CALL = "<tool_call>"
END_CALL = "</tool_call>"
_FINAL = "<|channel|>final<|message|>"
HARMONY = Thinking("<|channel|>analysis<|message|>", f"<|end|><|start|>assistant{_FINAL}", _FINAL)

# Hermes, which Qwen follows, puts each call between tags. With Llama 3, a call is the whole answer.
type Style = Literal["hermes", "llama3"]

_LLAMA_OPENINGS = '{"name":', '{"type":"function"'
_ARGUMENTS = re.compile(r'"(?:arguments|parameters)"\s*:\s*')
_CALL_KEYS = {"name", "type", "id", "arguments", "parameters"}
_JSON = json.JSONDecoder()


def tags(template: str | None) -> list[str]:
    """Returns the special tokens that the parser must see.

    gpt-oss's are listed only for its template, since other models end their turns with those names.
    """
    channels = re.findall(r"<\|\w+\|>", HARMONY.closing) if is_harmony(template) else []
    return [THINK.opening, THINK.closing, CALL, END_CALL, *channels]


def is_harmony(template: str | None) -> bool:
    return _FINAL in (template or "")


class Part(NamedTuple):
    kind: Literal["reasoning_content", "content", "call"]
    text: str  # For a call this is its arguments, as JSON.
    name: str = ""


class Parser:
    """Gives the same text and calls however the answer is cut up.

    A call is given whole, once it is known to be well formed; one that is not stays content. White
    space around thinking and calls is dropped. Without a `style`, no calls are looked for.
    """

    def __init__(
        self, thinking: Thinking | None, style: Style | None, names: Collection[str]
    ) -> None:
        self._marks = thinking or THINK
        self._style = style
        self._names = names
        self._text = ""
        self._skips_space = False
        self._state = self._opening if thinking else self._answer
        self._searched = 0  # No call in `_text` ends before this.

    def feed(self, text: str, final: bool) -> list[Part]:
        self._text += text
        parts: list[Part] = []
        state = None
        while state != self._state:
            if self._skips_space:
                self._text = self._text.lstrip()
                self._skips_space = not self._text
            state = self._state
            parts += [part for part in state(final) if part.text]
        return parts

    def _opening(self, final: bool) -> Iterator[Part]:
        text = self._text.lstrip()
        opening, _, direct = self._marks
        if text.startswith(opening):
            self._text = text[len(opening) :]
            self._state = self._thought
            self._skips_space = True
        elif direct and text.startswith(direct):
            self._text = text[len(direct) :]
            self._state = self._answer
        elif final or not (opening.startswith(text) or direct.startswith(text)):
            self._state = self._answer
        yield from ()

    def _thought(self, final: bool) -> Iterator[Part]:
        closing = self._marks.closing
        yield Part("reasoning_content", self._before(closing, final).rstrip())
        if self._text.startswith(closing):
            self._text = self._text[len(closing) :]
            self._state = self._answer
            self._skips_space = True

    def _answer(self, final: bool) -> Iterator[Part]:
        if self._style != "llama3":
            self._state = self._prose if self._style else self._rest
            return
        start = "".join(self._text[:256].split())
        if not final and any(each.startswith(start[: len(each)]) for each in _LLAMA_OPENINGS):
            return
        while (found := _call_at(self._text)) and found[0].name in self._names:
            yield found[0]
            self._text = found[1].lstrip("; \n")
        self._state = self._rest

    def _rest(self, final: bool) -> Iterator[Part]:
        text = self._text
        self._text = ""
        yield Part("content", text)

    def _prose(self, final: bool) -> Iterator[Part]:
        text = self._before(CALL, final)
        if self._text.startswith(CALL):  # Its white space is kept until it proves to be a call.
            self._text = text[len(text.rstrip()) :] + self._text
            text = text.rstrip()
            self._state = self._call
            self._searched = 0
        yield Part("content", text)

    def _call(self, final: bool) -> Iterator[Part]:
        if not final and self._text.find(END_CALL, self._searched) < 0:
            self._searched = max(len(self._text) - len(END_CALL), 0)
            return
        self._searched = len(self._text) - len(END_CALL) + 1
        space, _, inside = self._text.partition(CALL)
        call, rest = _call_at(inside) or (None, "")
        if call and (rest.startswith(END_CALL) or (final and END_CALL.startswith(rest))):
            self._text = rest[len(END_CALL) :]
            self._state = self._prose
            self._skips_space = True
            yield call
        elif final:  # Until then, the closing tag may have been inside a string.
            self._text = inside
            self._state = self._prose
            yield Part("content", space + CALL)

    def _before(self, tag: str, final: bool) -> str:
        """Takes the text up to the tag, or up to what may yet be white space and then the tag."""
        text = self._text
        if (end := text.find(tag)) < 0:
            starts = range(max(len(text) - len(tag), 0), len(text) + 1)
            held = next(i for i in starts if tag.startswith(text[i:]))
            end = len(text) if final else len(text[:held].rstrip())
        self._text = text[end:]
        return text[:end]


def _call_at(text: str) -> tuple[Part, str] | None:
    """Returns the call with which a text starts, and the text after it."""
    try:
        call, end = _JSON.raw_decode(text := text.lstrip())
    except (ValueError, RecursionError):
        return None
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    arguments = call.get("arguments", call.get("parameters", {}))
    if not isinstance(arguments, dict | str) or call.keys() - _CALL_KEYS:
        return None
    # They stay as the model wrote them, since a float would lose digits.
    if isinstance(arguments, dict):
        key = _ARGUMENTS.search(text, 0, end)
        arguments = text[key.end() : _JSON.raw_decode(text, key.end())[1]] if key else "{}"
    return Part("call", arguments or "{}", call["name"]), text[end:].lstrip()
