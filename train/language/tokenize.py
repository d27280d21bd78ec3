"""Turns text files into a file of tokens."""

import itertools
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from infer.text.files import Reader, pieces
from infer.text.tokenizer import Tokenizer


def characters(files: Iterable[Path]) -> set[str]:
    found: set[str] = set()
    for piece in itertools.chain.from_iterable(map(pieces, files)):
        found.update(piece)
    return found


def tokenize(files: Sequence[Path], tokenizer: Tokenizer, folder: Path) -> np.ndarray:
    """Returns the tokens, mapped from a nameless file in `folder`. EOS ends each document."""
    reader, dtype = Reader(tokenizer), np.uint16 if tokenizer.size <= 2**16 else np.uint32
    with tempfile.TemporaryFile(dir=folder) as store:
        for file in files:
            for ids in itertools.chain(reader.runs(file), [sorted(tokenizer.eos_ids)[:1]]):
                store.write(np.array(ids, dtype).tobytes())
        store.flush()
        return np.memmap(store, dtype, "r") if store.tell() else np.zeros(0, dtype)
