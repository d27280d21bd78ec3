"""What the replies of both endpoints share: choices, usage, and the envelope around them."""

import abc
import dataclasses
import functools
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from infer.engine.transcript import Score, Transcript
from infer.server.bodies import Body
from infer.server.errors import ApiError
from infer.text.tokenizer import Tokenizer

type Json = dict[str, Any]

_REASONS = {"eos": "stop", "stop": "stop", "length": "length", "context": "length"}


class News(NamedTuple):
    text: str
    scores: list[Score]
    finish_reason: str | None


class Choice(abc.ABC):
    """Reads a transcript while the engine's thread fills it."""

    def __init__(self, index: int, transcript: Transcript, tokenizer: Tokenizer) -> None:
        self.index, self.transcript, self.tokenizer = index, transcript, tokenizer
        self.is_finished, self._scores_read = False, 0

    @abc.abstractmethod
    def whole(self) -> Json:
        """The choice in a reply that is not streamed."""

    @abc.abstractmethod
    def chunks(self) -> Iterator[Json]:
        """The choice in each event that is due."""

    def read(self) -> News:
        """All that has come since the last call. It waits in one piece for a slow client."""
        transcript = self.transcript
        completion = transcript.completion  # Read first, since nothing is added after it.
        if completion and completion.finish_reason == "cancelled":
            raise ApiError(500, str(transcript.error or "the request was cancelled"))
        text = "".join([transcript.pieces.popleft() for _ in range(len(transcript.pieces))])
        scores = transcript.scores[self._scores_read :]
        self.is_finished, self._scores_read = bool(completion), self._scores_read + len(scores)
        return News(text, scores, _REASONS[completion.finish_reason] if completion else None)

    def spelling(self, token: int) -> bytes:
        known = self.tokenizer.token_bytes
        return known[token] if token < len(known) else b""

    def name(self, token: int) -> str:
        """Part of a character is written as OpenAI writes it, so that names do not collide."""
        try:
            return self.spelling(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.spelling(token))


def finite(logprob: float) -> float:
    return logprob if logprob > -9999 else -9999.0  # JSON has no infinity.


@dataclasses.dataclass
class Reply:
    body: Body
    model: str
    choices: Sequence[Choice]
    id_prefix: str
    kind: str  # Its `object`.

    @property
    def is_finished(self) -> bool:
        return all(choice.is_finished for choice in self.choices)

    def whole(self) -> Json:
        choices = [choice.whole() for choice in self.choices]
        return self._envelope | {"choices": choices, "usage": self._usage()}

    def events(self) -> Iterator[Json]:
        """Those that are due. As with OpenAI, each has one choice."""
        counts = self.body.stream_options.include_usage
        envelope = self._envelope | {"usage": None} if counts else self._envelope
        for choice in self.choices:
            if not choice.is_finished:
                yield from (envelope | {"choices": [chunk]} for chunk in choice.chunks())
        if counts and self.is_finished:
            yield envelope | {"choices": [], "usage": self._usage()}

    @property
    def prompt_tokens(self) -> int:
        return sum(len(choice.transcript.prompt) for choice in self.choices[:: self.body.n])

    @functools.cached_property
    def _envelope(self) -> Json:
        name = f"{self.id_prefix}-{uuid.uuid4().hex}"
        return {"id": name, "object": self.kind, "created": int(time.time()), "model": self.model}

    def _usage(self) -> Json:
        old, new = self.prompt_tokens, sum(choice.transcript.drawn for choice in self.choices)
        return {"prompt_tokens": old, "completion_tokens": new, "total_tokens": old + new}
