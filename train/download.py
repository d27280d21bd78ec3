"""Fetches a file of data, or a data set."""

import atexit
import functools
import shutil
import tempfile
import urllib.request
from pathlib import Path

from configs.command import extra, note, some

atexit.register(urllib.request.urlcleanup)


@functools.cache
def temporary_copy(url: str) -> Path:
    """Downloads a file once, and keeps it until the process ends."""
    return download(url)


@functools.cache
def dataset_copy(name: str, subset: str) -> Path:
    """Returns a folder with a Parquet file for each split, which lasts until the process ends."""
    datasets = extra("datasets", "datasets")
    try:
        splits = datasets.load_dataset(name, subset or None)
    except Exception as error:  # Its errors share no class.
        raise OSError(f"cannot load the data set {name}: {error}") from None
    note(f"The data set has the splits {some(list(splits))}")
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    for split, rows in splits.items():
        rows.to_parquet(folder / f"{split}.parquet")
    return folder


def download(url: str, destination: Path | None = None) -> Path:
    try:
        return Path(urllib.request.urlretrieve(url, destination)[0])
    except OSError as error:
        raise OSError(f"cannot download {url} ({error}); give a copy with --data.path") from None
