"""What formats have in common: thinking between two tags, and then text among tagged calls."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from infer.chat.messages import Message
from infer.chat.scanner import Scanner, Waiting
from infer.chat.tools import Call, Function, Toolbox, in_usual_form
from infer.text.rules import ANY_TEXT, Rules, literal

type Thinking = Literal["none", "optional", "open"]  # With "open", the prompt has begun it.
type Tools = Sequence[Mapping[str, Any]]

_SPACE = r"/[ \t\r\n]*/"


@dataclasses.dataclass(frozen=True)
class Expected:
    """What may follow a prompt."""

    thinking: Thinking = "none"
    continues: bool = False  # Whether the prompt ends inside the answer's text.
    tools: Toolbox = Toolbox()
    content: str = ""  # The body of a Lark rule that the text must fit, if there is one.


class Format:
    """A family's way of writing answers. This class itself reads thinking, and no calls.

    A subclass sets the tags, and says how one call is read, written and held to its schema.
    """

    opening: ClassVar[str] = ""  # The tags around a call.
    closing: ClassVar[str] = ""  # With none, a call ends at the next one or with the answer.
    separator: ClassVar[str] = ""  # What the template writes between two calls.
    other_tags: ClassVar[tuple[str, ...]] = ()  # Further special tokens that the parser must see.
    endings: ClassVar[tuple[str, ...]] = ()  # Special tokens that end an answer, as EOS does.
    one_call_per_turn: ClassVar[bool] = False
    always_held: ClassVar[bool] = False  # Whether even calls that are not strict get a grammar.
    explains_tools: ClassVar[bool] = False  # Whether it also serves if a template shows no tools.

    def __init__(self, template: str, shows_tools: bool) -> None:
        self.shows_tools = shows_tools
        self.think = ("[THINK]", "[/THINK]") if "[THINK]" in template else ("<think>", "</think>")
        self.think_token = self.think[0]  # The token with which the opening tag starts.

    @staticmethod
    def recognizes(template: str) -> bool:
        return False

    @property
    def reads_calls(self) -> bool:
        return type(self) is not Format

    @property
    def tags(self) -> list[str]:
        return [*self.think, self.opening, self.closing, *self.other_tags]

    def adapted(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """Returns the messages and the tools in the form that the family's templates take."""
        return messages, list(map(in_usual_form, tools)) if self.reads_calls else tools

    def read_calls(self, text: str, tools: Toolbox) -> tuple[list[Call], str] | None:
        """Returns the calls with which the text after an opening tag starts, and the rest."""
        raise NotImplementedError

    def written(self, name: str, arguments: Any) -> str:
        """Returns a call's text between its tags."""
        raise NotImplementedError

    def call_rule(self, function: Function, rules: Rules) -> str:
        """Returns the body of a Lark rule for a call's text between its tags."""
        raise NotImplementedError

    def with_calls(self, content: str, calls: Sequence[Mapping[str, Any]]) -> str:
        """Returns an answer's text with its calls, for a template that would leave some out."""
        texts = (self.opening + self.written(**each["function"]) + self.closing for each in calls)
        return content + self.separator * bool(content) + self.separator.join(texts)

    def with_thinking(self, thinking: str, content: str) -> str:
        return f"{self.think[0]}\n{thinking}\n{self.think[1]}\n\n{content}"

    def without_thinking_tags(self, prompt: str) -> tuple[str, Thinking]:
        """Returns a prompt without any thinking tags at its end, and what they would allow."""
        start, opening, rest = prompt.rpartition(self.think[0])
        if not opening or rest.strip() not in ("", self.think[1]):
            return prompt, "optional"
        return start, "none" if rest.strip() else "open"

    def read(self, answer: Scanner, expected: Expected) -> Waiting[None]:
        """Takes an answer apart. A call that is not well formed stays content."""
        opening, closing = self.think
        thinks = expected.thinking == "open"
        if expected.thinking == "optional" and (thinks := (yield from answer.starts_with(opening))):
            answer.skip_past(opening)
        if thinks:
            yield from answer.skip_space()
            if (yield from answer.emit_until("thinking", closing)):
                answer.skip_past(closing)
                yield from answer.skip_space()
        if expected.tools.functions:
            yield from self.read_text_and_calls(answer, expected)
        yield from answer.emit_rest()

    def read_text_and_calls(self, answer: Scanner, expected: Expected) -> Waiting[None]:
        if expected.content and not (yield from answer.starts_with(self.opening)):
            return  # A tag inside a JSON string is no call.

        def read(text: str) -> tuple[list[Call], str] | None:
            found = self.read_calls(text, expected.tools)
            # The token limit may have cut the closing tag short.
            is_closed = found and (not self.closing or self.closing.startswith(found[1].strip()))
            return (found[0], "" if self.closing else found[1]) if found and is_closed else None

        while (yield from answer.emit_until("content", self.opening)):
            start = answer.text.index(self.opening) + len(self.opening)
            if (yield from answer.emit_calls(start, self.closing or self.opening, read)):
                answer.skip(len(self.closing) if answer.text else 0)
                yield from answer.skip_space()
            else:
                answer.emit("content", start)

    def grammar(self, expected: Expected, rules: Rules) -> str:
        """Returns the body of the Lark rule for a whole answer."""
        opening, closing = map(literal, self.think)
        thought = rules.lazy(f"{ANY_TEXT} {closing}")
        if expected.content or expected.tools.is_required:
            choices = [rules.rule(expected.content)] if expected.content else []
            choices += [self.calls_rule(expected.tools, rules)] if expected.tools.functions else []
            answer = rules.rule(" | ".join(choices))
            thought += r" /\n{0,2}/"
            # Only its own token may open the thinking, or any "<" would lead nowhere else.
            if expected.thinking == "optional" and (token := rules.token(self.think_token)):
                rest = literal(self.think[0].removeprefix(self.think_token))
                return f"({token} {rest} {thought})? {answer}"
            return f"{thought} {answer}" if expected.thinking == "open" else answer

        answer = self.free_rule(expected.tools, rules, ANY_TEXT)
        if expected.thinking != "optional":
            return f"{thought} {answer}" if expected.thinking == "open" else answer
        # Text that opens the thinking is no other text, so a tag inside it starts no call.
        thought = rules.lazy(f"{_SPACE} {opening} {ANY_TEXT} {closing}")
        plain = f"({ANY_TEXT} & ~({_SPACE} {opening} {ANY_TEXT}))"
        return f"{thought} {answer} | {self.free_rule(expected.tools, rules, plain)}"

    def calls_rule(self, tools: Toolbox, rules: Rules) -> str:
        """Returns a rule for one or more calls, with no text around them."""
        call = self._after_opening(tools, rules)
        others = "" if tools.is_single else f"({literal(self.separator + self.opening)} {call})*"
        return rules.rule(f"{literal(self.opening)} {call} {others}")

    def free_rule(self, tools: Toolbox, rules: Rules, first: str) -> str:
        """Returns a rule for any text with any calls in it. The text before them fits `first`."""
        call = self._after_opening(tools, rules)
        before, between = (rules.lazy(f"{x} {literal(self.opening)}") for x in (first, ANY_TEXT))
        rest = "" if tools.is_single else f"({between} {call})* {rules.terminal(ANY_TEXT)}"
        return rules.rule(f"{rules.terminal(first)} | {before} {call} {rest}")

    def any_call_rule(self, tools: Toolbox, rules: Rules) -> str:
        return rules.rule(" | ".join(rules.rule(self.call_rule(x, rules)) for x in tools.functions))

    def _after_opening(self, tools: Toolbox, rules: Rules) -> str:
        return rules.rule(f"{self.any_call_rule(tools, rules)} {literal(self.closing)}")
