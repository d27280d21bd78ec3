"""Plain text as memory-mapped tokens, from which batches are cut."""

import dataclasses
import zlib
from pathlib import Path

import numpy as np

from infer.text.tokenizer import Tokenizer
from models.files import hub
from train.language import source, tokenize
from train.language.batch import Batch, Batches
from train.language.source import CHARACTERS, Data
from train.trainer.run_folder import RunFolder
from train.trainer.settings import Run

_FINGERPRINTED = 2**24  # Tokens at each end of a split.


@dataclasses.dataclass(frozen=True)
class Corpus:
    training: np.ndarray
    validation: np.ndarray
    tokenizer: Tokenizer

    @classmethod
    def open(cls, data: Data, folder: RunFolder) -> "Corpus":
        path = Path(data.path).expanduser()
        if data.path and path.exists() and (tokens := source.token_folder(path)):
            if data.validation_path:
                raise ValueError("train.bin takes no data.validation_path: val.bin is beside it")
            tokenizer = _tokenizer_of_tokens(tokens, data.tokenizer)
            training, validation = (
                _map(tokens / name, data.bits, tokenizer.size) for name in ("train.bin", "val.bin")
            )
            return cls(training, validation, tokenizer)
        folder.path.mkdir(parents=True, exist_ok=True)
        splits = source.splits(data, folder, are_chats=False)
        splits.report(data)
        everything = source.files(data, folder) + splits.validation
        tokenizer = _tokenizer(data.tokenizer or CHARACTERS, everything)
        ids, held_out = (
            tokenize.stored(tokenize.documents(files, tokenizer), tokenizer.size, folder.path)
            for files in (splits.training, splits.validation)
        )
        if splits.validation:
            return cls(ids, held_out, tokenizer)
        split = int(len(ids) * (1 - data.validation))
        return cls(ids[:split], ids[split:], tokenizer)

    def describe(self) -> str:
        return f"{len(self.training):,} training tokens of {self.tokenizer.size:,} kinds"

    def batches(self, run: Run, context: int) -> Batches:
        self.check(context)
        size = run.batch_size
        count = run.validation_batches
        return Batches(
            lambda step: Batch.of_windows(self.training_batch(size, context, run.seed, step)),
            lambda index: Batch.of_windows(self.validation_batch(size, context, count, index)),
            count,
            len(self.training) / (size * context),
            size * context,
        )

    def check(self, context: int) -> None:
        for name, tokens in ("training", self.training), ("validation", self.validation):
            if len(tokens) <= context:
                raise ValueError(
                    f"the {name} data has {len(tokens)} tokens, and needs more than the "
                    f"model.context of {context}"
                )

    def fingerprint(self) -> str:
        checksum = 0
        for tokens in self.training, self.validation:
            for end in tokens[:_FINGERPRINTED], tokens[-_FINGERPRINTED:]:
                checksum = zlib.crc32(end.data, checksum)
        return f"{len(self.training)} + {len(self.validation)} tokens, checksum {checksum:08x}"

    def training_batch(self, size: int, context: int, seed: int, step: int) -> np.ndarray:
        """Returns `[size, context + 1]` tokens, from random places fixed by seed and step."""
        starts = np.random.default_rng([seed, step]).integers(
            len(self.training) - context, size=size
        )
        return self._windows(self.training, starts, context)

    def validation_batch(self, size: int, context: int, batches: int, index: int) -> np.ndarray:
        """Returns one of the batches, which together are evenly spread over the validation data."""
        starts = np.linspace(0, len(self.validation) - context - 1, size * batches, dtype=np.int64)
        return self._windows(self.validation, starts[index::batches], context)

    def _windows(self, tokens: np.ndarray, starts: np.ndarray, context: int) -> np.ndarray:
        windows = np.asarray(tokens)[starts[:, None] + np.arange(context + 1)]
        if (largest := windows.max()) >= self.tokenizer.size:
            raise ValueError(
                f"the data holds the id {largest}, but the tokenizer has {self.tokenizer.size} "
                "tokens; name the right one with --data.tokenizer"
            )
        return windows.astype(np.int32)


def _map(path: Path, bits: int | None, vocabulary: int) -> np.ndarray:
    try:
        ids = np.memmap(path, f"<u{(bits or 16) // 8}", "r")
    except ValueError as error:
        raise ValueError(f"{path} is not a file of {bits or 16}-bit tokens: {error}") from None
    if not bits and len(ids) > 1 and ids[1:8192:2].max() <= (vocabulary - 1) >> 16:
        raise ValueError(f"{path} seems to hold ids of more than 16 bits: give --data.bits")
    return ids


def _tokenizer_of_tokens(folder: Path, name: str) -> Tokenizer:
    """Returns the tokenizer of a train.bin.

    nanoGPT pickles a character vocabulary in meta.pkl. Its input.txt gives the same one.
    """
    name = name or (CHARACTERS if (folder / "meta.pkl").exists() else "gpt2")
    if name.lower() == CHARACTERS and not (folder / "input.txt").exists():
        raise ValueError(
            f"{folder} has no input.txt to take the characters from, and meta.pkl is a pickle, "
            "which is never loaded"
        )
    return _tokenizer(name, [folder / "input.txt"])


def _tokenizer(name: str, files: list[Path]) -> Tokenizer:
    if name.lower() != CHARACTERS:
        return Tokenizer.read(hub.folder(name, weights=False))
    if not (characters := tokenize.characters(files)):
        raise ValueError(f"{files[0]} is empty")
    return Tokenizer.of_characters(characters)
