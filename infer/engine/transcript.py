"""Turns one sequence's tokens into text as they arrive, and decides when it has finished."""

import collections
import dataclasses
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from infer.engine.options import Options
from infer.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from infer.engine.grammar import Constraint

FinishReason = Literal["eos", "stop", "length", "context", "cancelled"]

_TOKENS_BEFORE = 32  # How a token reads can depend on those before it, as with a leading space.


@dataclasses.dataclass(frozen=True)
class Completion:
    """The new part of a text, without its closing EOS.

    The times leave out compilation, and pauses in which nobody was reading. Log-probabilities are
    the model's own, before temperature and penalties, and are None unless they were asked for.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    seconds_to_first_token: float = dataclasses.field(compare=False)
    tokens_per_second: float = dataclasses.field(compare=False)  # After the first; 0 if none.
    logprobs: list[float] | None = dataclasses.field(default=None, compare=False)
    top_logprobs: list[dict[int, float]] | None = dataclasses.field(default=None, compare=False)
    prompt_logprobs: list[float] | None = dataclasses.field(default=None, compare=False)


class Score(NamedTuple):
    token: int
    logprob: float
    top: dict[int, float]  # The likeliest tokens in its place.


class Transcript:
    """Only the thread that drives the engine changes it, but readers may empty `pieces`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        options: Options,
        key: np.ndarray,
        room: int,
        streams: bool = False,
        constraint: "Constraint | None" = None,
    ) -> None:
        """`room` limits the new tokens. Text is made on the way only if it `streams`."""
        self.prompt, self.options, self.key = prompt, options, key
        self.limit = min(options.max_new_tokens, room)
        self.ids: list[int] = []
        self.pieces = collections.deque[str]()
        self.drawn = 0  # New tokens. This and `scores` include an EOS or stop id, unlike `ids`.
        self.scores, self.prompt_scores = list[Score](), list[Score]()
        self.constraint = constraint
        self.completion: Completion | None = None
        self.error: Exception | None = None  # What ended it, if it failed.
        self._tokenizer, self._follows_text = tokenizer, streams or bool(options.stops)
        self._stops, self._marks = _marked(options.stops, tokenizer)
        self._endings: dict[int, FinishReason] = dict.fromkeys(options.stop_token_ids, "stop")
        if constraint or not options.ignore_eos:
            self._endings |= dict.fromkeys(tokenizer.eos_ids, "eos")
        self._at_limit: FinishReason = "length" if room >= options.max_new_tokens else "context"
        self._before, self._decoded = prompt[-_TOKENS_BEFORE:], 0
        self._shown, self._held = list[str](), ""
        self._start = self._first = self._last = 0.0

    def begin(self, now: float) -> None:
        self._start = self._first = self._last = now
        if self.limit == 0 and not self.options.prompt_logprobs:
            self._finish(self._at_limit)

    def push(self, token: int, now: float, scores: Any = None, row: int = 0) -> None:
        """Takes a drawn token, after its constraint has. Any log-probabilities are in that row."""
        if self.completion:
            return
        if token < 0:
            return self._fail(
                FloatingPointError(
                    f"the model's logits are not finite after {len(self.prompt) + len(self.ids)} "
                    "tokens: its weights are damaged, or it needs a dtype of more range"
                )
            )
        self._first, self._last = self._first if self.drawn else now, now
        if not self.limit:
            return self._finish(self._at_limit)
        if self.constraint and self.constraint.error:
            return self._fail(self.constraint.error)
        is_complete = self.constraint is not None and self.constraint.is_complete
        self.drawn += 1
        if self.options.logprobs is not None:
            self.scores.append(self._score(token, scores, row))
        if (reason := self._endings.get(token)) is None:
            self.ids.append(token)
            self._held += self._marks.get(token, "")
            if is_complete or len(self.ids) == self.limit:
                reason = "eos" if is_complete else self._at_limit
        if reason or self._follows_text:
            self._show(reason)

    def push_prompt_score(self, scores: Any, row: int) -> None:
        token = self.prompt[len(self.prompt_scores) + 1]
        self.prompt_scores.append(self._score(token, scores, row))

    def ends_at(self, token: int) -> bool:
        return token in self._endings

    def result(self) -> Completion:
        if self.error:
            raise self.error
        assert self.completion
        return self.completion

    def cancel(self) -> None:
        self._show("cancelled")

    def _fail(self, error: Exception) -> None:
        self.error = error
        self.cancel()

    def _score(self, token: int, scores: Any, row: int) -> Score:
        count = self.options.logprobs or 0
        ids, top = (each[row, :count].tolist() for each in (scores.top_ids, scores.top))
        return Score(token, float(scores.chosen[row]), dict(zip(ids, top, strict=True)))

    def _show(self, reason: FinishReason | None) -> None:
        """Gives out the text that is certain: whole characters, and no start of a stop string."""
        text, stops = self._held + self._decode(final=reason is not None), self._stops
        if hits := [text.index(stop) for stop in stops if stop in text]:
            end, reason = min(hits), "stop"
        elif reason or not stops:
            end = len(text)
        else:
            starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in stops))
            end = next(starts, len(text))
        piece, self._held = text[:end], text[end:]
        for mark in self._marks.values():
            piece = piece.replace(mark, "")
        if piece:
            self._shown.append(piece)
            self.pieces.append(piece)
        if reason:
            self._finish(reason)

    def _decode(self, final: bool) -> str:
        new, known = self.ids[self._decoded :], len(self._tokenizer.decode(self._before))
        text = self._tokenizer.decode(self._before + new)[known:]
        if not text or (text.endswith("\ufffd") and not final):  # A character is incomplete.
            return ""
        self._before, self._decoded = new, len(self.ids)
        return text

    def _finish(self, reason: FinishReason) -> None:
        seconds, scored = self._last - self._first, self.options.logprobs is not None
        scores, self.constraint = self.scores[: len(self.ids)], None
        self.completion = Completion(
            "".join(self._shown),
            self.ids,
            reason,
            self._first - self._start,
            (self.drawn - 1) / seconds if seconds > 0 else 0.0,
            [each.logprob for each in scores] if scored else None,
            [each.top for each in scores] if scored else None,
            [each.logprob for each in self.prompt_scores] if self.options.prompt_logprobs else None,
        )


def _marked(stops: tuple[str, ...], tokenizer: Tokenizer) -> tuple[list[str], dict[int, str]]:
    """A special token has no text, so one that a stop string names gets a mark to stand for it.

    The marks are surrogates, which no decoded text has. Returns the stop strings, both as given and
    with marks, and the marks by id.
    """
    special = tokenizer.hidden_tokens if stops else {}
    named = [i for i, name in special.items() if any(name in stop for stop in stops)]
    marks, marked = {i: chr(0xD800 + place) for place, i in enumerate(named)}, list(stops)
    for i, mark in marks.items():
        marked = [stop.replace(special[i], mark) for stop in marked]
    return [*stops, *marked] if marks else marked, marks
