"""Errors in OpenAI's shape."""

import contextlib
from collections.abc import Iterator
from typing import Any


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
