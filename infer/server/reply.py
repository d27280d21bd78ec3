"""What all replies share: choices that are read while the engine fills them, and their usage."""

import abc
import json
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from infer.engine.request_state import RequestState, TokenLogprob
from infer.server.bodies import Body
from infer.server.errors import ApiError
from infer.text.tokenizer import Tokenizer

type Json = dict[str, Any]

dumps = json.JSONEncoder(separators=(",", ":")).encode
_REASONS = {"eos": "stop", "stop": "stop", "length": "length", "context": "length"}


class Update(NamedTuple):
    """What a choice has gained since it was last read."""

    text: str
    logprobs: list[TokenLogprob]
    finish_reason: str | None


class Choice:
    """Reads a request's state while the engine's thread fills it."""

    def __init__(self, index: int, state: RequestState, tokenizer: Tokenizer) -> None:
        self.index = index
        self.state = state
        self.tokenizer = tokenizer
        self.is_finished = False
        self._logprobs_read = 0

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

    def shown(self, token: int) -> bytes:
        """Returns the bytes that a token adds to the text."""
        return b"" if token in self.tokenizer.hidden_tokens else self.spelling(token)


def name_of(spelling: bytes) -> str:
    """Returns a token's text. Part of a character is written as bytes, as OpenAI does."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def finite(logprob: float) -> float:
    return logprob if logprob > -9999 else -9999.0  # JSON has no infinity.


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


class Reply[C: Choice](abc.ABC):
    """A request's choices in one API's shape."""

    last_line = ""  # What ends a stream.

    def __init__(self, body: Body, choices: Sequence[C]) -> None:
        self.body = body
        self.choices = choices

    @property
    def is_finished(self) -> bool:
        return all(choice.is_finished for choice in self.choices)

    @property
    def prompt_tokens(self) -> int:
        return sum(len(choice.state.prompt) for choice in self.choices[:: self.body.n])

    @property
    def cached_tokens(self) -> int:
        return sum(choice.state.cached_tokens for choice in self.choices[:: self.body.n])

    @property
    def new_tokens(self) -> int:
        return sum(choice.state.drawn for choice in self.choices)

    @abc.abstractmethod
    def whole(self) -> Json:
        """Returns the reply to a request that is not streamed, once all choices have ended."""

    @abc.abstractmethod
    def events(self) -> Iterator[Json]:
        """Yields the events that are due."""

    @abc.abstractmethod
    def failure(self, error: ApiError) -> Json:
        """Returns the event that ends a stream which has failed."""

    def line(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {dumps(event)}\n\n"
