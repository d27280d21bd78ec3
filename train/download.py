"""Fetches a file of data."""

import atexit
import functools
import urllib.request
from pathlib import Path

atexit.register(urllib.request.urlcleanup)


@functools.cache
def temporary_copy(url: str) -> Path:
    """Downloads a file once, and keeps it until the process ends."""
    return download(url)


def download(url: str, destination: Path | None = None) -> Path:
    try:
        return Path(urllib.request.urlretrieve(url, destination)[0])
    except OSError as error:
        raise OSError(f"cannot download {url} ({error}); give a copy with --data.path") from None
