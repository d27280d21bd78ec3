"""Fetches a file of data."""

import urllib.request
from pathlib import Path


def download(url: str, destination: Path | None = None) -> Path:
    """Downloads a file, by default into a temporary one."""
    try:
        return Path(urllib.request.urlretrieve(url, destination)[0])
    except OSError as error:
        raise OSError(f"cannot download {url} ({error}); give a copy with --data.path") from None
