"""Reads the prompts that GRPO draws answers to, with the columns that rewards judge them by."""

import dataclasses
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from configs.command import track
from infer.chat.encoder import ChatEncoder
from infer.chat.template import parsed_flag
from infer.data import records, tables
from infer.text.tokenizer import Tokenizer
from models.files import hub
from train.language import source
from train.language.source import Data
from train.trainer.run_folder import RunFolder


class Prompt(NamedTuple):
    ids: list[int]
    given: Any  # The string or the messages, as the row has them.
    columns: dict[str, Any]  # The row's other values.
    place: str


@dataclasses.dataclass(frozen=True)
class Prompts:
    training: list[Prompt]
    validation: list[Prompt]
    tokenizer: Tokenizer
    summary: str

    @classmethod
    def open(cls, data: Data, folder: RunFolder, longest: int) -> "Prompts":
        """Leaves out the prompts of more than `longest` tokens."""
        if not data.is_given:
            raise ValueError("give the prompts with --data.path")
        splits = source.splits(data, folder, are_chats=True)
        splits.report(data)
        tokenizer = Tokenizer.read(hub.folder(data.tokenizer, weights=False))
        arguments = parsed_flag("data.template_arguments", data.template_arguments)
        read = [list(_read(x, tokenizer, arguments)) for x in (splits.training, splits.validation)]
        training, validation = ([x for x in part if len(x.ids) <= longest] for part in read)
        left_out = sum(map(len, read)) - len(training) - len(validation)
        if not training or (splits.validation and not validation):
            raise ValueError(
                f"no {'validation' if training else 'training'} prompt has at most {longest} "
                "tokens, which is model.context less grpo.max_new_tokens"
            )
        if not validation:
            is_held = source.held_out(len(training), data.validation)
            validation = [training[i] for i in np.flatnonzero(is_held)]
            training = [training[i] for i in np.flatnonzero(~is_held)]
        summary = (
            f"{len(training):,} training and {len(validation):,} validation prompts; "
            f"{left_out:,} left out with over {longest} tokens"
        )
        return cls(training, validation or training, tokenizer, summary)

    def describe(self) -> str:
        return self.summary

    def fingerprint(self) -> str:
        """Returns a checksum of the rows, not their tokens: some templates print the date."""
        checksum = zlib.crc32(ascii((self.tokenizer.template, len(self.training))).encode())
        for each in *self.training, *self.validation:
            checksum = zlib.crc32(json.dumps(each[1:3], default=str).encode(), checksum)
        return f"prompts of checksum {checksum:08x}"


def _read(
    files: Iterable[Path], tokenizer: Tokenizer, arguments: Mapping[str, Any]
) -> Iterator[Prompt]:
    chats = ChatEncoder(tokenizer)
    for row in track((row for file in files for row in tables.read(file)), "Reading prompts"):
        with tables.blaming(row.place):
            json.dumps(row.value, ensure_ascii=False, default=str).encode()  # No lone surrogates.
            question = records.parse_question(row.value)
            if isinstance(question.given, str) and tokenizer.template is None:
                [ids] = tokenizer.encode_rendered([tokenizer.escaped(question.given)])
                ids = tokenizer.opening + ids
            else:
                own = {**arguments, **question.template_arguments}
                [ids] = tokenizer.encode_rendered(
                    [chats.render(question.messages, question.tools, own)]
                )
            if not ids:
                raise ValueError("its prompt is empty")
        yield Prompt(ids, question.given, question.columns, row.place)
