"""Requests and their results as JSON lines."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from infer.engine.intake import is_chat
from infer.engine.options import Request
from infer.engine.request_state import Completion


@dataclasses.dataclass(frozen=True)
class Line:
    place: str
    labels: dict[str, Any]  # They are repeated in each of its results.
    request: Request


def read(source: str) -> list[Line]:
    """Reads lines that each have a `prompt` or `messages`, and perhaps an `id` and options."""
    content = sys.stdin.buffer.read() if source == "-" else Path(source).expanduser().read_bytes()
    lines = []
    for number, text in enumerate(content.splitlines(), 1):
        if text.strip():
            place = f"{'standard input' if source == '-' else source}, line {number}"
            with blaming(place):
                lines.append(_line(place, number, json.loads(text.decode("utf-8-sig"))))
    return lines


def formatted(line: Line, result: Completion) -> str:
    values = {name: value for name, value in vars(result).items() if value is not None}
    return json.dumps(line.labels | values)


@contextlib.contextmanager
def blaming(place: str) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        raise ValueError(f"{place} is not JSON: {error.msg}, at column {error.colno}") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{place}: {error}") from None


def _line(place: str, number: int, values: Any) -> Line:
    if not isinstance(values, dict) or ("prompt" in values) == ("messages" in values):
        raise ValueError('it must be an object with either "prompt" or "messages"')
    if "messages" in values and not is_chat(values["messages"]):
        raise ValueError("messages must be a list of objects, each with a role and a content")
    labels = {"line": number} | ({"id": values.pop("id")} if "id" in values else {})
    prompt = values.pop("prompt" if "prompt" in values else "messages")
    return Line(place, labels, Request(prompt, **values))
