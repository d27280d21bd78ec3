"""What surrounds every command: its choice of implementation, and one-line errors."""

import contextlib
import importlib.util
import io
import os
import signal
import sys
import threading
import typing
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import jax
import rich.console
import rich.progress

import pallas_kernels as pk
from models.files import new_folder as files

_NAMED = 8
_EXPECTED = OSError, ValueError, MemoryError, FloatingPointError, jax.errors.JaxRuntimeError


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model can write what no legacy locale has.
    try:
        with _orderly_termination():
            yield
    except _EXPECTED as error:
        sys.exit("error: " + " ".join((str(error) or type(error).__name__).split()))
    except KeyboardInterrupt:
        print()
        sys.exit(130)


@contextlib.contextmanager
def _orderly_termination() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP exit as Ctrl-C does, so that half-written files are removed."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [each for each in signal.Signals if is_main and each.name in ("SIGTERM", "SIGHUP")]
    fatal = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def implementation(name: str) -> contextlib.AbstractContextManager[Any]:
    if name.lower() == "interpret":  # Each simulated warpgroup can hold one of XLA's threads.
        os.environ.setdefault("PJRT_NPROC", "8")
    return pk.use_implementation(typing.cast(pk.Implementation, name.lower()))


@contextlib.contextmanager
def new_folder(out_dir: str) -> Iterator[Path]:
    """Gives a folder to fill, which then appears whole at `out_dir`, and prints that path."""
    if not out_dir:
        raise ValueError("give the folder to make with --out_dir")
    with files.new_folder(out_dir, "choose another --out_dir") as folder:
        yield folder
    print(Path(out_dir).expanduser().resolve())


@contextlib.contextmanager
def claimed(output: str) -> Iterator[Path]:
    """Gives the path of `--output`, which no other process may write meanwhile."""
    path = Path(os.path.realpath(Path(output).expanduser()))
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise ValueError(f"--output {output} must be a file in a folder that exists")
    lock_file = path.with_name(f".{path.name}.lock")
    try:
        lock = filelock.FileLock(lock_file).acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"another process is writing {output}") from None
    with lock:
        try:
            yield path
        finally:
            lock_file.unlink(missing_ok=True)


def track[T](items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    """Shows a bar on standard error, if that is a terminal."""
    console = rich.console.Console(stderr=True)
    options: Any = {"transient": True, "redirect_stdout": sys.stdout.isatty()}
    with rich.progress.Progress(console=console, disable=not console.is_terminal, **options) as bar:
        yield from bar.track(items, total, description=label)


def extra(module: str, name: str) -> Any:
    """Imports a module that the package's extra of this name installs."""
    if not importlib.util.find_spec(module):
        raise ValueError(f"this needs {module}: pip install 'pallas-kernels[{name}]'")
    return importlib.import_module(module)


def note(text: str) -> None:
    print(text, file=sys.stderr)


def some(items: Sequence[object]) -> str:
    """Returns the first few items for a message, and counts the others."""
    others = f" and {len(items) - _NAMED:,} more" if len(items) > _NAMED else ""
    return ", ".join(map(str, items[:_NAMED])) + others
