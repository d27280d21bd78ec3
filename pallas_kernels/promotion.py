"""Keeps the ops usable in programs that make JAX's promotion rules strict."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Decorates each op and each rule for its gradient, which JAX calls after the op has returned.

    An op checks its operands' shapes and dtypes itself, and states what it computes in.
    """
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
