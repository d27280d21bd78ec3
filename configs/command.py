"""What surrounds every command: its choice of implementation, and one-line errors."""

import contextlib
import io
import os
import sys
import typing
from collections.abc import Iterator
from typing import Any

import jax

import pallas_kernels as pk


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model can write what no legacy locale has.
    try:
        yield
    except (OSError, ValueError, FloatingPointError, jax.errors.JaxRuntimeError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    except KeyboardInterrupt:
        print()
        sys.exit(130)


def implementation(name: str) -> contextlib.AbstractContextManager[Any]:
    if name.lower() == "interpret":  # Each simulated warpgroup can hold one of XLA's threads.
        os.environ.setdefault("PJRT_NPROC", "8")
    return pk.use_implementation(typing.cast(pk.Implementation, name.lower()))


def note(text: str) -> None:
    print(text, file=sys.stderr)
