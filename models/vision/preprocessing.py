"""Turns image files into a model's input, as its checkpoint prescribes."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image, ImageOps

from models.files.json_config import Settings

# Pillow reads more, but some of those by running another program.
FORMATS = "JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF"
MOST_PIXELS = 4096  # The limit for a side of a model's input.
_FILTERS = {each.name.lower(): each for each in Image.Resampling}
_OLD_KEY = "feature_extractor_type"
_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_CROPPED = {"do_center_crop": True, "crop_size": 224}
CLIP_STATISTICS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_CLIP = _CROPPED | CLIP_STATISTICS | {"size": {"shortest_edge": 224}}
# What an absent key means to each of transformers' image processors.
_PROCESSORS: dict[str, dict[str, Any]] = {
    "convnext": _HALVES | {"size": {"shortest_edge": 384}, "crop_pct": 224 / 256},
    "vit": _HALVES | {"size": {"height": 224, "width": 224}, "resample": 2},
    "deit": _HALVES | _CROPPED | {"size": {"height": 256, "width": 256}},
    "bit": _CLIP,
    "clip": _CLIP,
}


def read_image(path: Path) -> Image.Image:
    """Returns the image upright, in RGB, and on white where it is transparent.

    A file that cannot be read raises a ValueError that names it.
    """
    with blaming_image(str(path)), Image.open(path, formats=FORMATS) as stored:
        return upright_rgb(stored)


def upright_rgb(stored: Image.Image) -> Image.Image:
    """Returns a decoded copy, as `read_image` describes."""
    image = ImageOps.exif_transpose(stored)
    if image.mode == "F" or image.mode.startswith("I"):
        image = _eight_bits(image, stored.format)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextlib.contextmanager
def blaming_image(name: str) -> Iterator[None]:
    """Turns any error in reading an image into a ValueError that names it."""
    try:
        yield
    except Image.UnidentifiedImageError:
        raise ValueError(f"{name} is not an image in any of {', '.join(FORMATS)}") from None
    except Exception as error:  # Each of Pillow's decoders has its own kinds.
        cause = getattr(error, "strerror", None) or error
        raise ValueError(f"{name} cannot be read: {cause}") from None


def _eight_bits(image: Image.Image, kind: str | None) -> Image.Image:
    """Converts a deeper grey image, which `convert` would clip. Only 16 bits say what white is."""
    values = np.asarray(image)
    if image.mode.startswith("I;16") or (image.mode, kind) == ("I", "PPM"):
        grey = Image.fromarray((values >> 8).astype(np.uint8))
        if (clear := image.info.get("transparency")) is not None:
            grey.putalpha(Image.fromarray(values != clear))
        return grey
    if image.mode == "I" and values.min() >= 0 and values.max() <= 255:
        return image.convert("L")
    raise ValueError(
        f"its pixels are {values.dtype} from {values.min():g} to {values.max():g}, which does not "
        "say what white is; save it with 8 or 16 unsigned bits"
    )


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """The steps before a model: resize, crop the centre, then `(pixels * scale - mean) / std`."""

    resized: int | tuple[int, int]  # The shorter side, or the height and the width.
    crop: tuple[int, int]
    resample: Image.Resampling
    mean: tuple[float, ...]  # One value for grey, or three.
    std: tuple[float, ...]
    scale: float = 1 / 255
    rounds: bool = False  # An odd margin is halved to the even number, as timm does, not down.
    trimmed: tuple[int, int] | None = None  # A crop before `crop`, which rounds on its own.

    def __post_init__(self) -> None:
        room = self.trimmed or np.broadcast_to(self.resized, 2)
        if any(np.greater(self.crop, room)):
            raise ValueError(f"a crop of {self.crop} pixels exceeds the resized image")

    @classmethod
    def parse(cls, settings: Settings, channels: int) -> "Preprocessing":
        """Reads transformers' preprocessor_config.json."""
        key = "image_processor_type" if "image_processor_type" in settings.values else _OLD_KEY
        name = re.sub("(ImageProcessor|FeatureExtractor).*", "", settings.get(key, str, "ConvNext"))
        usual = Settings({key: name}, settings.source).choice(key, _PROCESSORS)
        settings = settings.with_defaults(usual)
        settings.refuse("do_pad")
        if not settings.get("do_resize", bool, True):
            raise settings.error("do_resize must be true, so that all images get one size")
        crop = resized = _size(settings, "size", squares="height" in usual["size"])
        trimmed = None
        # This is ConvNeXt's processor, which ResNets use.
        if "crop_pct" in usual and isinstance(crop, int):
            resized = int(crop / _share(settings, 224 / 256)) if crop < 384 else (crop, crop)
            crop = trimmed = crop, crop
        if settings.get("do_center_crop", bool, False):
            crop = _size(settings, "crop_size", squares=True)
        trimmed = None if trimmed == crop else trimmed
        if isinstance(crop, int):
            raise settings.error("a shortest_edge needs a crop, so that all images get one size")
        scale, mean, std = channel_statistics(settings, channels)
        return cls(resized, crop, resampling(settings), mean, std, scale, trimmed=trimmed)

    @classmethod
    def of_timm(cls, settings: Settings) -> "Preprocessing":
        shape = settings.get("input_size", list)
        if shape[:1] != [3] or len(shape) != 3 or shape[1] != shape[2]:
            raise settings.error(f"input_size must be [3, side, side], not {shape}")
        side = Settings({"input_size": shape[1]}, settings.source).positive(
            "input_size", int, most=MOST_PIXELS
        )
        resized = math.floor(side / _share(settings, 0.875))
        modes: dict[str, Any] = {"center": resized, "squash": (resized, resized)}
        return cls(
            settings.choice("crop_mode", modes, "center"),
            (side, side),
            settings.choice("interpolation", _FILTERS, "bicubic"),
            *_statistics(settings, "mean", "std", 3),
            rounds=True,
        )

    def config(self) -> dict[str, Any]:
        """Returns the config that `parse` and transformers read back."""

        def size(value: Any) -> dict[str, int]:
            return (
                {"shortest_edge": value}
                if isinstance(value, int)
                else dict(zip(("height", "width"), value, strict=True))
            )

        return {
            "image_processor_type": "BitImageProcessor",
            "size": size(self.resized),
            "do_center_crop": True,
            "crop_size": size(self.crop),
            "resample": self.resample.value,
            "rescale_factor": self.scale,
            "image_mean": self.mean,
            "image_std": self.std,
        }

    def at_size(self, side: int | None) -> "Preprocessing":
        """Returns the steps for a crop of this side with the same margin, in `config`'s form."""
        crop = (side, side) if side else self.crop
        ratios = np.divide(crop, self.crop)
        height, width = np.rint(np.multiply(self.resized, ratios)).astype(int).tolist()
        resized = max(height, width) if isinstance(self.resized, int) else (height, width)
        return dataclasses.replace(self, resized=resized, crop=crop, rounds=False, trimmed=None)

    def pixels(self, image: Image.Image) -> np.ndarray:
        """Returns the resized and cropped image as bytes `[height, width, channels]`."""
        if isinstance(self.resized, int):
            resized = [self.resized * side // min(image.size) for side in image.size]
        else:
            resized = list(self.resized[::-1])
        crop = self.crop[::-1]
        edges = []
        sizes = image.size, resized, (self.trimmed or self.crop)[::-1], crop
        for side, full, trimmed, kept in zip(*sizes, strict=True):
            halved = round if self.rounds else math.floor
            margin = halved((full - trimmed) / 2) + halved((trimmed - kept) / 2)
            edges.append([min(edge * side / full, side) for edge in (margin, margin + kept)])
        # Resizing only what is kept bounds the memory that a very long image takes.
        (left, right), (top, bottom) = edges
        box = left, top, right, bottom
        image = image.convert("L") if len(self.mean) == 1 else image
        return np.asarray(image.resize(crop, self.resample, box)).reshape(*self.crop, -1)

    def normalized(self, pixels: jax.Array) -> jax.Array:
        mean, std = (
            np.array(each, np.float32, ndmin=pixels.ndim) for each in (self.mean, self.std)
        )
        return (pixels.astype(jnp.float32) * self.scale - mean) / std


def resampling(settings: Settings) -> Image.Resampling:
    filters = {str(each.value): each for each in _FILTERS.values()}
    resample = Settings({"resample": str(settings.get("resample", int, 3))}, settings.source)
    return resample.choice("resample", filters)


def channel_statistics(
    settings: Settings, channels: int
) -> tuple[float, tuple[float, ...], tuple[float, ...]]:
    """Returns an image processor's scale, and its mean and deviation for each channel."""
    normalizes, rescales = (settings.get(f"do_{x}", bool, True) for x in ("normalize", "rescale"))
    statistics = settings if normalizes else Settings({"image_mean": 0, "image_std": 1}, "")
    scale = settings.positive("rescale_factor", float, 1 / 255) if rescales else 1
    return scale, *_statistics(statistics, "image_mean", "image_std", channels)


def _size(settings: Settings, key: str, squares: bool) -> int | tuple[int, int]:
    """Reads a size. A bare number is a square's side if `squares`, and else the shorter side."""
    if not isinstance(settings.values.get(key), dict):
        side = settings.positive(key, int, most=MOST_PIXELS)
        return (side, side) if squares else side
    sides = settings.section(key)
    sides.refuse("longest_edge", "max_height", "max_width")
    if sides.values.get("shortest_edge"):
        return _size(sides, "shortest_edge", squares=False)
    height, width = (sides.positive(side, int, most=MOST_PIXELS) for side in ("height", "width"))
    return height, width


def _share(settings: Settings, default: float) -> float:
    if (share := settings.positive("crop_pct", float, default, most=1)) < 0.1:
        raise settings.error(f"crop_pct must be at least 0.1, not {share}")
    return share


def _statistics(
    settings: Settings, mean: str, std: str, channels: int
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    def numbers(key: str, above: float) -> tuple[float, ...]:
        given = settings.values.get(key)
        values: Any = given if isinstance(given, list) else [given] * channels
        valid = all(type(n) in (int, float) and above < n < math.inf for n in values)
        if not valid or len(values) != channels:
            raise settings.error(f"{key} must be {channels} usable number(s), not {given!r}")
        return tuple(values)

    if channels not in (1, 3):
        raise settings.error(f"image files have 1 or 3 channels, but the model takes {channels}")
    return numbers(mean, -math.inf), numbers(std, 0)
