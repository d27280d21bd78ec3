"""Makes a folder appear whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

_SPARE = ".pallas-kernels-partial"
_OPENED_FIRST = "config.json", "export.json"  # Until they are there, a folder does not open.


@contextlib.contextmanager
def new_folder(path: str | os.PathLike[str], advice: str) -> Iterator[Path]:
    """Gives a folder to fill, whose files then move to `path`. That must be new or empty.

    A folder that exists is filled from within and never replaced, since it may be a mount point or
    a shell's working folder. What a killed process left behind is removed by the next attempt.
    """
    out = Path(path).expanduser().resolve()
    _check_empty(out, advice)
    spare = out / _SPARE if out.exists() else out.with_name(f".{out.name}{_SPARE}")
    spare.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(spare / "lock").acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"another process is writing {out}: {advice}") from None
    partial = spare / "files"
    with lock:
        try:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            yield partial
            _check_empty(out, advice)
            _move(partial, out)
        finally:
            shutil.rmtree(spare, ignore_errors=True)


def _check_empty(out: Path, advice: str) -> None:
    if out.exists() and {each.name for each in out.iterdir()} - {_SPARE, "lost+found"}:
        raise ValueError(f"{out} is not empty: {advice}")


def _move(partial: Path, out: Path) -> None:
    if not out.exists():
        partial.rename(out)
        return
    for file in sorted(partial.iterdir(), key=lambda file: file.name in _OPENED_FIRST):
        file.rename(out / file.name)
