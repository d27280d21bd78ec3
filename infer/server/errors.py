"""Errors in OpenAI's shape, and in Anthropic's."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        # Clients know from these words that they must shorten the chat.
        start = "prompt is too long. " * (self.code == "context_length_exceeded")
        return {"type": "error", "error": {"type": kind, "message": f"{start}{self}"}}


@contextlib.contextmanager
def renaming(fields: Mapping[str, str]) -> Iterator[None]:
    """Makes an error about a translated request name the field that its client gave."""
    try:
        yield
    except ApiError as error:
        field = re.split(r"[.\[]", error.param or "")[0]
        if field not in fields:
            raise
        raise bad(fields[field], str(error).removeprefix(f"{error.param}: "), error.code) from None


def bad(field: str, problem: str, code: str | None = None) -> ApiError:
    return ApiError(400, f"{field}: {problem}", field, code)


@contextlib.contextmanager
def blaming(field: str) -> Iterator[None]:
    """Makes the engine's complaints about its input a 400 that names this field."""
    try:
        yield
    except (TypeError, ValueError) as error:
        is_too_long = any(words in str(error) for words in ("context of", "needs a cache"))
        raise bad(field, str(error), "context_length_exceeded" if is_too_long else None) from None
