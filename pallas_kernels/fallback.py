"""The warning for an op that runs more slowly than its caller could expect."""

import functools
import warnings


class FallbackWarning(UserWarning):
    """An op ran through XLA where a kernel could be expected, or gathered a sharded operand."""


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=2)
