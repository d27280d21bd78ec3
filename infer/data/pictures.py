"""Finds the pictures that a row of a file gives: in its messages' parts, or in a column of its own.

Such a file is the user's own, so a string in it may name another file.
"""

import dataclasses
import itertools
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from infer.chat import picture_parts
from infer.data.records import Chat

_COLUMNS = "images", "image"
_TAG = "<image>"  # LLaVA's and LLaMA-Factory's place for a picture in a text.
_PART = re.compile(r'"type\\?": ?\\?"image')  # A cell of a CSV file has its JSON as a string.


def located(source: Any, folder: Path) -> Any:
    """Turns a file's name into a path from `folder`, and a picture of `datasets` into its bytes."""
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path") or source
    is_a_name = isinstance(source, str) and not re.match("data:|https?://", source, re.IGNORECASE)
    return folder / os.path.expanduser(source) if is_a_name else source


def seems_to_have_pictures(row: Any) -> bool:
    return isinstance(row, dict) and bool(
        column_of(row) or _PART.search(json.dumps(row, default=str))
    )


def column_of(row: Mapping[str, Any]) -> list[Any]:
    cells = {key.lower(): value for key, value in row.items()}
    cell: Any = next(filter(None, map(cells.get, _COLUMNS)), [])
    if isinstance(cell, str) and cell.lstrip().startswith("["):  # As in a cell of a CSV file.
        cell = json.loads(cell)
    return cell if isinstance(cell, list) else [cell]


def with_column(chat: Chat, column: list[Any], folder: Path) -> Chat:
    """Returns the chat with the source of each of its pictures.

    The column's pictures go to the parts that name none, or else to `<image>` tags, or else before
    the first of the user's messages, as in TRL.
    """
    messages = chat.messages
    sources = list(chat.pictures)
    if column and not sources:
        messages, count = _with_marks(messages, len(column))
        sources = [None] * count
    if (places := sources.count(None)) != len(column):
        raise ValueError(
            f'its messages have places for {places} of its "images", not {len(column)}'
        )
    picture_parts.check_count(len(sources))
    given = iter(column)
    sources = [located(next(given) if each is None else each, folder) for each in sources]
    unread = chat.unread - set(_COLUMNS)
    return dataclasses.replace(chat, messages=messages, pictures=sources, unread=unread)


def _with_marks(messages: list[dict[str, Any]], count: int) -> tuple[list[dict[str, Any]], int]:
    """Marks the places of a column's pictures, and returns how many there are."""
    messages = list(map(dict, messages))
    asking = [each for each in messages if each["role"] != "assistant"]
    if not any(_TAG in each["content"] for each in asking):
        for first in [each for each in asking if each["role"] == "user"][:1]:
            first["content"] = _TAG * count + first["content"]
    numbers = itertools.count()
    for each in asking:
        each["content"] = re.sub(_TAG, lambda _: picture_parts.mark(next(numbers)), each["content"])
    return messages, next(numbers)
