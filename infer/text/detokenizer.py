"""Turns a growing list of tokens into pieces of text, up to a stop string."""

from infer.text.tokenizer import Tokenizer

_TOKENS_BEFORE = 32  # How a token reads can depend on those before it, as with a leading space.


class Detokenizer:
    """Gives out the text that is certain: whole characters, and no start of a stop string.

    tokenizers' `DecodeStream` does not serve here. It raises when a SentencePiece model writes an
    invalid byte after a valid one, and repeats a prompt that ends inside a character.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], stops: tuple[str, ...], min_tokens: int = 0
    ) -> None:
        self.stopped_at: str | None = None  # The stop string that ended the text.
        self._given_stops = stops
        self._too_few = min_tokens  # How many more tokens must come before a stop string counts.
        self._tokenizer = tokenizer
        self._stops, self._marks = _marked(stops, tokenizer)
        self._before = prompt[-_TOKENS_BEFORE:]  # The tokens that were decoded last.
        self._pending: list[int] = []
        self._held = ""  # Text that may be the start of a stop string.

    def push(self, token: int) -> None:
        self._too_few -= 1
        self._pending.append(token)
        self._held += self._marks.get(token, "")

    def take(self, final: bool) -> str:
        """Returns the next piece, which may be empty. A `final` one holds nothing back."""
        text = self._held + self._decode(final)
        stops = self._stops
        hits = [(text.index(stop), i) for i, stop in enumerate(stops) if stop in text]
        if hits and self._too_few <= 0:
            end, which = min(hits)
            self.stopped_at = self._given_stops[which % len(self._given_stops)]
        elif final or not stops:
            end = len(text)
        else:
            begun = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in stops))
            starts = (i for i in begun if text[i:] not in stops)
            end = next(starts, len(text))
        piece = text[:end]
        self._held = text[end:]
        for mark in self._marks.values():
            piece = piece.replace(mark, "")
        return piece

    def _decode(self, final: bool) -> str:
        known = len(self._tokenizer.decode(self._before)) if self._before else 0
        text = self._tokenizer.decode(self._before + self._pending)[known:]
        if not text or (text.endswith("\ufffd") and not final):  # A character is incomplete.
            return ""
        self._before = [] if self._tokenizer.is_byte_level else self._pending
        self._pending = []
        return text


def _marked(stops: tuple[str, ...], tokenizer: Tokenizer) -> tuple[list[str], dict[int, str]]:
    """Returns the stop strings, both as given and with marks, and the marks by token id.

    A special token has no text, so one that a stop string names gets a mark to stand for it. The
    marks are surrogates, which no decoded text has.
    """
    special = tokenizer.hidden_tokens if stops else {}
    named = [i for i, name in special.items() if any(name in stop for stop in stops)]
    marks = {i: chr(0xD800 + place) for place, i in enumerate(named)}
    marked = list(stops)
    for i, mark in marks.items():
        marked = [stop.replace(special[i], mark) for stop in marked]
    return [*stops, *marked] if marks else marked, marks
