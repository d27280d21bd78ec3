"""Times the GPU kernels of a call."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import profiler

from pallas_kernels.shapes import cdiv

ROUNDS = 3
WARM_UPS = 3
RUNS = 10
PAST_L2 = 200 * 2**20  # Four times an H100's L2 cache.
_MOST_COPIES = 256
REST = 0.2  # Seconds. A GPU at its power limit slows down, which would favour whoever is first.
# Options for the programs that only check a result.
QUICK_TO_COMPILE = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def kernel_microseconds(
    functions: Sequence[Callable[..., Any]],
    *operands: Sequence[Any],
    rounds: int = ROUNDS,
    rest: float = REST,
) -> list[float]:
    """Returns, for each function, the median over calls of the summed times of its kernels.

    The functions take turns. Calls rotate through so many copies of the operands that each
    has left the L2 cache when it is used again. Give one set of operands for all, or one for each.
    """
    programs = (f if isinstance(f, jax.stages.Compiled) else jax.jit(f) for f in functions)
    turns = list(zip(programs, itertools.cycle(map(_copies, operands))))
    times = [[_milliseconds(*turn, rest) for turn in turns] for _ in range(rounds)]
    return [1000 * statistics.median(itertools.chain(*each)) for each in zip(*times, strict=True)]


def _copies(operands: Sequence[Any]) -> Iterator[Sequence[Any]]:
    count = min(cdiv(PAST_L2, sum(x.nbytes for x in jax.tree.leaves(operands))), _MOST_COPIES)
    return itertools.cycle([jax.tree.map(jnp.copy, operands) for _ in range(count)])


def _milliseconds(
    function: Callable[..., Any], copies: Iterator[Sequence[Any]], rest: float
) -> list[float]:
    # The profiler's own `iterations` need the kernels in one order, which those that overlap lack.
    # So it records a single `call`, after one to warm up.
    counts = iter((1, WARM_UPS + RUNS))

    def call() -> None:
        for _ in range(next(counts)):
            jax.block_until_ready(function(*next(copies)))

    # The profiler would jit `call`, and so freeze its operands, if it did not look jitted.
    vars(call).update(trace=call, lower=call)
    time.sleep(rest)
    try:
        _, kernels = profiler.measure(call, aggregate=False)()
    except SystemError as error:
        raise OSError(
            "CUPTI, which times the kernels, did not start. JAX 0.12.1 cannot use the 13.0 that "
            "PyTorch installs: run `pip install -U nvidia-cuda-cupti`"
        ) from error
    assert kernels
    by_call = np.reshape([milliseconds for _, milliseconds in kernels], (WARM_UPS + RUNS, -1))
    return by_call[WARM_UPS:].sum(axis=1).tolist()
