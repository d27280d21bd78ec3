"""Reads a file of requests."""

import dataclasses
import io
import sys
from pathlib import Path
from typing import Any

from infer.chat.picture_parts import picture_parts, source_of
from infer.data import tables
from infer.data.pictures import located
from infer.engine.intake import is_chat
from infer.engine.options import Request


@dataclasses.dataclass(frozen=True)
class Line:
    place: str
    number: int
    labels: dict[str, Any]  # They are repeated in each of its results.
    request: Request
    pictures: list[Any]  # What each of its pictures' parts holds.


def read(source: str) -> list[Line]:
    """Reads rows that each have a `prompt` or `messages`, and perhaps an `id` and options."""
    if source == "-":
        rows = tables.read_stream(io.BytesIO(sys.stdin.buffer.read()), "standard input")
    else:
        rows = tables.read(Path(source).expanduser())
    lines = []
    for row in rows:
        with tables.blaming(row.place):
            lines.append(_line(row, Path(source).expanduser().parent))
    return lines


def _line(row: tables.Row, folder: Path) -> Line:
    values = {"prompt": row.value} if isinstance(row.value, str) else row.value
    if not isinstance(values, dict) or ("prompt" in values) == ("messages" in values):
        raise ValueError('it must be an object with either "prompt" or "messages"')
    if "messages" in values and not is_chat(values["messages"]):
        raise ValueError("messages must be a list of objects, each with a role and a content")
    labels = {"line": row.number} | ({"id": values.pop("id")} if "id" in values else {})
    prompt = values.pop("prompt" if "prompt" in values else "messages")
    parts = list(picture_parts(prompt)) if is_chat(prompt) else []
    for part in parts:
        part |= {key: located(part[key], folder) for key in part.keys() & {"path", "image"}}
    pictures = list(map(source_of, parts))
    return Line(row.place, row.number, labels, Request(prompt, **values), pictures)
