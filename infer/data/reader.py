"""Reads files of conversations as token sequences, and keeps count of all that it leaves out."""

import collections
import dataclasses
import itertools
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from configs.command import note, some, track
from infer.chat import template
from infer.chat.encoder import TEXT_ONLY
from infer.chat.pictures import PictureReader
from infer.data import pictures, records, tables
from infer.data.render import PLAIN_TEMPLATE, Example, Renderer
from infer.text.tokenizer import Tokenizer

_KEYS = b"messages|conversations|prompt|completion|instruction|text|chosen"
_PICTURE = rb'images?"\s*:[\s[]*"data'  # The first key may hold one that hides all the others.
_JSON_ROW = re.compile(
    rb'(\xef\xbb\xbf)?\s*\[?\s*\{.*"((%b)"\s*|%b):' % (_KEYS, _PICTURE), re.DOTALL | re.I
)
_CSV_HEADER = re.compile(
    rb'(\xef\xbb\xbf)?[\s,;]*(.*[,;\t])?[ "]*(%b)[ "]*[,;\t\r\n]' % _KEYS, re.I
)


def looks_like_chats(file: Path) -> bool:
    if file.exists() and not file.is_file():  # Looking into a pipe would use up its start.
        return False
    with tables.opened(file) as stream:
        start = stream.read(2**16)
    pattern = _CSV_HEADER if tables.suffix(file) in (".csv", ".tsv") else _JSON_ROW
    return start.startswith(b"PAR1") or bool(pattern.match(start))


class ChatReader:
    """Goes through files once.

    Attributes:
      counts: The conversations that were `read`, `cut` at the limit, or marked as `bad` and so
        left out; and the texts that seem to be `templated` already.
      checksum: A checksum of the rows and their pictures. It leaves out their tokens, since some
        templates print today's date.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        arguments: Mapping[str, Any],
        longest: int,
        reader: PictureReader | str = TEXT_ONLY,
    ) -> None:
        """`reader` reads the pictures, or says why none are read."""
        self.counts = collections.Counter[str]()
        self.checksum = 0
        self._renderer = Renderer(tokenizer, arguments, longest, reader)
        self._has_template = tokenizer.template is not None
        self._unread: set[str] = set()
        self._for_the_template = set(arguments)

    def conversations(self, files: Iterable[Path]) -> Iterator[list[Example]]:
        """Yields the sequences of each conversation that has a trained token within the limit."""
        return self._read(files, self._conversation)

    def pairs(self, files: Iterable[Path]) -> Iterator[list[Example]]:
        """Yields each pair's chosen and rejected sequence, if both have a trained token."""
        return self._read(files, lambda row, _: self._pair(row))

    def sequences(self, files: Iterable[Path], most_tokens: int | None) -> Iterator[Example]:
        """Yields the sequences of all conversations, and cuts the one that reaches the limit."""
        left = most_tokens or sys.maxsize
        for ids, trained, _ in itertools.chain.from_iterable(self.conversations(files)):
            if any(trained[:left]):
                yield Example(ids[:left], trained[:left])
            if (left := left - len(ids)) <= 0:
                return

    def report(self) -> None:
        """Names the rows and the keys that had no part in the sequences."""
        if bad := self.counts["bad"]:
            note(f"{bad:,} conversations are marked as not to be learned, and are left out")
        if count := self.counts["templated"]:
            note(f"{count:,} texts name special tokens, which stay text; give chats as messages")
        unknown = template.unused(self._renderer.tokenizer.templates, self._for_the_template)
        if unread := sorted(self._unread | unknown):
            note(f"These keys are not read, here or by the chat template: {some(unread)}")

    def tokenizer(self) -> Tokenizer:
        """Returns the tokenizer that a model trained on these needs, with any new EOS."""
        tokenizer = self._renderer.tokenizer
        ends = self._renderer.turn_ends
        for token in sorted(ends):
            note(f"{tokenizer.special_tokens[token]} ends the answers, so it becomes an EOS token")
        return dataclasses.replace(tokenizer, eos_ids=tokenizer.eos_ids | ends)

    def _conversation(self, row: Any, folder: Path) -> list[Example]:
        record = records.parse(row, self._has_template)
        if isinstance(record, records.Chat) and not isinstance(self._renderer.pictures, str):
            record = pictures.with_column(record, pictures.column_of(row), folder)
        return self._sequences(record)

    def _pair(self, row: Any) -> list[Example]:
        if (pair := records.parse_pair(row, self._has_template)) is None:
            return self._sequences(None)
        counts = self.counts.copy()
        chosen, rejected = map(self._sequences, pair)
        if chosen[1:] or rejected[1:]:
            raise ValueError("an answer does not make one sequence, so it cannot be compared")
        both = chosen + rejected if chosen and rejected else []
        counts.update(read=1, cut=int(bool(both) and self.counts["cut"] > counts["cut"]))
        counts["templated"] = self.counts["templated"]
        self.counts = counts
        return both

    def _read(
        self, files: Iterable[Path], sequences_of: Callable[[Any, Path], list[Example]]
    ) -> Iterator[list[Example]]:
        rows = ((row, file.parent) for file in files for row in tables.read(file))
        for row, folder in track(rows, "Reading conversations"):
            with tables.blaming(row.place):
                # Encoding also names a lone surrogate, which no tokenizer takes.
                content = json.dumps(row.value, ensure_ascii=False, default=str).encode()
                sequences = sequences_of(row.value, folder)
            content += b"".join(view.key for each in sequences for view in each.views)
            self.checksum = zlib.crc32(content, self.checksum)
            if sequences:
                yield sequences

    def _sequences(self, record: records.Chat | records.Plain | None) -> list[Example]:
        if record is None:
            self.counts["bad"] += 1
            return []
        self._unread |= record.unread
        renderer = self._renderer
        if isinstance(record, records.Chat):
            self._for_the_template |= record.template_keys
            if renderer.tokenizer.template is None:
                note('The model has no chat template, so it gets one with "User:" and "Assistant:"')
                plain = dataclasses.replace(renderer.tokenizer, template=PLAIN_TEMPLATE)
                renderer = self._renderer = dataclasses.replace(renderer, tokenizer=plain)
        else:
            text = record.prompt + record.completion
            self.counts["templated"] += renderer.tokenizer.escaped(text) != text
        sequences, is_cut = renderer.sequences(record)
        self.counts.update(read=1, cut=int(is_cut and bool(sequences)))
        return sequences
