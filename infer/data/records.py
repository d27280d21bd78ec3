"""Reads the usual forms of a conversation, of a pair of answers, and of a prompt."""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from infer.chat import picture_parts, template
from infer.chat.messages import ROLES, THINKING, normalized

_FORMS = (
    '"messages", "conversations", "prompt" and "completion", "instruction" and "output", or "text"'
)
# The keys by which other trainers mark a row or a message, with the value that lets it be trained.
MARKS = {
    **dict.fromkeys(("weight", "label", "kto_tag", "train", "training", "loss"), True),
    "masked": False,
}
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


@dataclasses.dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    trained: list[int]  # The indices of the trained messages.
    tools: Any
    template_arguments: Mapping[str, Any]
    unread: Set[str]  # The row's other keys.
    pictures: Sequence[Any] = ()  # What each marked part held: see `infer.chat.picture_parts`.

    @property
    def template_keys(self) -> set[str]:
        """The further keys that only a template can give a meaning."""
        keys = {key for message in self.messages for key in message.keys() - _marks(message)}
        known = {"role", "content", "tool_calls", "tool_call_id", THINKING}
        return {*keys, *self.template_arguments} - known


@dataclasses.dataclass(frozen=True)
class Plain:
    """Text with no template. Only the completion is trained."""

    prompt: str
    completion: str
    unread: Set[str] = frozenset()


@dataclasses.dataclass(frozen=True)
class Question:
    """A prompt with no answer."""

    given: Any  # The string or the messages, as the row has them.
    messages: list[dict[str, Any]]
    tools: Any
    template_arguments: Mapping[str, Any]
    columns: dict[str, Any]  # The row's other values, under their keys as it spells them.


def parse(value: Any, has_template: bool) -> Chat | Plain | None:
    """Reads one row, or returns None if it is marked as not to be learned.

    Without a template, a prompt and a completion are joined as they are.
    """
    row = _keyed(value)  # Each key is removed from it as it is read.
    first = 1  # The first message that can be trained. An opening greeting answers nothing.
    pictures: list[Any] = []

    def unread() -> set[str]:
        return row.keys() - _marks(row)

    match row:
        case {"messages": turns} | {"conversations": turns}:
            del row["messages" if "messages" in row else "conversations"]
            messages = _messages(_decoded("messages", turns), pictures=pictures)
        case {"prompt": prompt, "completion": completion}:
            del row["prompt"], row["completion"]
            if isinstance(prompt, str) and isinstance(completion, str) and not has_template:
                return Plain(prompt, completion, unread()) if _is_wanted(row) else None
            messages = _messages(prompt, "user", pictures)
            first = len(messages)
            messages = messages + _messages(completion, "assistant")
        case {"instruction": str(), "output": str()}:
            messages = _alpaca(row)
        case {"text": str(text)}:
            # A number beside a plain text is its class, as in data for classifiers.
            if str(row.get("label")).isdecimal():
                row["label"] = "a class"
            return Plain("", text, unread() - {"text"}) if _is_wanted(row) else None
        case {"chosen": _, "rejected": _}:
            raise ValueError("it is a pair of a chosen and a rejected answer, so it is for DPO")
        case _:
            keys = ", ".join(row) or "none"
            raise ValueError(f"it must be an object with {_FORMS}, but its keys are {keys:.200}")
    if not _is_wanted(row):
        return None
    if messages[0]["role"] != "system" and (system := row.pop("system", "")):
        messages = _messages(system, "system") + messages
        first += 1
    answers = (i for i in range(first, len(messages)) if messages[i]["role"] == "assistant")
    if not (trained := [i for i in answers if _is_wanted(messages[i])]):
        raise ValueError("it has no assistant's answer to train on")
    tools, arguments = _for_the_template(row)
    return Chat(messages, trained, tools, arguments, unread(), pictures)


def parse_pair(value: Any, has_template: bool) -> list[Chat | Plain] | None:
    """Reads the chosen and the rejected answer, each after the prompt, as `parse` reads a row.

    Where the two hold the prompt themselves, it is the start that they share.
    """
    row = _keyed(value)
    if not {"chosen", "rejected"} <= row.keys():
        keys = ", ".join(row) or "none"
        raise ValueError(f'it must have "chosen" and "rejected", but its keys are {keys:.200}')
    answers = [row.pop("chosen"), row.pop("rejected")]
    prompt = row.pop("prompt", None)
    if all(isinstance(each, str) for each in answers):
        if prompt is None:  # It is a text with its own marks for the turns.
            prompt = "".join(_shared_start(*answers)).removesuffix(" ")
            answers = [each[len(prompt) :] for each in answers]
            has_template = False
    else:
        answers = [_messages(each, "assistant") for each in answers]
        if prompt is None or answers[0][0]["role"] != "assistant":
            prompt = _shared_start(*(each[:-1] for each in answers))
            answers = [each[len(prompt) :] for each in answers]
    if not prompt:
        raise ValueError("it has no prompt, and its two answers start differently")
    others = {key: row.pop(key) for key in ("messages", "conversations") if key in row}
    pair = []
    for answer in answers:
        if (one := parse(row | {"prompt": prompt, "completion": answer}, has_template)) is None:
            return None
        pair.append(dataclasses.replace(one, unread={*one.unread, *others}))
    return pair


def parse_question(value: Any) -> Question:
    row = _keyed(value)
    if "prompt" not in row:
        raise ValueError(
            f'it must have a "prompt", but its keys are {", ".join(row) or "none":.200}'
        )
    messages = _messages(row["prompt"], "user")
    if messages[0]["role"] != "system" and (system := row.get("system")):
        messages = _messages(system, "system") + messages
    columns = {key: each for key, each in value.items() if key.lower() != "prompt"}
    return Question(row["prompt"], messages, *_for_the_template(row), columns)


def _shared_start[T](one: Iterable[T], other: Iterable[T]) -> list[T]:
    pairs = zip(one, other, strict=False)
    return [item for item, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]


def _for_the_template(row: dict[str, Any]) -> tuple[Any, Mapping[str, Any]]:
    """Takes the tools and the template's arguments from a row."""
    key = "template_arguments" if "template_arguments" in row else "chat_template_kwargs"
    arguments = template.checked(_decoded(key, row.pop(key, None)))
    return _decoded("tools", row.pop("tools", None) or None), arguments


def _keyed(value: Any) -> dict[str, Any]:
    """Lowers the keys' case and drops nulls, which exports from tables write for absent keys."""
    if not isinstance(value, dict):
        return {}
    return {key.lower(): each for key, each in value.items() if each is not None}


def _alpaca(row: dict[str, Any]) -> list[dict[str, Any]]:
    """Takes Alpaca's keys from a row, and any `history` of earlier questions and answers."""
    question = "\n\n".join(
        str(x) for x in (row.pop("instruction"), row.pop("input", "")) if x != ""
    )
    pairs = [*_decoded("history", row.pop("history", None) or []), (question, row.pop("output"))]
    messages = []
    for asked, answered in pairs:
        messages += _messages(asked, "user") + _messages(answered, "assistant")
    return messages


def _messages(
    turns: Any, role_of_text: str = "", pictures: list[Any] | None = None
) -> list[dict[str, Any]]:
    """Returns plain messages. Pictures are marked and added to `pictures`, or else refused."""
    if role_of_text and isinstance(turns, str):
        turns = [{"role": role_of_text, "content": turns}]
    messages = list(map(_message, turns)) if isinstance(turns, list) else []
    if pictures is not None:
        messages = [picture_parts.marked(each, pictures) for each in messages]
    return normalized(messages)


def _message(turn: Any) -> dict[str, Any]:
    message = _keyed(turn)
    role = message.pop("from", message.get("role"))
    content = message.pop("value", None)
    if (name := str(role).lower()) not in (*ROLES, "function_call"):
        raise ValueError(f"a message's role must be system, user, assistant or tool, not {role!r}")
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f"a message's weight must be 0 or 1, not {message['weight']!r}")
    if name == "function_call":
        calls = _decoded(name, content or "")
        calls = calls if isinstance(calls, list) else [calls]
        return message | {"role": "assistant", "content": "", "tool_calls": calls}
    return {"content": content} | message | {"role": ROLES[name]}


def _decoded(name: str, value: Any) -> Any:
    """Returns a value that may be stored as the text of its JSON, as in a cell of a table."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"its {name} must be JSON: {error}") from None


def _is_wanted(values: Mapping[str, Any]) -> bool:
    """Returns whether the marks of a row or a message let it be trained."""
    return all(truth == MARKS[key] for key, truth in _marks(values).items())


def _marks(values: Mapping[str, Any]) -> dict[str, bool]:
    """Returns the marks that are true or false. With another value, a key is not read."""
    found = {key: str(values[key]).strip().lower() for key in MARKS if key in values}
    return {key: _TRUTH[text] for key, text in found.items() if text in _TRUTH}
