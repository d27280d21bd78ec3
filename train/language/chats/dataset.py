"""Tokenizes files of conversations, and makes packed batches of them."""

import dataclasses
import itertools
import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from infer.chat.encoder import TEXT_ONLY
from infer.chat.pictures import PictureReader, View
from infer.chat.template import parsed_flag
from infer.data.reader import ChatReader
from infer.text.tokenizer import Tokenizer
from models.files import hub
from models.towers.design import Design
from train.language import source, tokenize
from train.language.batch import Batch, Batches
from train.language.chats.packing import pack
from train.language.chats.pictures import PictureFile, RowViews, TowerCalls
from train.language.source import Data
from train.trainer.run_folder import RunFolder
from train.trainer.settings import Run
from train.trainer.task import IGNORED, shuffled

_SHOWN = 500  # Characters of each part of the example.


def rows_of_batch(rows: list[np.ndarray], size: int, seed: int, index: int) -> list[np.ndarray]:
    """Returns up to `size` rows. An epoch has each once, in an order of its own."""
    epoch, place = divmod(index, count := math.ceil(len(rows) / size))
    chosen = shuffled(count * size, seed, epoch)[place * size : (place + 1) * size]
    return [rows[i] for i in chosen if i < len(rows)]


@dataclasses.dataclass(frozen=True)
class Chats:
    marked: np.ndarray  # The sequences end to end: twice each id, plus 1 if it is trained.
    starts: np.ndarray  # Where each sequence starts, and then where the last ends.
    training: np.ndarray  # The indices of its sequences.
    validation: np.ndarray
    tokenizer: Tokenizer
    summary: str
    checksum: int
    views: dict[int, tuple[View, ...]]  # Of each sequence that has pictures.
    design: Design | None  # The tower's, if any sequence has pictures.

    @classmethod
    def open(
        cls,
        data: Data,
        folder: RunFolder,
        context: int,
        are_pairs: bool = False,
        design: Design | str = TEXT_ONLY,
    ) -> "Chats":
        """Reads the files. A pair is a conversation of two sequences, the chosen one first.

        `design` is that of the model's tower, or says why no pictures are read.
        """
        if not data.is_given:
            raise ValueError("give the conversations with --data.path")
        if not data.names_a_tokenizer:
            raise ValueError(
                "chats need the tokenizer of model.pretrained, or a data.tokenizer. To train on "
                "the file's own characters, give --data.format text"
            )
        splits = source.splits(data, folder, are_chats=True)
        splits.report(data)
        tokenizer = Tokenizer.read(hub.folder(data.tokenizer, weights=False))
        arguments = parsed_flag("data.template_arguments", data.template_arguments)
        hold = PictureFile(folder.path).hold
        pictures = design if isinstance(design, str) else PictureReader(design, tokenizer, hold)
        reader = ChatReader(tokenizer, arguments, context + 1, pictures)
        views: dict[int, tuple[View, ...]] = {}
        lengths: list[int] = []  # One for each sequence.
        sequences: list[int] = []  # How many each conversation has.
        is_in_training_files: list[bool] = []

        def runs() -> Iterator[list[int]]:
            for files in splits.training, splits.validation:
                for conversation in (reader.pairs if are_pairs else reader.conversations)(files):
                    sequences.append(len(conversation))
                    is_in_training_files.append(files is splits.training)
                    for ids, trained, own_views in conversation:
                        if own_views:
                            views[len(lengths)] = own_views
                        lengths.append(len(ids))
                        yield [2 * token + mark for token, mark in zip(ids, trained, strict=True)]

        marked = tokenize.stored(runs(), 2 * tokenizer.size, folder.path)
        reader.report()
        tokenizer = reader.tokenizer()
        counts = reader.counts
        if not any(is_in_training_files):
            raise ValueError(
                f"all {counts['read']} conversations are cut before their first trained token: "
                f"raise model.context from {context}"
                if counts["read"] > len(sequences)
                else f"{data.path or data.url} holds no conversations to train on"
            )

        kept = len(sequences)
        is_held = ~np.array(is_in_training_files)
        if data.validation_path and not is_held.any():
            raise ValueError(f"{data.validation_path} has no trained token within model.context")
        if not is_held.any():
            is_held = source.held_out(kept, data.validation)
        held = int(is_held.sum())
        trained = sum(int((part & 1).sum()) for part in np.array_split(marked, 64))
        kind = "pairs" if are_pairs else "conversations"
        summary = (
            f"{kept - held:,} training and {held:,} validation {kind}, with "
            f"{trained:,} of {len(marked):,} tokens trained; {counts['cut']:,} cut at "
            f"the context of {context}, and {counts['read'] - kept:,} left out with no trained "
            "token in it"
        )
        if views:
            shown = sum(view.size for own in views.values() for view in own)
            summary += f"; {shown:,} tokens show pictures"
        is_held = is_held.repeat(sequences)
        training = np.flatnonzero(~is_held)
        validation = np.flatnonzero(is_held if held else ~is_held)
        facts = tokenizer.template, tokenizer.size, data.template_arguments, kept, held
        checksum = zlib.crc32(ascii(facts).encode(), reader.checksum)
        starts = np.cumsum([0, *lengths])
        needed = design if views and isinstance(design, Design) else None
        return cls(
            marked, starts, training, validation, tokenizer, summary, checksum, views, needed
        )

    def describe(self) -> str:
        return self.summary

    def fingerprint(self) -> str:
        return f"conversations of checksum {self.checksum:08x}"

    def example(self) -> str:
        """Returns the first training sequence, with its trained parts in ⟦ ⟧."""
        parts = []
        pairs = zip(*self.sequence(self.training[0]), strict=True)
        for is_trained, run in itertools.groupby(pairs, lambda pair: pair[1]):
            text = self.tokenizer.backend.decode([pair[0] for pair in run], False)
            if len(text) > _SHOWN:
                text = f"{text[: _SHOWN // 2]} … {text[-_SHOWN // 2 :]}"
            parts.append(f"⟦{text}⟧" if is_trained else text)
        return "".join(parts)

    def sequence(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns a sequence's ids, and whether each is trained."""
        marked = self.marked[self.starts[index] : self.starts[index + 1]].astype(np.int32)
        return marked >> 1, marked % 2 == 1

    def batches(self, run: Run, context: int) -> Batches:
        size = run.batch_size
        lengths = np.diff(self.starts) - 1  # The last token is no input.
        training, validation = (
            [part[row] for row in pack(lengths[part], context)]
            for part in (self.training, self.validation)
        )
        steps = math.ceil(len(training) / size)
        calls = self.design and TowerCalls.fitting(
            self.design, list(map(self._views_of, training + validation))
        )

        def batch(rows: list[np.ndarray], seed: int, index: int) -> Batch:
            own = rows_of_batch(rows, size, seed, index)
            text = self.packed(own, size, context)
            if not calls:
                return text
            views = [*map(self._views_of, own), *[[]] * (size - len(own))]
            return text._replace(pictures=calls.arrays(views, context))

        return Batches(
            lambda step: batch(training, run.seed, step),
            lambda index: batch(validation, 0, index),
            min(math.ceil(len(validation) / size), run.validation_batches),
            steps,
            round(lengths[self.training].sum() / steps),
        )

    def packed(self, rows: list[np.ndarray], size: int, context: int) -> Batch:
        """Packs rows of sequences into a batch. Padding has the segment id 0, and no labels."""
        empty: Any = (np.full((size, context), fill, np.int32) for fill in (0, IGNORED, 0))
        batch = Batch(*empty)
        for i, row in enumerate(rows):
            end = 0
            for segment, (ids, trained) in enumerate(map(self.sequence, row), 1):
                place = i, slice(end, end := end + len(ids) - 1)
                batch.tokens[place] = ids[:-1]
                batch.segment_ids[place] = segment
                batch.labels[place] = np.where(trained, ids, IGNORED)[1:]
        return batch

    def _views_of(self, row: np.ndarray) -> RowViews:
        ends = np.cumsum(self.starts[row + 1] - self.starts[row] - 1).tolist()
        places = zip(row.tolist(), itertools.pairwise([0, *ends]), strict=True)
        return [(view, *span) for index, span in places for view in self.views.get(index, ())]
