"""Makes a folder appear whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def new_folder(path: str | os.PathLike[str], advice: str) -> Iterator[Path]:
    """Gives a folder to fill, which then moves to `path`. That must be new or empty."""
    if (out := Path(path).expanduser().resolve()).exists() and any(out.iterdir()):
        raise ValueError(f"{out} is not empty: {advice}")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out.parent) as spare:
        (partial := Path(spare) / "model").mkdir()
        yield partial
        partial.replace(out)
