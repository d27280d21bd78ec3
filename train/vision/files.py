"""Reads labelled images: IDX files, CIFAR-10's binary batches, and folders named by class."""

import gzip
import math
import re
import tempfile
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from configs.command import note, some, track
from models.vision.preprocessing import FORMATS, Preprocessing, read_image

_LARGEST_DEFAULT = 224
_CIFAR_RECORD = 1 + 3 * 32 * 32
_HELD_OUT = "val", "valid", "validation", "test"  # The first that exists counts.


class Split(NamedTuple):
    pixels: np.ndarray  # Bytes, [count, size, size, channels].
    labels: np.ndarray


# The training split, the validation split, and the classes.
type Found = tuple[Split, Split, list[str]]


def resizing(size: int, channels: int) -> Preprocessing:
    return Preprocessing(
        size, (size, size), Image.Resampling.BICUBIC, (0,) * channels, (1,) * channels
    )


def read(
    folder: Path, size: int | Preprocessing | None, held_out: float, scratch: Path
) -> Found | None:
    """Reads a data set. It looks inside any folder that holds only another, as archives often do.

    In the place of a size, a pretrained model gives its whole preprocessing.
    """
    while len(inside := _visible(folder)) == 1 and inside[0].is_dir():
        folder = inside[0]
    if not (packed := _read_idx(inside) or _read_cifar(inside)):
        return _read_folders(folder, size, held_out, scratch)
    splits, classes = packed
    if len(splits) == 1:
        [(pixels, labels)] = splits
        cut = round(len(splits[0].labels) * (1 - held_out))
        splits = [Split(pixels[:cut], labels[:cut]), Split(pixels[cut:], labels[cut:])]
    *sides, channels = splits[0].pixels.shape[1:]
    wanted = _wanted(size, sides, channels)

    def opened(pixels: np.ndarray) -> Image.Image:
        return Image.fromarray(pixels[..., 0] if channels == 1 else pixels).convert("RGB")

    def sized(pixels: np.ndarray, labels: np.ndarray) -> Split:
        if isinstance(size, Preprocessing) or pixels.shape[1:3] != wanted.crop:
            pixels = _decode(pixels, opened, wanted, scratch)
        return Split(pixels, labels.astype(np.int32))

    return sized(*splits[0]), sized(*splits[1]), classes


def _wanted(size: int | Preprocessing | None, sides: Sequence[int], channels: int) -> Preprocessing:
    if isinstance(size, Preprocessing):
        return size
    return resizing(size or min(*sides, _LARGEST_DEFAULT), channels)


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def _read_idx(files: Sequence[Path]) -> tuple[list[Split], list[str]] | None:
    """Reads files such as `train-images-idx3-ubyte` and `t10k-labels.idx1-ubyte.gz`."""
    found: dict[str, dict[str, Path]] = {}
    for file in filter(Path.is_file, files):
        if match := re.fullmatch(r"(.*)(images|labels)[-.]idx[13]-ubyte(\.gz)?", file.name.lower()):
            found.setdefault(match[1], {}).setdefault(match[2], file)
    if not found:
        return None
    if len(found) > 1 and (len(found) > 2 or sum("train" in name for name in found) != 1):
        raise ValueError(
            f"{files[0].parent} must hold one pair of IDX files, or a train pair and one more"
        )
    splits = []
    for _, pair in sorted(found.items(), key=lambda item: "train" not in item[0]):
        if len(pair) < 2:
            raise ValueError(
                f"{next(iter(pair.values()))} needs both its images and its labels file"
            )
        pixels = _idx_array(pair["images"], 3)
        labels = _idx_array(pair["labels"], 1)
        if len(pixels) != len(labels):
            raise ValueError(f"{pair['images']} has {len(pixels)} images for {len(labels)} labels")
        splits.append(Split(pixels[..., None], labels))
    return splits, _numbered(splits)


def _idx_array(file: Path, rank: int) -> np.ndarray:
    data = file.read_bytes()
    start = 4 + 4 * rank
    try:  # The content decides, since a browser may unpack a file and keep its name.
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{file} is truncated or damaged: {error}") from None
    if not data.startswith(bytes([0, 0, 8, rank])) or len(data) < start:
        raise ValueError(f"{file} is not an IDX file of bytes with {rank} dimension(s)")
    shape = np.frombuffer(data, ">u4", rank, 4).tolist()
    if not 0 < math.prod(shape) == len(data) - start:
        raise ValueError(f"{file} has {len(data) - start} bytes of data, but its shape is {shape}")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def _read_cifar(files: Sequence[Path]) -> tuple[list[Split], list[str]] | None:
    def matching(pattern: str) -> list[Path]:
        return [file for file in files if file.match(pattern, case_sensitive=False)]

    def records(file: Path) -> np.ndarray:
        data = np.fromfile(file, np.uint8)
        if not data.size or data.size % _CIFAR_RECORD:
            raise ValueError(f"{file} is not whole records of {_CIFAR_RECORD} bytes")
        return data.reshape(-1, _CIFAR_RECORD)

    splits = []
    for batches in filter(None, map(matching, ("data_batch*.bin", "test_batch.bin"))):
        rows = np.concatenate([records(file) for file in batches])
        pixels = rows[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        splits.append(Split(np.ascontiguousarray(pixels), rows[:, 0]))
    if not splits:
        return None
    classes = _numbered(splits)
    for file in matching("batches.meta.txt"):
        try:
            names = [
                line.strip() for line in file.read_text("utf-8-sig").splitlines() if line.strip()
            ]
        except UnicodeError:
            raise ValueError(f"{file} is not UTF-8 text") from None
        if len(names) < len(classes):
            raise ValueError(
                f"{file} names {len(names)} classes, but the labels have {len(classes)}"
            )
        classes = names
    return splits, classes


def _numbered(splits: Sequence[Split]) -> list[str]:
    return [str(label) for label in range(max(int(split.labels.max()) for split in splits) + 1)]


def _read_folders(
    folder: Path, size: int | Preprocessing | None, held_out: float, scratch: Path
) -> Found | None:
    parts = {path.name.lower(): path for path in _visible(folder) if path.is_dir()}
    training = _by_class(parts.get("train", folder))
    if len(training) < 2:
        return None
    if "train" in parts and (name := next((name for name in _HELD_OUT if name in parts), None)):
        validation = _by_class(parts[name])
        if unknown := validation.keys() - training.keys():
            raise ValueError(f"{parts[name] / min(unknown)} is a class with no training images")
        if not validation:
            raise ValueError(f"{parts[name]} holds no folders of images")
    else:  # Each class gives its share.
        random = np.random.default_rng(0)
        validation = {}
        for name, files in training.items():
            shuffled = [files[i] for i in random.permutation(len(files))]
            cut = round(len(files) * held_out)
            validation[name] = shuffled[:cut]
            training[name] = shuffled[cut:]
    used = {file for part in (training, validation) for files in part.values() for file in files}
    if skipped := [str(path.relative_to(folder)) for path in _unused(folder, used)]:
        note(f"Not read: {some(skipped)}")
    classes = list(training)
    first = next(
        file for part in (training, validation) for files in part.values() for file in files
    )
    wanted = _wanted(size, read_image(first).size, 3)

    def split(part: dict[str, list[Path]]) -> Split:
        lists = [part.get(name, []) for name in classes]
        labels = np.repeat(np.arange(len(classes), dtype=np.int32), [len(files) for files in lists])
        return Split(
            _decode([file for files in lists for file in files], read_image, wanted, scratch),
            labels,
        )

    return split(training), split(validation), classes


def _unused(folder: Path, used: set[Path]) -> list[Path]:
    """Returns the outermost files and folders that hold none of the used files."""
    holders = {
        parent for each in {file.parent for file in used} for parent in (each, *each.parents)
    }
    inside = (path for each in holders if each.is_relative_to(folder) for path in _visible(each))
    return sorted(path for path in inside if path not in used and path not in holders)


def _by_class(folder: Path) -> dict[str, list[Path]]:
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in FORMATS}

    def images(path: Path) -> list[Path]:
        if path.is_dir():
            return [file for each in _visible(path) for file in images(each)]
        return [path] if path.suffix.lower() in suffixes else []

    found = {path.name: images(path) for path in _visible(folder) if path.is_dir()}
    return {name: files for name, files in found.items() if files}


def _decode(
    sources: Any, open_image: Callable[[Any], Image.Image], wanted: Preprocessing, scratch: Path
) -> np.ndarray:
    """Returns the pixels, mapped from a nameless file, so that a set need not fit in memory."""
    shape = len(sources), *wanted.crop, len(wanted.mean)
    with tempfile.TemporaryFile(dir=scratch) as store, ThreadPoolExecutor() as pool:
        decoded = pool.map(lambda source: wanted.pixels(open_image(source)), sources)
        for pixels in track(decoded, "Reading images", len(sources)):
            store.write(pixels.tobytes())
        store.flush()
        return (
            np.memmap(store, np.uint8, "r", shape=shape)
            if len(sources)
            else np.zeros(shape, np.uint8)
        )
