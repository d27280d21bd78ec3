"""The settings of a picture, which are checked before any weight is needed."""

import dataclasses
import math
import numbers
from typing import Any

import numpy as np
from PIL import Image

MOST_PIXELS = 2048**2
MOST_STEPS = 1000
MOST_REFERENCES = 8
# These limits on a reference are those of diffusers.
_REFERENCE_PIXELS = 1024**2
_SHORTEST_SIDE = 64
_MOST_ASPECT = 8


@dataclasses.dataclass(frozen=True)
class Job:
    """A picture's settings. None leaves one to the model or to the first reference."""

    height: int | None
    width: int | None
    steps: int | None
    seed: int | None
    guidance: float | None

    def check(self, multiple: int) -> None:
        for name, size in ("height", self.height), ("width", self.width):
            if size is not None and not (_is_whole(size) and size > 0 and size % multiple == 0):
                raise ValueError(f"{name} must be a positive multiple of {multiple}, not {size!r}")
        if self.height and self.width and int(self.height) * int(self.width) > MOST_PIXELS:
            raise ValueError(f"{self.width} × {self.height} pixels exceed the limit of 2048 × 2048")
        for name, least, most in ("steps", 1, MOST_STEPS), ("seed", 0, 2**32 - 1):
            value = getattr(self, name)
            if value is not None and not (_is_whole(value) and least <= value <= most):
                raise ValueError(f"{name} must be an integer from {least} to {most}, not {value!r}")
        guidance: Any = 1 if self.guidance is None else self.guidance
        if not isinstance(guidance, numbers.Real) or not 1 <= float(guidance) < math.inf:
            raise ValueError(f"guidance must be a number from 1 up, not {guidance!r}")


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def reference_pixels(image: Image.Image, multiple: int) -> np.ndarray:
    """Shrinks a reference to a megapixel at most, and keeps the whole tokens at its centre."""
    if not isinstance(image, Image.Image):
        raise TypeError(f"a reference must be a Pillow image, not {type(image).__name__}")
    if min(image.size) < _SHORTEST_SIDE or max(image.size) > _MOST_ASPECT * min(image.size):
        raise ValueError(
            f"a reference of {image.width} × {image.height} cannot be used: each side must have "
            f"{_SHORTEST_SIDE} pixels, and at most {_MOST_ASPECT} times the other's"
        )
    image = image.convert("RGB")
    if (factor := math.sqrt(_REFERENCE_PIXELS / (image.width * image.height))) < 1:
        size = int(image.width * factor), int(image.height * factor)
        image = image.resize(size, Image.Resampling.LANCZOS)
    (left, right), (top, bottom) = (
        (n % multiple // 2, n - (n % multiple + 1) // 2) for n in image.size
    )
    return np.asarray(image.crop((left, top, right, bottom)))
