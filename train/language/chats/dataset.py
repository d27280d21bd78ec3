"""Tokenizes files of conversations, and makes packed batches of them."""

import dataclasses
import itertools
import math
import zlib
from collections.abc import Iterator

import numpy as np

from configs.command import note
from infer.chat.template import parsed_flag
from infer.data.reader import ChatReader
from infer.text.tokenizer import Tokenizer
from models.files import hub
from train.language import source, tokenize
from train.language.batch import Batch, Batches
from train.language.chats.packing import pack
from train.language.source import Data
from train.trainer.run_folder import RunFolder
from train.trainer.settings import Run
from train.trainer.task import IGNORED, shuffled

_SHOWN = 500  # Characters of each part of the example.


@dataclasses.dataclass(frozen=True)
class Chats:
    marked: np.ndarray  # The sequences end to end: twice each id, plus 1 if it is trained.
    starts: np.ndarray  # Where each sequence starts, and then where the last ends.
    training: np.ndarray  # The indices of its sequences.
    validation: np.ndarray
    tokenizer: Tokenizer
    summary: str
    checksum: int

    @classmethod
    def open(cls, data: Data, folder: RunFolder, context: int) -> "Chats":
        if not (data.path or data.url):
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
        reader = ChatReader(tokenizer, arguments, context + 1)
        lengths: list[int] = []  # One for each sequence.
        sequences: list[int] = []  # How many each conversation has.
        is_in_training_files: list[bool] = []

        def runs() -> Iterator[list[int]]:
            for files in splits.training, splits.validation:
                for conversation in reader.conversations(files):
                    sequences.append(len(conversation))
                    is_in_training_files.append(files is splits.training)
                    for ids, trained in conversation:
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
        if not is_held.any():
            share = min(max(round(kept * data.validation), data.validation > 0), kept - 1)
            is_held = np.random.default_rng(0).permutation(kept) < share
        held = int(is_held.sum())
        trained = sum(int((part & 1).sum()) for part in np.array_split(marked, 64))
        summary = (
            f"{kept - held:,} training and {held:,} validation conversations, with "
            f"{trained:,} of {len(marked):,} tokens trained; {counts['cut']:,} cut at "
            f"the context of {context}, and {counts['read'] - kept:,} left out with no trained "
            "token in it"
        )
        if not held:
            note("No conversation is held out, so validation reads those of training")
        is_held = is_held.repeat(sequences)
        training = np.flatnonzero(~is_held)
        validation = np.flatnonzero(is_held if held else ~is_held)
        facts = tokenizer.template, tokenizer.size, data.template_arguments, kept, held
        checksum = zlib.crc32(ascii(facts).encode(), reader.checksum)
        starts = np.cumsum([0, *lengths])
        return cls(marked, starts, training, validation, tokenizer, summary, checksum)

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
        """Returns batches.

        An epoch shows each row once, in an order fixed by its number and the seed.
        """
        size = run.batch_size
        lengths = np.diff(self.starts) - 1  # The last token is no input.
        training, validation = (
            [part[row] for row in pack(lengths[part], context)]
            for part in (self.training, self.validation)
        )
        steps = math.ceil(len(training) / size)

        def batch(rows: list[np.ndarray], seed: int, index: int) -> Batch:
            epoch, place = divmod(index, count := math.ceil(len(rows) / size))
            chosen = shuffled(count * size, seed, epoch)[place * size : (place + 1) * size]
            return self._packed([rows[i] for i in chosen if i < len(rows)], size, context)

        return Batches(
            lambda step: batch(training, run.seed, step),
            lambda index: batch(validation, 0, index),
            min(math.ceil(len(validation) / size), run.validation_batches),
            steps,
            round(lengths[self.training].sum() / steps),
        )

    def _packed(self, rows: list[np.ndarray], size: int, context: int) -> Batch:
        """Packs rows of sequences into a batch. Padding has the segment id 0, and no labels."""
        batch = Batch(*(np.full((size, context), fill, np.int32) for fill in (0, IGNORED, 0)))
        for i, row in enumerate(rows):
            end = 0
            for segment, (ids, trained) in enumerate(map(self.sequence, row), 1):
                place = i, slice(end, end := end + len(ids) - 1)
                batch.tokens[place] = ids[:-1]
                batch.segment_ids[place] = segment
                batch.labels[place] = np.where(trained, ids, IGNORED)[1:]
        return batch
