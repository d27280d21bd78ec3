"""Turns text files into a file of tokens."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from infer.text.files import Reader, pieces
from infer.text.tokenizer import Tokenizer


def characters(files: Iterable[Path]) -> set[str]:
    found: set[str] = set()
    for piece in itertools.chain.from_iterable(map(pieces, files)):
        found.update(piece)
    return found


def documents(files: Iterable[Path], tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Yields runs of ids. Each file starts as a prompt does, and ends with EOS."""
    reader = Reader(tokenizer)
    for file in files:
        yield from reader.runs(file)
        yield sorted(tokenizer.eos_ids)[:1]


def stored(runs: Iterable[list[int]], vocabulary: int, folder: Path) -> np.ndarray:
    """Returns the tokens, mapped from a nameless file in `folder`."""
    dtype = np.uint16 if vocabulary <= 2**16 else np.uint32
    with tempfile.TemporaryFile(dir=folder) as store:
        for ids in runs:
            store.write(np.array(ids, dtype).tobytes())
        store.flush()
        return np.memmap(store, dtype, "r") if store.tell() else np.zeros(0, dtype)
