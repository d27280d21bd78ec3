"""Fetches a file of data."""

import urllib.request
from pathlib import Path


def download(url: str, destination: Path | None = None) -> Path:
    """By default into a temporary file."""
    try:
        return Path(urllib.request.urlretrieve(url, destination)[0])
    except OSError as error:
        raise OSError(f"cannot download {url} ({error}); give a copy with --data.path") from None
