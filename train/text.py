"""Turns text files into a file of tokens, a piece at a time."""

import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import tokenizers

from infer.tokenizer import Tokenizer

_PIECE, _PIECES_AT_ONCE = 2**15, 16  # Characters; and pieces, which are tokenized in parallel.
_UP_TO_THE_LAST_WORD = re.compile(r".*\S(?= \S)", re.DOTALL)


def characters(files: Iterable[Path]) -> set[str]:
    found: set[str] = set()
    for piece in itertools.chain.from_iterable(map(_pieces, files)):
        found.update(piece)
    return found


def tokenize(files: Sequence[Path], tokenizer: Tokenizer, folder: Path) -> np.ndarray:
    """Returns the tokens, mapped from a nameless file in `folder`. EOS ends each document."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    backend.encode_special_tokens = True  # A special token's name in the text stays text.
    dtype = np.uint16 if tokenizer.size <= 2**16 else np.uint32
    with tempfile.TemporaryFile(dir=folder) as store:
        for file in files:
            for pieces in itertools.batched(_pieces(file), _PIECES_AT_ONCE):
                tokenizer.check_characters("".join(pieces))
                for encoding in backend.encode_batch_fast(pieces, add_special_tokens=False):
                    store.write(np.array(encoding.ids, dtype).tobytes())
            store.write(np.array(sorted(tokenizer.eos_ids)[:1], dtype).tobytes())
        store.flush()
        return np.memmap(store, dtype, "r") if store.tell() else np.zeros(0, dtype)


def _pieces(path: Path) -> Iterator[str]:
    """Cuts before the space between two words, where a tokenizer would cut too."""
    rest = ""
    with path.open(encoding="utf-8-sig") as file:
        try:
            while block := file.read(_PIECE):
                if "\0" in block:
                    raise UnicodeError("it holds a NUL character, as UTF-16 and binary files do")
                text = rest + block
                cut = match.end() if (match := _UP_TO_THE_LAST_WORD.match(text)) else len(text)
                yield text[:cut]
                rest = text[cut:]
        except UnicodeError as error:
            raise ValueError(f"{path} is not UTF-8 text: {error}") from None
    if rest:
        yield rest
