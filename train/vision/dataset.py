"""Finds a classifier's data, and cuts batches from it."""

import dataclasses
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from pathlib import Path

import numpy as np

from configs.command import note
from models.vision.preprocessing import MOST_PIXELS, Preprocessing
from train.download import download
from train.trainer.settings import check_choice, check_range
from train.trainer.task import IGNORED, shuffled
from train.vision import files as image_files
from train.vision.files import Split

_MNIST = "https://ossci-datasets.s3.amazonaws.com/mnist/{}-{}-ubyte.gz"
_DOWNLOADS = {
    "mnist": [
        _MNIST.format(s, k) for s in ("train", "t10k") for k in ("images-idx3", "labels-idx1")
    ],
    "cifar10": ["https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"],
}
_SAMPLED = 2**25  # Bytes of pixels that stand for a split, in its statistics and its fingerprint.


@dataclasses.dataclass(frozen=True)
class Data:
    """The images.

    Args:
      path: A folder, tar or zip file of IDX files, CIFAR-10's binary batches or class folders.
      download: mnist or cifar10, fetched once if there is no path.
      size: Pixels on a side, after resizing and cropping. By default a pretrained model's own, or
        else the first image's shorter side, up to 224.
      validation: The share that is held out, if the data has no test part.
    """

    path: str = ""
    download: str = "mnist"
    size: int | None = None
    validation: float = 0.2

    def check(self) -> None:
        check_choice("data.download", self.download, _DOWNLOADS)
        check_range(self, "data.", 1, MOST_PIXELS + 1, "size")
        check_range(self, "data.", 0, 1, "validation")


@dataclasses.dataclass(frozen=True)
class ImageSet:
    training: Split
    validation: Split
    classes: list[str]
    prescribed: Preprocessing | None = None  # A pretrained model prescribes it.

    @classmethod
    def open(cls, data: Data, scratch: Path, prescribed: Preprocessing | None = None) -> "ImageSet":
        """Reads the data.

        Archives and decoded images take space in `scratch`, and leave no file.
        """
        path = Path(data.path).expanduser() if data.path else _downloaded(data.download.lower())
        if not path.exists():
            raise ValueError(f"data.path {path} does not exist")
        scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=scratch) as unpacked:
            folder = path if path.is_dir() else _unpack(path, Path(unpacked))
            found = image_files.read(folder, prescribed or data.size, data.validation, scratch)
        if found is None:
            raise ValueError(
                f"{path} holds no IDX files, no binary batches of CIFAR-10 (its pickled ones are "
                "never loaded), and no two folders of images"
            )
        for name, split in zip(("training", "validation"), found[:2], strict=True):
            if not len(split.labels):
                raise ValueError(f"{path} leaves no images for {name}; see data.validation")
        return cls(*found, prescribed)

    def describe(self) -> str:
        count, height, width, channels = self.training.pixels.shape
        return (
            f"{count:,} training and {len(self.validation.labels):,} validation images of "
            f"{height}×{width}×{channels} in {len(self.classes):,} classes"
        )

    def preprocessing(self) -> Preprocessing:
        """Returns what made the pixels.

        A new model's has the training images' mean and deviation.
        """
        if self.prescribed:
            return self.prescribed
        sample = _sample(self.training.pixels)
        colours = sample.reshape(-1, sample.shape[-1]).T.astype(np.float32, order="C") / 255
        mean, std = (each.astype(float).round(4) for each in (colours.mean(1), colours.std(1)))
        plain = image_files.resizing(*sample.shape[2:])
        return dataclasses.replace(
            plain, mean=tuple(mean.tolist()), std=tuple(std.clip(1e-2).tolist())
        )

    def fingerprint(self) -> str:
        checksum = 0
        for pixels, labels in self.training, self.validation:
            checksum = zlib.crc32(_sample(pixels).tobytes() + labels.tobytes(), checksum)
        return f"{self.describe()}, checksum {checksum:08x}"

    def training_batch(self, size: int, seed: int, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns a batch.

        An epoch shows each image once, in an order fixed by its number and the seed.
        """
        pixels, labels = self.training
        epochs, places = np.divmod(np.arange(step * size, (step + 1) * size), len(labels))
        runs = (shuffled(len(labels), seed, int(e))[places[epochs == e]] for e in np.unique(epochs))
        chosen = np.concatenate(list(runs))
        return pixels[chosen], labels[chosen]

    def validation_batch(self, size: int, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns a batch.

        The order is shuffled, so a few are a fair sample. The last is padded.
        """
        pixels, labels = self.validation
        places = np.arange(index * size, (index + 1) * size)
        chosen = shuffled(len(labels), 0, 0).take(places, mode="wrap")
        return pixels[chosen], np.where(places < len(labels), labels[chosen], IGNORED)


def _sample(pixels: np.ndarray) -> np.ndarray:
    return pixels[:: pixels.nbytes // _SAMPLED + 1]


def _downloaded(name: str) -> Path:
    """Returns the folder of the set's files, or its one archive."""
    folder = Path.home() / ".cache" / "pallas-kernels" / "data" / name
    folder.mkdir(parents=True, exist_ok=True)
    files = {folder / url.rpartition("/")[2]: url for url in _DOWNLOADS[name]}
    for file, url in files.items():
        if not file.exists():
            note(f"Downloading {url}")
            with tempfile.TemporaryDirectory(prefix=".", dir=folder) as partial:
                download(url, Path(partial, "file")).replace(file)
    return folder if len(files) > 1 else next(iter(files))


def _unpack(archive: Path, folder: Path) -> Path:
    try:
        if zipfile.is_zipfile(archive):
            shutil.unpack_archive(archive, folder, "zip")
        else:
            shutil.unpack_archive(archive, folder, "tar", filter="data")
    except (shutil.ReadError, tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{archive} is no folder, and no whole tar or zip file: {error}") from None
    return folder
