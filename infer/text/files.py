"""Reads text files as tokens, a piece at a time."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tokenizers

from infer.text.tokenizer import Tokenizer

_PIECE, _PIECES_AT_ONCE = 2**15, 16  # Characters; and pieces, which are tokenized in parallel.
_UP_TO_THE_LAST_WORD = re.compile(r".*\S(?= \S)", re.DOTALL)


class Reader:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        self._backend.encode_special_tokens = True  # A special token's name in the text stays text.

    def runs(self, path: Path) -> Iterator[list[int]]:
        """Lists of ids that join to the file's."""
        for some in itertools.batched(pieces(path), _PIECES_AT_ONCE):
            self._tokenizer.check_characters("".join(some))
            for encoding in self._backend.encode_batch_fast(some, add_special_tokens=False):
                yield encoding.ids

    def tokens(self, path: str, vocabulary: int, limit: int | None = None) -> np.ndarray:
        """The file's first `limit` tokens, for a model with this many embeddings."""
        ids = itertools.chain.from_iterable(self.runs(Path(path).expanduser()))
        tokens = np.fromiter(itertools.islice(ids, limit), np.int32)
        self._tokenizer.check_embedded(int(tokens.max(initial=0)), vocabulary)
        return tokens


def pieces(path: Path) -> Iterator[str]:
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
