"""Finds the pictures in a chat's messages.

Each leaves a mark in its message's text, which passes through every repair of the chat. A template
gets such a text as a list of parts again.
"""

import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from infer.chat.messages import Message

MOST_PICTURES = 64  # In one chat.
_EDGE = f"\ufffc{uuid.uuid4().int}\ufffc"  # No user's text can hold it.
_MARK = re.compile(rf"\n?{_EDGE}(\d+){_EDGE}\n?")
_ALONE = re.compile(rf"{_EDGE}(\d+){_EDGE}")


def mark(number: int | str) -> str:
    return f"{_EDGE}{number}{_EDGE}"


def picture_parts(messages: Iterable[Any]) -> Iterator[Any]:
    """Yields the parts that are pictures, from messages that are not yet checked."""
    for message in messages:
        if isinstance(message, Mapping) and isinstance(parts := message.get("content"), list):
            yield from filter(_is_picture, parts)


def with_marks(messages: Any) -> tuple[Any, list[Any]]:
    """Returns the messages with a mark for each picture, and what each of those parts holds."""
    sources: list[Any] = []
    if isinstance(messages, list | tuple):
        messages = [marked(message, sources) for message in messages]
    if any(source is None for source in sources):
        raise ValueError("a picture's part needs the key 'image' or 'image_url'")
    check_count(len(sources))
    return messages, sources


def marked(message: Any, sources: list[Any]) -> Any:
    """Marks a message's pictures, and adds to `sources` what each part holds, which may be None."""
    if not any(picture_parts([message])):
        return message
    content = []
    for part in message["content"]:
        if _is_picture(part):
            sources.append(source_of(part))
            part = {"type": "text", "text": mark(len(sources) - 1)}
        content.append(part)
    return {**message, "content": content}


def check_count(pictures: int) -> None:
    if pictures > MOST_PICTURES:
        raise ValueError(f"a chat may have {MOST_PICTURES} pictures, not {pictures}")


def as_parts(message: Message, always: bool) -> tuple[Message, list[str]]:
    """Returns the message as a template for pictures takes it, and the numbers of its pictures.

    The newlines that joined a mark to the parts beside it are dropped.
    """
    pieces = _MARK.split(message["content"])
    if len(pieces) == 1 and not always:
        return message, []
    parts = [
        {"type": "image"} if i % 2 else {"type": "text", "text": piece}
        for i, piece in enumerate(pieces)
        if piece or len(pieces) == 1
    ]
    return message | {"content": parts}, pieces[1::2]


def split(text: str) -> tuple[list[str], list[int]]:
    """Returns the texts around the marks of a rendered chat, and the marks' numbers."""
    pieces = _ALONE.split(text)
    return pieces[::2], list(map(int, pieces[1::2]))


def _is_picture(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def source_of(part: Mapping[str, Any]) -> Any:
    match {key: value for key, value in part.items() if value is not None}:
        case {"image_url": {"url": source}} | {"image_url": source}:
            return source
        case {"image": source} | {"url": source} | {"path": source}:
            return source
    return None
