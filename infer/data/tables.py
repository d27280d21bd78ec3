"""Reads the rows of JSON lines, a JSON array, CSV or Parquet, which may be compressed."""

import bz2
import contextlib
import csv
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

SUFFIXES = ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet"
_COMPRESSED: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_LONGEST_CELL = 2**31 - 1


class Row(NamedTuple):
    place: str  # Where it is, for a message.
    number: int  # Its line, or its place in an array or a Parquet file, from 1.
    value: Any


@contextlib.contextmanager
def blaming(place: str) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        raise ValueError(f"{place} is not JSON: {error.msg}, at column {error.colno}") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{place}: {error}") from None


def suffix(path: Path) -> str:
    """Returns the suffix in lower case, before any that names a compression."""
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


@contextlib.contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """Opens a file's bytes, and decompresses them if its name says so."""
    with _COMPRESSED.get(path.suffix.lower(), open)(path, "rb") as file:
        try:
            yield file
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            raise ValueError(f"cannot read {path}: {error}") from None


def read(path: Path) -> Iterator[Row]:
    with opened(path) as file:  # A pipe cannot go back to its start.
        yield from read_stream(file if file.seekable() else io.BytesIO(file.read()), str(path))


def read_stream(file: BinaryIO, name: str) -> Iterator[Row]:
    """Yields a file's rows. CSV is known by its name, and the other forms by their start."""
    start = file.read(2**12)
    file.seek(0)
    if start.startswith(b"PAR1"):
        yield from _parquet(file, name)
        return
    is_array = start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"[")
    rows = _csv if suffix(Path(name)) in (".csv", ".tsv") else _array if is_array else _lines
    try:
        with io.TextIOWrapper(file, "utf-8-sig") as text:
            yield from rows(text, name)
    except UnicodeError as error:
        raise ValueError(f"{name} is not UTF-8 text: {error}") from None


def _lines(text: io.TextIOWrapper, name: str) -> Iterator[Row]:
    for number, line in enumerate(text, 1):
        if line := line.lstrip("\ufeff").strip():  # Files that were joined each bring a BOM.
            with blaming(place := f"{name}, line {number}"):
                value = json.loads(line)
            yield Row(place, number, value)


def _array(text: io.TextIOWrapper, name: str) -> Iterator[Row]:
    try:
        values = json.load(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from None
    return (Row(f"{name}, record {i}", i, each) for i, each in enumerate(values, 1))


def _csv(text: io.TextIOWrapper, name: str) -> Iterator[Row]:
    """Yields each row's cells that are not empty. They stay text."""
    header = next((line for line in text if line.strip(',;\t" \n')), "")
    text.seek(0)
    csv.field_size_limit(_LONGEST_CELL)
    delimiter = max(",;\t", key=header.count)
    is_spaced = f"{delimiter} " in header
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    columns: list[str] = []
    try:
        for cells in (cells for cells in reader if any(map(str.strip, cells))):
            place = f"{name}, line {reader.line_num}"
            if not columns:
                columns = [cell.strip().lower() for cell in cells]
                if repeated := [each for each in columns if each and columns.count(each) > 1]:
                    raise ValueError(f"{place}: two columns are called {repeated[0]}")
            elif any(cells[len(columns) :]):
                raise ValueError(f"{place} has {len(cells)} cells, and the header {len(columns)}")
            else:
                pairs = zip(columns, cells, strict=False)
                yield Row(place, reader.line_num, {key: cell for key, cell in pairs if cell})
    except csv.Error as error:
        raise ValueError(f"{name}, line {reader.line_num} is not CSV: {error}") from None


def _parquet(file: BinaryIO, name: str) -> Iterator[Row]:
    import pyarrow.parquet  # It takes long to load.

    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(128)  # Rows may hold pictures.
        values = (value for batch in batches for value in batch.to_pylist())
        for number, value in enumerate(values, 1):
            yield Row(f"{name}, record {number}", number, _without_nulls(value))
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{name} is damaged: {error}") from None


def _without_nulls(value: Any) -> Any:
    """Drops the nulls with which Parquet gives each object the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
