"""What the replies of both endpoints share: choices, usage, and the envelope around them."""

import abc
import dataclasses
import functools
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from infer.engine.request_state import RequestState, TokenLogprob
from infer.server.bodies import Body
from infer.server.errors import ApiError
from infer.text.tokenizer import Tokenizer

type Json = dict[str, Any]

_REASONS = {"eos": "stop", "stop": "stop", "length": "length", "context": "length"}


class Update(NamedTuple):
    """What a choice has gained since it was last read."""

    text: str
    logprobs: list[TokenLogprob]
    finish_reason: str | None


class Choice(abc.ABC):
    """Reads a request's state while the engine's thread fills it."""

    def __init__(self, index: int, state: RequestState, tokenizer: Tokenizer) -> None:
        self.index = index
        self.state = state
        self.tokenizer = tokenizer
        self.is_finished = False
        self._logprobs_read = 0

    @abc.abstractmethod
    def whole(self) -> Json:
        """Returns the choice in a reply that is not streamed."""

    @abc.abstractmethod
    def chunks(self) -> Iterator[Json]:
        """Yields the choice in each event that is due."""

    def read(self) -> Update:
        """Returns all that has come since the last call, so a slow client gets larger pieces."""
        state = self.state
        completion = state.completion  # Read first, since nothing is added after it.
        if completion and completion.finish_reason == "cancelled":
            raise ApiError(500, str(state.error or "the request was cancelled"))
        text = "".join([state.pieces.popleft() for _ in range(len(state.pieces))])
        logprobs = state.logprobs[self._logprobs_read :]
        self._logprobs_read += len(logprobs)
        self.is_finished = bool(completion)
        return Update(text, logprobs, _REASONS[completion.finish_reason] if completion else None)

    def spelling(self, token: int) -> bytes:
        known = self.tokenizer.token_bytes
        return known[token] if token < len(known) else b""

    def name(self, token: int) -> str:
        """Returns a token's text. Part of a character is written as bytes, as OpenAI does."""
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
        """Yields the events that are due. As with OpenAI, each has one choice."""
        counts = self.body.stream_options.include_usage
        envelope = self._envelope | {"usage": None} if counts else self._envelope
        for choice in self.choices:
            if not choice.is_finished:
                yield from (envelope | {"choices": [chunk]} for chunk in choice.chunks())
        if counts and self.is_finished:
            yield envelope | {"choices": [], "usage": self._usage()}

    @property
    def prompt_tokens(self) -> int:
        return sum(len(choice.state.prompt) for choice in self.choices[:: self.body.n])

    @functools.cached_property
    def _envelope(self) -> Json:
        name = f"{self.id_prefix}-{uuid.uuid4().hex}"
        return {"id": name, "object": self.kind, "created": int(time.time()), "model": self.model}

    def _usage(self) -> Json:
        old = self.prompt_tokens
        new = sum(choice.state.drawn for choice in self.choices)
        return {"prompt_tokens": old, "completion_tokens": new, "total_tokens": old + new}
