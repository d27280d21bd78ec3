"""Ways to rewrite a chat, for templates that would refuse it or leave some of it out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from infer.chat.messages import THINKING, Message, paragraphs

type Repair = Callable[[list[Message]], list[Message]]


def with_instructions(messages: list[Message], text: str) -> list[Message]:
    """Adds a text to the system message that opens the chat, or makes one."""
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    first, *others = messages
    return [first | {"content": paragraphs(first["content"], text)}, *others]


def one_call_per_turn(messages: list[Message]) -> list[Message]:
    """Splits an answer with several calls into one for each, which its own result follows."""
    return list(_split_calls(messages))


def _split_calls(messages: list[Message]) -> Iterator[Message]:
    end = 0
    while end < len(messages):
        message = messages[end]
        start = end = end + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        while end < len(messages) and messages[end]["role"] == "tool":
            end += 1
        places = {str(call["id"]): i for i, call in enumerate(calls) if "id" in call}
        results: list[list[Message]] = [[] for _ in calls]
        for i, result in enumerate(messages[start:end]):
            place = places.get(str(result.get("tool_call_id")), min(i, len(calls) - 1))
            results[place].append(result)
        for call, own in zip(calls, results, strict=True):
            yield message | {"tool_calls": [call]}
            yield from own
            message = {key: x for key, x in message.items() if key != THINKING} | {"content": ""}


def one_system_message(messages: list[Message]) -> list[Message]:
    """Joins the system messages that open the chat, and gives any later one to the user."""
    count = next((i for i, x in enumerate(messages) if x["role"] != "system"), len(messages))
    rest = [_as_user(x) if x["role"] == "system" else x for x in messages[count:]]
    return _joined(messages[:count]) + rest


def no_system_message(messages: list[Message]) -> list[Message]:
    """Puts the system's text at the start of the user's."""
    if all(each["role"] != "system" for each in messages):
        return messages
    return alternating([_as_user(x) if x["role"] == "system" else x for x in messages])


def calls_as_text(
    with_calls: Callable[[str, Sequence[Mapping[str, Any]]], str], messages: list[Message]
) -> list[Message]:
    def as_text(message: Message) -> Message:
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return others | {"content": with_calls(message["content"], message["tool_calls"])}

    return [as_text(each) if "tool_calls" in each else each for each in messages]


def results_from_the_user(messages: list[Message]) -> list[Message]:
    def as_text(message: Message) -> Message:
        text = f"<tool_response>\n{message['content']}\n</tool_response>"
        return {"role": "user", "content": text}

    if all(each["role"] != "tool" for each in messages):
        return messages
    return alternating([as_text(each) if each["role"] == "tool" else each for each in messages])


def alternating(messages: list[Message]) -> list[Message]:
    """Drops empty answers, and joins neighbours of one role."""
    said = [
        each
        for each in messages
        if each["role"] != "assistant" or each["content"] or each.keys() & {"tool_calls", THINKING}
    ]
    return _joined(said) or messages


def _as_user(message: Message) -> Message:
    return message | {"role": "user"}


def _joined(messages: list[Message]) -> list[Message]:
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else {}
        if last.get("role") == message["role"] != "tool" and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])

    def joined(run: list[Message]) -> Message:
        keys = {"content", THINKING} & {key for each in run for key in each}
        return run[-1] | {key: paragraphs(*(each.get(key, "") for each in run)) for key in keys}

    return list(map(joined, runs))
