"""Writes the results of a file of requests as JSON lines."""

import collections
import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from configs.command import claimed
from infer.data.prompts import Line

type Record = dict[str, Any]


class Expected(NamedTuple):
    """What identifies the results of one line of the input."""

    request: str  # A hash of the line, of its pictures' files, and of the settings.
    completions: int


def expected(lines: Iterable[Line], settings: Mapping[str, Any]) -> dict[int, Expected]:
    """Returns what identifies each line's results under the command's settings."""

    def of(line: Line) -> Expected:
        facts = ascii((settings, line.labels, line.request)).encode()
        for file in (each for each in line.pictures if isinstance(each, Path)):
            facts += _content_hash(file)
        digest = hashlib.blake2b(facts, digest_size=8).hexdigest()
        return Expected(digest, line.request.options.get("n", settings["n"]))

    return {line.number: of(line) for line in lines}


def _content_hash(file: Path) -> bytes:
    """A file that cannot be read has none. Its line will fail alone."""
    with contextlib.suppress(OSError, ValueError):
        if file.is_file():
            with file.open("rb") as content:
                return hashlib.file_digest(content, "blake2b").digest()
    return b""


class Results(Protocol):
    @property
    def missing(self) -> list[int]:
        """The numbers of the lines that have no results yet."""

    def add(self, line: int, records: list[Record]) -> None: ...


class Printed:
    """Prints each line's results once those of all lines before it are printed."""

    def __init__(self, expected: Mapping[int, Expected]) -> None:
        self.missing = list(expected)
        self._unprinted = collections.deque(expected)
        self._held: dict[int, list[Record]] = {}

    def add(self, line: int, records: list[Record]) -> None:
        self._held[line] = records
        while self._unprinted and self._unprinted[0] in self._held:
            print(_text(self._held.pop(self._unprinted.popleft())), end="", flush=True)


class Stored:
    """Appends each line's results to a file at once, and keeps those of an unfinished run."""

    def __init__(self, path: Path, expected: Mapping[int, Expected]) -> None:
        self._path = path
        self._texts: dict[int, str] = {}
        if path.exists():
            self._texts = _finished_lines(path, expected)
            if list(self._texts) == list(expected):
                raise ValueError(f"{path} exists, and has every result: choose another --output")
            self.sort()
        self.missing = [line for line in expected if line not in self._texts]

    def add(self, line: int, records: list[Record]) -> None:
        self._texts[line] = _text(records)
        with self._path.open("a") as file:
            file.write(self._texts[line])

    def sort(self) -> None:
        """Puts the file in the order of the input."""
        partial = self._path.with_name(f".{self._path.name}.partial")
        try:
            partial.write_text("".join(self._texts[line] for line in sorted(self._texts)))
            partial.replace(self._path)
        finally:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def opened(output: str, expected: Mapping[int, Expected]) -> Iterator[Results]:
    """Gives the place for the results: that file, or without one standard output."""
    if not output:
        yield Printed(expected)
        return
    with claimed(output) as path:
        yield (stored := Stored(path, expected))
        stored.sort()


def _text(records: list[Record]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


def _finished_lines(path: Path, expected: Mapping[int, Expected]) -> dict[int, str]:
    """Returns the stored text of each line that has all its results, and no error."""
    foreign = ValueError(f"{path} exists, and holds other results: choose another --output")
    *texts, cut_short = path.read_bytes().split(b"\n")
    if not b'{"line": '.startswith(cut_short[:9]):
        raise foreign
    found = collections.defaultdict(list)
    for text in texts:
        try:
            record = json.loads(text)
            # A line that failed may have been mended since.
            has_failed = "error" in record and "request" in record
            is_ours = has_failed or expected[record["line"]].request == record["request"]
        except (ValueError, LookupError, TypeError):
            is_ours = False
        if not is_ours:
            raise foreign
        if "error" not in record:
            found[record["line"]].append(record)
    return {
        line: _text(each) for line, each in found.items() if len(each) == expected[line].completions
    }
