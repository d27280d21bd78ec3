"""Turns one row's tokens into text as they arrive, and decides when the row has finished."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal

from infer.engine.sampling import Options
from infer.text.tokenizer import Tokenizer

FinishReason = Literal["eos", "stop", "length", "context"]


@dataclasses.dataclass(frozen=True)
class Completion:
    """The new part of a text, without its closing EOS. The times leave out compilation."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    seconds_to_first_token: float = dataclasses.field(compare=False)
    tokens_per_second: float = dataclasses.field(compare=False)  # After the first; 0 if none.


class Transcript:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        options: Options,
        context: int,
        clock: Callable[[], float],
    ) -> None:
        self._tokenizer, self._stops, self._clock = tokenizer, options.stops, clock
        self.limit = min(options.max_new_tokens, context - len(prompt))
        self._at_limit: FinishReason = (
            "length" if self.limit == options.max_new_tokens else "context"
        )
        self._ids: list[int] = []
        self._times = [clock()]
        # How a token reads can depend on the one before, as with a leading space.
        self._before, self._undecoded = list(prompt), list[int]()
        self._shown, self._held = "", ""
        self.completion: Completion | None = None
        if self.limit == 0:
            self._finish(self._at_limit)

    def push(self, token: int) -> str:
        """Returns the text that is now certain: whole characters, and no start of a stop string."""
        if self.completion:
            return ""
        self._times.append(self._clock())
        reason: FinishReason | None = "eos"
        if token not in self._tokenizer.eos_ids:
            self._ids.append(token)
            self._undecoded.append(token)
            reason = self._at_limit if len(self._ids) == self.limit else None
        text = self._held + self._decode(final=reason is not None)

        if hits := [text.index(stop) for stop in self._stops if stop in text]:
            end, reason = min(hits), "stop"
        else:
            end = len(text) if reason else self._start_of_possible_stop(text)
        piece, self._held = text[:end], text[end:]
        self._shown += piece
        if reason:
            self._finish(reason)
        return piece

    def _decode(self, final: bool) -> str:
        known = len(self._tokenizer.decode(self._before))
        text = self._tokenizer.decode(self._before + self._undecoded)[known:]
        if not text or (text.endswith("\ufffd") and not final):  # A character is incomplete.
            return ""
        self._before, self._undecoded = self._undecoded, []
        return text

    def _start_of_possible_stop(self, text: str) -> int:
        starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops))
        return next(starts, len(text))

    def _finish(self, reason: FinishReason) -> None:
        start, *times = self._times
        first, last = (times[0], times[-1]) if times else (start, start)
        rate = (len(times) - 1) / (last - first) if last > first else 0.0
        self.completion = Completion(self._shown, self._ids, reason, first - start, rate)
