"""Finds all that the model must write for a stored answer, which is what training teaches."""

import itertools
from collections.abc import Mapping
from typing import Any

from infer.chat.encoder import ChatEncoder
from infer.chat.formats.base import Format
from infer.chat.messages import THINKING, Message
from infer.chat.outline import QUESTION


def prompt_and_answer(
    encoder: ChatEncoder, turns: list[Message], tools: Any, arguments: Mapping[str, Any]
) -> tuple[str, str]:
    """Returns the prompt for the last of the turns, and the text that follows it."""

    def both(turns: list[Message]) -> tuple[str, str]:
        asking, ended = ({**arguments, "add_generation_prompt": x} for x in (True, False))
        return encoder.render(turns[:-1], tools, asking), encoder.render(turns, tools, ended)

    form = encoder.format
    thinking, answer = _apart_from_thinking(turns[-1], form)
    thinking = encoder.tokenizer.escaped(thinking.strip())
    prompt, whole = both(turns)
    # The template may rewrite earlier turns once this one is there. Then it is rendered alone.
    system = [turn for turn in turns[:1] if turn["role"] == "system"]
    shorter = ([*opening, QUESTION, turns[-1]] for opening in (system, []))
    for start, text in itertools.chain([(prompt, whole)], map(both, shorter)):
        if text.startswith(start) and thinking in text[len(start) :]:
            return prompt, text[len(start) :]

    # Or it drops even this turn's thinking, though its prompt may open some.
    start, whole = both([QUESTION, answer])
    start, state = form.without_thinking_tags(start)
    if thinking and state == "none":
        raise ValueError(
            f"message {len(turns)} has thinking, but the chat template's prompt rules it out. "
            "See data.template_arguments"
        )
    if not whole.startswith(start):
        raise ValueError(
            f"the chat template ends the prompt for message {len(turns)} with {prompt[-40:]!r}, "
            "but does not write that message after it. See data.template_arguments"
        )
    text = whole[len(start) :]
    before, closing, after = text.partition(form.think[1])
    text = after.lstrip() if closing and before.strip() in ("", form.think[0]) else text
    if state == "open":
        return prompt, form.with_thinking(thinking, text).removeprefix(form.think[0]).removeprefix(
            "\n"
        )
    return prompt, form.with_thinking(thinking, text) if thinking else text


def _apart_from_thinking(answer: Message, form: Format) -> tuple[str, Message]:
    """Returns an answer's thinking, which may be part of its text, and the rest of it."""
    rest = {key: value for key, value in answer.items() if key != THINKING}
    opening, closing = form.think
    if THINKING in answer or closing not in answer["content"]:
        return answer.get(THINKING, ""), rest
    thinking, _, text = answer["content"].partition(closing)
    return thinking.lstrip().removeprefix(opening), rest | {"content": text.lstrip()}
