"""Turns a chat into tokens, so that all of it reaches the model.

Templates drop without a word what they do not know: a second system message, calls, a role. So each
shape of chat is first tried on a stand-in, and gets the fewest repairs with which nothing is lost.
If none serve, the chat is refused by the name of the part.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from infer.chat import outline, repairs, template
from infer.chat.formats import format_of
from infer.chat.formats.base import Expected, Thinking, Tools
from infer.chat.messages import THINKING, THINKING_KEYS, Message, Messages, map_text, normalized
from infer.chat.outline import StandIn, Turn
from infer.chat.prompt import ChatPrompt
from infer.chat.repairs import Repair
from infer.chat.tools import Function, Toolbox, checked_tools, definition
from infer.text.tokenizer import Tokenizer

_QUESTION = {"role": "user", "content": "?"}
_CUT = "918273645546372819"  # It marks the end of a message that the model is to continue.
_MOST_SHAPES = 4096

type _Arguments = Mapping[str, Any]


class ChatEncoder:
    """A tokenizer with its chat format.

    Attributes:
      format: How the model writes thinking and calls.
      tokenizer: The tokenizer for answers. It shows the format's tags, and knows its endings.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._plain = tokenizer
        shows_tools = "q0x" in self._tried([_QUESTION], [outline.TOOL], True)
        self.format = format_of(tokenizer.templates, shows_tools)
        specials = tokenizer.special_tokens.items()
        endings = {token for token, name in specials if name in self.format.endings}
        showing = tokenizer.showing(self.format.tags)
        answers = dataclasses.replace(showing, eos_ids=tokenizer.eos_ids | endings)
        is_same = not answers.shown and answers.eos_ids == tokenizer.eos_ids
        self.tokenizer = tokenizer if is_same else answers
        answer = {"role": "assistant", "content": "a"}
        self._thinking_keys = [
            key
            for key in THINKING_KEYS
            if "q1x" in self._tried([_QUESTION, answer | {key: "q1x"}], [], False)
        ]
        self._chosen_repairs: dict[int, Sequence[Repair]] = {}  # By the hash of a chat's shape.

    def prompt(
        self,
        messages: Messages,
        limit: int,
        tools: Any = None,
        template_arguments: Any = None,
        continue_final_message: bool = False,
    ) -> ChatPrompt:
        """Returns a chat's prompt. A special token's name in anything given stays plain text."""
        text = self.render(messages, tools, template_arguments, continue_final_message)
        ids = self._plain.encode_rendered([text], limit)[0]
        functions = tuple(map(Function.of, tools or ())) if self.format.reads_calls else ()
        if continue_final_message:
            thinking: Thinking = (
                "open" if self._is_thinking(normalized(messages[-1:])[0]) else "none"
            )
        else:
            thinking = self._thinking_after(text)
        expected = Expected(thinking, continue_final_message, Toolbox(functions))
        return ChatPrompt(ids, expected, self.format, self.tokenizer)

    def render(
        self,
        messages: Messages,
        tools: Any = None,
        template_arguments: Any = None,
        continue_final_message: bool = False,
    ) -> str:
        """Returns the text for `Tokenizer.encode_rendered`."""
        turns = self.turns(messages)
        arguments = template.checked(template_arguments)
        if not continue_final_message:
            return self._rendered(turns, tools, arguments)
        *earlier, last = turns
        if last["role"] != "assistant" or "tool_calls" in last:
            raise ValueError("only a last message with an assistant's text can be continued")
        if self._is_thinking(last):
            return self._inside_thinking(earlier, last["content"], tools, arguments)
        turns = [*earlier, last | {"content": last["content"] + _CUT}]
        text = self._rendered(turns, tools, {**arguments, "add_generation_prompt": False})
        return text.rpartition(_CUT)[0]

    def turns(self, messages: Messages) -> list[Message]:
        """Returns the messages in their plain form, as the turns that the model has."""
        turns = normalized(messages)
        return repairs.one_call_per_turn(turns) if self.format.one_call_per_turn else turns

    def prompt_and_answer(
        self, turns: list[Message], tools: Any, arguments: _Arguments
    ) -> tuple[str, str]:
        """Returns the prompt for the last of the turns, and all that the model writes after it."""

        def both(turns: list[Message]) -> tuple[str, str]:
            asking, ended = ({**arguments, "add_generation_prompt": x} for x in (True, False))
            return self._rendered(turns[:-1], tools, asking), self._rendered(turns, tools, ended)

        thinking, answer = self._apart_from_thinking(turns[-1])
        thinking = self._plain.escaped(thinking.strip())
        prompt, whole = both(turns)
        # The template may rewrite earlier turns once this one is there. Then it is rendered alone.
        system = [turn for turn in turns[:1] if turn["role"] == "system"]
        shorter = ([*opening, _QUESTION, turns[-1]] for opening in (system, []))
        for alone, text in itertools.chain([(prompt, whole)], map(both, shorter)):
            if text.startswith(alone) and thinking in text[len(alone) :]:
                return prompt, text[len(alone) :]
        # Or it drops even this turn's thinking, though its prompt may open some.
        opening, closing = self.format.think
        empty = re.compile(rf"{re.escape(opening)}\s*({re.escape(closing)}\s*)?")
        begun = empty.fullmatch(alone, max(alone.rfind(opening), 0))
        start = alone[: begun.start()] if begun else alone
        whole = both([_QUESTION, answer])[1]
        if thinking and begun and begun[1]:
            raise ValueError(
                f"message {len(turns)} has thinking, but the chat template's prompt rules it out. "
                "See data.template_arguments"
            )
        if not whole.startswith(start):
            raise ValueError(
                f"the chat template ends the prompt for message {len(turns)} with "
                f"{prompt[-40:]!r}, but does not write that message after it. "
                "See data.template_arguments"
            )
        text = whole[len(start) :]
        text = text[found.end() :] if (found := empty.match(text)) and found[1] else text
        if begun and not begun[1]:
            return prompt, f"{thinking}\n{closing}\n\n{text}"
        return prompt, self.format.with_thinking(thinking, text) if thinking else text

    def _apart_from_thinking(self, answer: Message) -> tuple[str, Message]:
        """Returns an answer's thinking, which may be part of its text, and the rest of it."""
        rest = {key: value for key, value in answer.items() if key != THINKING}
        opening, closing = self.format.think
        if THINKING in answer or closing not in answer["content"]:
            return answer.get(THINKING, ""), rest
        thinking, _, text = answer["content"].partition(closing)
        return thinking.lstrip().removeprefix(opening), rest | {"content": text.lstrip()}

    def _inside_thinking(
        self, earlier: list[Message], content: str, tools: Any, arguments: _Arguments
    ) -> str:
        opening = self.format.think[0]
        prompt = self._rendered(earlier or [_QUESTION], tools, arguments)
        if prompt.rstrip().endswith(opening):
            prompt = prompt.rstrip().removesuffix(opening)
        return prompt + opening + self._plain.escaped(content.partition(opening)[2])

    def _is_thinking(self, answer: Message) -> bool:
        """Returns whether an answer's text has opened its thinking, and not closed it."""
        opening, closing = self.format.think
        return answer["content"].lstrip().startswith(opening) and closing not in answer["content"]

    def _thinking_after(self, text: str) -> Thinking:
        """Returns whether a prompt leaves thinking to the model, opens it, or rules it out."""
        opening, closing = self.format.think
        if (ending := text[-99:].rstrip()).endswith((opening, closing)):
            return "open" if ending.endswith(opening) else "none"
        has_token = self._plain.backend.token_to_id(opening) is not None
        return "optional" if has_token or closing in self._plain.templates else "none"

    def _rendered(self, turns: list[Message], tools: Any, arguments: _Arguments) -> str:
        if self._plain.template is None:
            raise ValueError("this model has no chat template; give it a plain prompt")
        # The repairs come after the escaping, so that the tags which they add are real tokens.
        given = turns, checked_tools(tools or ()), arguments
        turns, tools, arguments = map_text(self._plain.escaped, given)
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
        knows_thinking = self._thinking_keys or self.format.think[1] in self._plain.templates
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
        own = self._plain
        variables = {
            **own.template_tokens,
            **arguments,
            "messages": messages,
            "tools": tools or None,
        }
        return template.render(
            (own.tools_template if tools else "") or own.template or "", variables
        )

    def _tried(self, messages: Sequence[Message], tools: Tools, asks: bool) -> str:
        try:
            return self._applied(messages, tools, {"add_generation_prompt": asks})
        except ValueError:
            return ""
