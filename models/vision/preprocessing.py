"""Turns image files into a model's input, as its checkpoint prescribes."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image, ImageOps

from models.files.json_config import Settings

# Pillow reads more, but some of those by running another program.
FORMATS = "JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF"
MOST_PIXELS = 4096  # On a side of a model's input.
_FILTERS = {each.name.lower(): each for each in Image.Resampling}


def read_image(path: Path) -> Image.Image:
    """Upright, in RGB, and on white where it is transparent. Raises ValueError with the name."""
    try:
        with Image.open(path, formats=FORMATS) as stored:
            image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        return image.convert("RGB")
    except Image.UnidentifiedImageError:
        raise ValueError(f"{path} is not an image in any of {', '.join(FORMATS)}") from None
    except Exception as error:  # Each of Pillow's decoders has its own kinds.
        cause = getattr(error, "strerror", None) or error
        raise ValueError(f"{path} cannot be read: {cause}") from None


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Resize, crop the centre, then `(pixels * scale - mean) / std`."""

    resized: int | tuple[int, int]  # The shorter side, or the height and the width.
    crop: tuple[int, int]
    resample: Image.Resampling
    mean: tuple[float, ...]  # For each channel: one for grey, or three.
    std: tuple[float, ...]
    scale: float = 1 / 255
    rounds: bool = False  # An odd margin is halved to the even number, as timm does, not down.

    @classmethod
    def parse(cls, settings: Settings, channels: int) -> "Preprocessing":
        """From transformers' preprocessor_config.json."""
        if not settings.get("do_resize", bool, True):
            raise settings.error("do_resize must be true, so that all images get one size")
        resized = _size(settings, "size")
        if settings.get("do_center_crop", bool, False):
            crop = _size(settings, "crop_size")
        else:
            crop = resized
            if isinstance(resized, int):  # ConvNeXt's processor, which ResNets use.
                share = _share(settings, 224 / 256)
                resized = int(resized / share) if resized < 384 else (resized, resized)
        filters = {str(each.value): each for each in _FILTERS.values()}
        resample = Settings({"resample": str(settings.get("resample", int, 3))}, settings.source)
        normalizes, rescales = (
            settings.get(f"do_{key}", bool, True) for key in ("normalize", "rescale")
        )
        statistics = settings if normalizes else Settings({"image_mean": 0, "image_std": 1}, "")
        return cls(
            resized,
            (crop, crop) if isinstance(crop, int) else crop,
            resample.choice("resample", filters),
            *_statistics(statistics, "image_mean", "image_std", channels),
            settings.positive("rescale_factor", float, 1 / 255) if rescales else 1,
        )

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
        """What `parse`, and transformers, read back."""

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

    def pixels(self, image: Image.Image) -> np.ndarray:
        """Bytes `[height, width, channels]`."""
        if isinstance(self.resized, int):
            resized = [self.resized * side // min(image.size) for side in image.size]
        else:
            resized = list(self.resized[::-1])
        crop, edges = self.crop[::-1], []
        for side, full, kept in zip(image.size, resized, crop, strict=True):
            margin = (round if self.rounds else math.floor)(max(full - kept, 0) / 2)
            edges.append([min(edge * side / full, side) for edge in (margin, margin + kept)])
        # Resizing only what is kept bounds the memory that a very long image takes.
        (left, right), (top, bottom) = edges
        box = left, top, right, bottom
        image = image.convert("L") if len(self.mean) == 1 else image
        return np.asarray(image.resize(crop, self.resample, box)).reshape(*self.crop, -1)

    def normalized(self, pixels: jax.Array) -> jax.Array:
        mean, std = (np.array(each, np.float32) for each in (self.mean, self.std))
        return (pixels.astype(jnp.float32) * self.scale - mean) / std


def _size(settings: Settings, key: str) -> int | tuple[int, int]:
    if not isinstance(settings.values.get(key), dict):
        return settings.positive(key, int, most=MOST_PIXELS)
    sides = settings.section(key)
    if sides.values.get("shortest_edge"):
        return _size(sides, "shortest_edge")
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
