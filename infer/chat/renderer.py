"""Applies a chat template so that all of a chat reaches the model.

Templates drop without a word what they do not know: a second system message, calls, a role. So each
shape of chat is first tried on a stand-in, and gets the fewest repairs with which nothing is lost.
If none serve, the chat is refused by the name of the part.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from infer.chat import outline, picture_parts, repairs, template
from infer.chat.formats import format_of
from infer.chat.formats.base import Tools
from infer.chat.messages import THINKING, THINKING_KEYS, Message, map_text
from infer.chat.outline import QUESTION, StandIn, Turn
from infer.chat.pictures import PictureReader
from infer.chat.repairs import Repair
from infer.chat.tools import checked_tools, definition
from infer.text.tokenizer import Tokenizer

_MOST_SHAPES = 4096

type _Arguments = Mapping[str, Any]


class ChatRenderer:
    """A tokenizer's template, with the format that trying it shows."""

    def __init__(self, tokenizer: Tokenizer, pictures: PictureReader | None = None) -> None:
        self._tokenizer = tokenizer
        self._pictures = pictures
        self._needs_parts = False  # Whether it shows a content only if that is a list.
        if not self._shows_a_question():
            self._needs_parts = True
            self._needs_parts = self._shows_a_question()
        shows_tools = outline.MARKER in self._tried([QUESTION], [outline.TOOL], asks=True)
        self.format = format_of(tokenizer.templates, shows_tools)
        self._thinking_keys = list(filter(self._shows_thinking, THINKING_KEYS))
        self._chosen_repairs: dict[int, Sequence[Repair]] = {}  # By the hash of a chat's shape.

    def render(self, turns: list[Message], tools: Any, arguments: _Arguments) -> str:
        """Returns the text for `Tokenizer.encode_rendered`, or names what cannot be shown."""
        if self._tokenizer.template is None:
            raise ValueError("this model has no chat template; give it a plain prompt")
        # The repairs come after the escaping, so that the tags which they add are real tokens.
        given = turns, checked_tools(tools or ()), arguments
        turns, tools, arguments = map_text(self._tokenizer.escaped, given)
        names = [str(definition(tool).get("name", "")) for tool in tools]
        turns, tools = self.format.adapted(turns, tools)
        shape = tuple(map(Turn.of, turns))
        key = hash((shape, bool(tools), repr(arguments)))
        if (chosen := self._chosen_repairs.get(key)) is None:
            if len(self._chosen_repairs) > _MOST_SHAPES:
                self._chosen_repairs.clear()
            chosen = self._chosen_repairs[key] = self._repairs(shape, bool(tools), arguments)
        text = self._repaired(turns, tools, arguments, chosen)
        if unseen := [name for name in names if name not in text]:
            raise ValueError(f"this model's chat template leaves out the tool {unseen[0]!r}")
        return text

    def _repairs(
        self, turns: tuple[Turn, ...], has_tools: bool, arguments: _Arguments
    ) -> Sequence[Repair]:
        """Returns the fewest repairs with which the template shows all of a chat of this shape."""
        # A template that knows of thinking decides for itself which turns keep theirs.
        knows_thinking = self._thinking_keys or self.format.think[1] in self._tokenizer.templates
        stand_in = StandIn(turns, needs_thinking=not knows_thinking)
        tools = [outline.TOOL] * has_tools
        known: list[Repair] = [repairs.one_system_message]
        if self.format.reads_calls:
            known.append(functools.partial(repairs.calls_as_text, self.format.with_calls))
        known += [repairs.results_from_the_user, repairs.alternating, repairs.no_system_message]
        useful = [repair for repair in known if repair(stand_in.messages) != stand_in.messages]
        if useful and repairs.alternating not in useful:  # Another repair may make neighbours.
            useful.append(repairs.alternating)
        missing = None
        for count in range(len(useful) + 1):
            for chosen in itertools.combinations(useful, count):
                try:
                    text = self._repaired(stand_in.messages, tools, arguments, chosen)
                except ValueError:
                    continue
                if (missing := next(stand_in.missing(text), None)) is None:
                    return chosen
        if missing:
            raise ValueError(f"this model's chat template leaves out {missing}")
        return ()  # The template raises, and the real chat will show why.

    def _repaired(
        self, turns: list[Message], tools: Tools, arguments: _Arguments, chosen: Sequence[Repair]
    ) -> str:
        for repair in chosen:
            turns = repair(turns)
        return self._applied(list(map(self._with_thinking, turns)), tools, arguments)

    def _with_thinking(self, message: Message) -> Message:
        """Puts a message's thinking under the template's key for it, or else before its text."""
        if THINKING not in message:
            return message
        thinking = (message := dict(message)).pop(THINKING)
        if self._thinking_keys:
            return message | {self._thinking_keys[0]: thinking}
        return message | {"content": self.format.with_thinking(thinking, message["content"])}

    def _applied(self, messages: Sequence[Message], tools: Tools, arguments: _Arguments) -> str:
        own = self._tokenizer
        pairs = [picture_parts.as_parts(each, self._needs_parts) for each in messages]
        variables = {
            **own.template_tokens,
            **arguments,
            "messages": [message for message, _ in pairs],
            "tools": tools or None,
        }
        source = (own.tools_template if tools else "") or own.template or ""
        text = template.render(source, variables)
        marks = [picture_parts.mark(number) for _, numbers in pairs for number in numbers]
        return self._with_marks(text, marks) if marks else text

    def _with_marks(self, text: str, marks: list[str]) -> str:
        """Puts the pictures' marks back, in the places that the template gave them."""
        assert self._pictures
        texts = text.split(self._pictures.template_text)
        if len(texts) != len(marks) + 1:
            raise ValueError(
                f"this model's chat template shows {len(texts) - 1} of the {len(marks)} pictures; "
                "it may take them only from the user"
            )
        return "".join(itertools.chain(*zip(texts, [*marks, ""], strict=True)))

    def _tried(self, messages: Sequence[Message], tools: Tools, asks: bool) -> str:
        try:
            return self._applied(messages, tools, {"add_generation_prompt": asks})
        except ValueError:
            return ""

    def _shows_a_question(self) -> bool:
        return outline.MARKER in self._tried([QUESTION | {"content": outline.MARKER}], [], True)

    def _shows_thinking(self, key: str) -> bool:
        answer = {"role": "assistant", "content": "a", key: outline.MARKER}
        return outline.MARKER in self._tried([QUESTION, answer], [], asks=False)
