"""Checks and times one case, in a process of its own, and prints its `Verdict` as JSON.

A kernel that hangs cannot be interrupted, so an alarm ends the whole process.
"""

import contextlib
import fcntl
import json
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax

import pallas_kernels as pk
from pallas_kernels import timing
from pallas_kernels.check.cases import CASES, Case
from pallas_kernels.testing import check_parity

_SECONDS_TO_COMPILE = 600
_SECONDS_TO_RUN = 30


class Verdict(NamedTuple):
    result: Literal["ok", "no kernel", "wrong", "failed", "crashed", "hung"]
    note: str = ""
    microseconds: list[float] | None = None  # Of the kernel, and of XLA.


def examine(case: Case, lock: Path, implementation: pk.Implementation = "pallas") -> Verdict:
    """Runs the case. Whichever process holds the file `lock` has the GPU's timing to itself."""
    with _alarm(_SECONDS_TO_COMPILE):
        function, operands = case.built()
        if obstacle := _obstacle(function, operands):
            return Verdict("no kernel", obstacle)
        programs = [_compiled(function, operands, each) for each in (implementation, "xla")]
    with _alone(lock), _alarm(_SECONDS_TO_RUN):
        jax.block_until_ready(programs[0](*operands))
    with _alarm(_SECONDS_TO_COMPILE):
        try:
            check_parity(function, *operands, implementation=implementation)
        except AssertionError as error:
            return Verdict("wrong", str(error))
    with _alone(lock), _alarm(_SECONDS_TO_RUN):
        try:
            return Verdict("ok", "", timing.kernel_microseconds(programs, operands, rest=0))
        except OSError as error:
            return Verdict("ok", str(error))


def _obstacle(function: Callable[..., Any], operands: tuple[Any, ...]) -> str | None:
    """Returns why this GPU has no kernel for the case, if it has none."""
    with warnings.catch_warnings(record=True, action="always", category=pk.FallbackWarning) as seen:
        jax.eval_shape(lambda *operands: function(*operands), *operands)
    return next((str(each.message) for each in seen if each.category is pk.FallbackWarning), None)


def _compiled(
    function: Callable[..., Any], operands: tuple[Any, ...], implementation: pk.Implementation
) -> jax.stages.Compiled:
    with pk.use_implementation(implementation):
        return jax.jit(function).lower(*operands).compile()


@contextlib.contextmanager
def _alarm(seconds: int) -> Iterator[None]:
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


@contextlib.contextmanager
def _alone(lock: Path) -> Iterator[None]:
    with lock.open("a") as file:  # The system frees the lock, even if the process is killed.
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


if __name__ == "__main__":
    print(json.dumps(examine(CASES[sys.argv[1]], Path(sys.argv[2]))))
