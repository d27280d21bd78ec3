"""Turns a chat into the prompt for its next answer."""

import dataclasses
import math
from typing import Any

from infer.chat import picture_parts, repairs, template
from infer.chat.formats.base import Expected, Thinking
from infer.chat.messages import Message, Messages, normalized
from infer.chat.pictures import PictureReader, View, inserted
from infer.chat.prompt import ChatPrompt
from infer.chat.renderer import ChatRenderer
from infer.chat.tools import Function, Toolbox
from infer.text.tokenizer import Tokenizer

_CUT = "918273645546372819"  # It marks the end of a message that the model is to continue.
TEXT_ONLY = "only text is read here"


class ChatEncoder:
    """A tokenizer with its chat format.

    Attributes:
      format: How the model writes thinking and calls.
      tokenizer: The tokenizer for answers. It shows the format's tags, and knows its endings.
    """

    def __init__(self, tokenizer: Tokenizer, pictures: PictureReader | str = TEXT_ONLY) -> None:
        """`pictures` reads them, or says why this model takes none."""
        self._plain = tokenizer
        self._pictures = pictures
        self._renderer = ChatRenderer(tokenizer, None if isinstance(pictures, str) else pictures)
        self.format = self._renderer.format
        specials = tokenizer.special_tokens.items()
        endings = {token for token, name in specials if name in self.format.endings}
        showing = tokenizer.showing(self.format.tags)
        answers = dataclasses.replace(showing, eos_ids=tokenizer.eos_ids | endings)
        is_same = not answers.shown and answers.eos_ids == tokenizer.eos_ids
        self.tokenizer = tokenizer if is_same else answers

    def prompt(
        self,
        messages: Messages,
        limit: int,
        tools: Any = None,
        template_arguments: Any = None,
        continue_final_message: bool = False,
    ) -> ChatPrompt:
        """Returns a chat's prompt. A special token's name in anything given stays plain text."""
        messages, sources = picture_parts.with_marks(messages)
        options = tools, template_arguments, continue_final_message
        text, views = self._with_pictures(messages, sources, options, limit)
        ids = self._plain.encode_rendered([text], limit)[0]
        if views:
            ids, views = self.reader.placed(ids, views)
        functions = tuple(map(Function.of, tools or ())) if self.format.reads_calls else ()
        if continue_final_message:
            [last] = normalized(messages[-1:])
            thinking: Thinking = "open" if self._is_thinking(last) else "none"
        else:
            thinking = self._thinking_after(text)
        expected = Expected(thinking, continue_final_message, Toolbox(functions))
        return ChatPrompt(ids, expected, self.format, self.tokenizer, views)

    def render(
        self,
        messages: Messages,
        tools: Any = None,
        template_arguments: Any = None,
        continue_final_message: bool = False,
    ) -> str:
        """Returns the text for `Tokenizer.encode_rendered`, with one token for a picture's view."""
        options = tools, template_arguments, continue_final_message
        return self._with_pictures(*picture_parts.with_marks(messages), options, math.inf)[0]

    @property
    def reader(self) -> PictureReader:
        """What reads its pictures. It raises the reason if the model takes none."""
        if isinstance(self._pictures, str):
            raise ValueError(f"a message has an image, but {self._pictures}")
        return self._pictures

    def _with_pictures(
        self, marked: Messages, sources: list[Any], options: tuple[Any, ...], limit: float
    ) -> tuple[str, tuple[View, ...]]:
        if not sources:
            return self._marked_text(marked, *options), ()
        reader = self.reader
        return inserted(self._marked_text(marked, *options), reader.read(sources, limit))

    def _marked_text(
        self, messages: Messages, tools: Any, template_arguments: Any, continue_final_message: bool
    ) -> str:
        turns = self.turns(messages)
        arguments = template.checked(template_arguments)
        if not continue_final_message:
            return self._renderer.render(turns, tools, arguments)
        *earlier, last = turns
        if last["role"] != "assistant" or "tool_calls" in last:
            raise ValueError("only a last message with an assistant's text can be continued")
        if self._is_thinking(last):
            asking = self._marked_text(earlier, tools, arguments, False)
            prompt, _ = self.format.without_thinking_tags(asking)
            opening = self.format.think[0]
            return prompt + opening + self._plain.escaped(last["content"].partition(opening)[2])
        turns = [*earlier, last | {"content": last["content"] + _CUT}]
        text = self._renderer.render(turns, tools, {**arguments, "add_generation_prompt": False})
        return text.rpartition(_CUT)[0]

    def turns(self, messages: Messages) -> list[Message]:
        """Returns the messages in their plain form, as the turns that the model has."""
        turns = normalized(messages)
        return repairs.one_call_per_turn(turns) if self.format.one_call_per_turn else turns

    def _is_thinking(self, answer: Message) -> bool:
        """Returns whether an answer's text has opened its thinking, and not closed it."""
        opening, closing = self.format.think
        return answer["content"].lstrip().startswith(opening) and closing not in answer["content"]

    def _thinking_after(self, text: str) -> Thinking:
        """Returns whether a prompt leaves thinking to the model, opens it, or rules it out."""
        opening, closing = self.format.think
        if (ending := text[-99:].rstrip()).endswith((opening, closing)):
            return "open" if ending.endswith(opening) else "none"
        has_token = self._plain.backend.token_to_id(self.format.think_token) is not None
        return "optional" if has_token or closing in self._plain.templates else "none"
