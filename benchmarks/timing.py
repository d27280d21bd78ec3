"""Times the GPU kernels of a call."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import profiler

from pallas_kernels.shapes import cdiv

_ROUNDS, _WARM_UPS, _RUNS = 3, 3, 10
_PAST_L2 = 200 * 2**20  # Four times an H100's L2 cache.
_REST = 0.2  # Seconds. A GPU at its power limit slows down, which would favour whoever is first.


def kernel_microseconds(
    functions: Sequence[Callable[..., Any]], operands: Sequence[jax.Array]
) -> list[float]:
    """For each function, the median over calls of the summed times of all its kernels.

    The functions take turns. Calls rotate through so many copies of the operands that each
    has left the L2 cache when it is used again.
    """
    count = cdiv(_PAST_L2, sum(x.nbytes for x in operands))
    copies = itertools.cycle([[jnp.copy(x) for x in operands] for _ in range(count)])
    jitted = [jax.jit(function) for function in functions]
    rounds = [[_milliseconds(function, copies) for function in jitted] for _ in range(_ROUNDS)]
    return [1000 * statistics.median(itertools.chain(*each)) for each in zip(*rounds, strict=True)]


def _milliseconds(function: Callable[..., Any], copies: Iterator[list[jax.Array]]) -> list[float]:
    def call() -> None:
        jax.block_until_ready(function(*next(copies)))

    # The profiler would jit `call`, and so freeze its operands, if it did not look jitted.
    vars(call).update(trace=call, lower=call)
    time.sleep(_REST)
    _, milliseconds = profiler.measure(call, iterations=_WARM_UPS + _RUNS)()
    assert isinstance(milliseconds, list)
    return milliseconds[_WARM_UPS:]
