"""Reads text files as tokens, a piece at a time."""

import bisect
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tokenizers

from infer.text.tokenizer import Tokenizer

_PIECE = 2**15  # Characters.
_PIECES_AT_ONCE = 16  # They are tokenized in parallel.
_OVERLAP = 2**10
_UP_TO_THE_LAST_WORD = re.compile(r".*\S(?= \S)", re.DOTALL)


class Reader:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        self._backend.encode_special_tokens = True  # A special token's name in the text stays text.

    def runs(self, path: Path) -> Iterator[list[int]]:
        """Yields lists of ids that join to those of the whole file, after any BOS.

        The ends of a piece read differently from the same text in the middle of a file. So pieces
        overlap, and are joined in the middle of the overlap, where both start the same token.
        """
        yield self._tokenizer.opening
        text = ""
        encoding = tokenizers.Encoding()
        first = 0
        for shared, next_text, next_encoding in self._overlapping(path):
            offset = len(text) - shared
            end, ours = _token_from(encoding, offset + shared // 2)
            start, theirs = _token_from(next_encoding, shared // 2)
            if not text or ours == offset + theirs:
                yield encoding.ids[first:end]
                text = next_text
                encoding = next_encoding
                first = start
            else:  # This happens inside a long number, whose digits are grouped from its start.
                text += next_text[shared:]
                encoding = self._backend.encode(text, add_special_tokens=False)
        yield encoding.ids[first:]

    def tokens(self, path: str, vocabulary: int, limit: int | None = None) -> np.ndarray:
        """Returns the file's first `limit` tokens, for a model with this many embeddings."""
        ids = itertools.chain.from_iterable(self.runs(Path(path).expanduser()))
        tokens = np.fromiter(itertools.islice(ids, limit), np.int32)
        self._tokenizer.check_embedded(int(tokens.max(initial=0)), vocabulary)
        return tokens

    def _overlapping(self, path: Path) -> Iterator[tuple[int, str, tokenizers.Encoding]]:
        """Yields pieces with their tokens, and how many characters each repeats of the last."""
        text = ""
        for some in itertools.batched(pieces(path), _PIECES_AT_ONCE):
            self._tokenizer.check_characters("".join(some))
            texts = [text := text[-_OVERLAP:] + piece for piece in some]
            encodings = self._backend.encode_batch(texts, add_special_tokens=False)
            shared = (len(each) - len(piece) for each, piece in zip(texts, some, strict=True))
            yield from zip(shared, texts, encodings, strict=True)


def _token_from(encoding: tokenizers.Encoding, character: float) -> tuple[int, float]:
    """Returns the first token that starts at that character or later, and where it starts."""

    def start(index: int) -> float:
        return (encoding.token_to_chars(index) or (math.inf,))[0]

    index = bisect.bisect_left(range(len(encoding)), character, key=start)
    return index, start(index)


def pieces(path: Path) -> Iterator[str]:
    """Yields a file's text in pieces, cut before a space between two words if possible."""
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
