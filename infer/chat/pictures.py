"""Decodes a chat's pictures within limits, and finds the places of their views in its tokens.

A string must be a `data:` URL. Only a `Path` object, which JSON cannot hold, opens a file, and
nothing is ever fetched. So a request that a server passes on can reach neither.
"""

import base64
import binascii
import collections
import dataclasses
import functools
import hashlib
import io
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from infer.chat import picture_parts
from infer.text.tokenizer import Tokenizer
from models.towers.design import Design, Shown
from models.vision.preprocessing import FORMATS, blaming_image, upright_rgb

MOST_PIXELS = 2**26  # In one picture.
MOST_PIXELS_IN_A_CHAT = 2**29
_LARGEST_FILE = 2**28
_KEPT_BYTES = 2**30  # Of resized pictures. One that is dropped while it waits is decoded again.
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
# Chats may share a Pillow image, which reads its file and its EXIF data when they are first used.
_CALLERS_IMAGES = threading.Lock()

# It takes a picture's key and its encoded bytes, and returns a way to get those again.
type Hold = Callable[[bytes, bytes], Callable[[], bytes]]


@dataclasses.dataclass(frozen=True)
class View:
    """A picture or one of its tiles, whose tokens are a run in a prompt."""

    key: bytes  # A hash of its content.
    grid: tuple[int, int]  # The rows and columns of its tokens.
    pixels: Callable[[], np.ndarray] = dataclasses.field(compare=False)
    start: int = 0
    shift: int = 0  # RoPE's position of a token after it, less that token's index.

    @property
    def size(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def end(self) -> int:
        return self.start + self.size

    def rope_offsets(self) -> np.ndarray:
        """Returns what turns each token's position into its time, row and column: `[size, 3]`."""
        within = np.arange(self.size, dtype=np.int32)
        return np.stack([0 * within, *np.divmod(within, self.grid[1])], axis=1) - within[:, None]


class Picture(NamedTuple):
    text: str  # It stands for the picture in a prompt, with one token for each view.
    views: list[View]


def inserted(marked: str, pictures: Sequence[Picture]) -> tuple[str, tuple[View, ...]]:
    """Returns a rendered chat with the pictures' text in place of their marks, and their views."""
    (text, *later), numbers = picture_parts.split(marked)
    text += "".join(pictures[i].text + after for i, after in zip(numbers, later, strict=True))
    return text, tuple(view for i in numbers for view in pictures[i].views)


class PictureReader:
    """Turns pictures into views, and keeps the latest ones' pixels. Any thread may use it."""

    def __init__(
        self, design: Design, tokenizer: Tokenizer, hold: Hold = lambda _, content: lambda: content
    ) -> None:
        self._design = design
        self._hold = hold
        self._tokenizer = tokenizer
        self._kept = collections.OrderedDict[bytes, Shown]()  # The least recently used is first.
        self._bytes = 0
        self._lock = threading.Lock()

    @property
    def template_text(self) -> str:
        """What the chat template writes for a picture."""
        return self._text([self._design.template_token])

    def read(self, sources: Sequence[Any], limit: float) -> list[Picture]:
        """Checks the sizes of all pictures, and then decodes them, up to `limit` tokens."""
        named = {f"picture {i}": source for i, source in enumerate(sources, 1)}
        opened = {name: _opened(name, source) for name, source in named.items()}
        if (pixels := sum(count for _, count in opened.values())) > MOST_PIXELS_IN_A_CHAT:
            raise ValueError(
                f"the pictures have {pixels:,} pixels, but the limit is {MOST_PIXELS_IN_A_CHAT:,}"
            )
        pictures = []
        tokens = 0
        for name, (data, _) in opened.items():
            pictures.append(self._picture(name, data))
            if (tokens := tokens + sum(view.size for view in pictures[-1].views)) > limit:
                raise ValueError(f"the pictures take more than the context of {limit} tokens")
        return pictures

    def placed(self, ids: list[int], views: Sequence[View]) -> tuple[list[int], tuple[View, ...]]:
        """Repeats each view's token as often as it needs, and gives the views their places."""
        token = self._design.token
        places = [i for i, each in enumerate(ids) if each == token]
        if len(places) != len(views):
            raise ValueError(f"the text has {self._text([token])!r}, which only a picture may give")
        result: list[int] = []
        placed = []
        shift = done = 0
        for place, view in zip(places, views, strict=True):
            result += ids[done:place]
            if self._design.rules.rope_pairs:
                shift += max(view.grid) - view.size
            placed.append(dataclasses.replace(view, start=len(result), shift=shift))
            result += [token] * view.size
            done = place + 1
        return result + ids[done:], tuple(placed)

    def _picture(self, name: str, data: bytes | Image.Image) -> Picture:
        if isinstance(data, Image.Image):
            with blaming_image(name), _CALLERS_IMAGES:
                image = upright_rgb(data)  # The caller may go on to change its own.
            key = hashlib.sha256(b"pixels %d " % image.width + image.tobytes()).digest()
            shown = functools.partial(self._shown, name, key, lambda: image)
        else:
            key = hashlib.sha256(b"file " + data).digest()
            decode = functools.partial(_decoded, self._hold(key, data))
            shown = functools.partial(self._shown, name, key, decode)
        unit = self._design.config.patch * self._design.config.merge
        arrays, pieces = shown()
        views = [
            View(
                key + b"%d" % i,
                (array.shape[0] // unit, array.shape[1] // unit),
                functools.partial(_view_of, shown, i),
            )
            for i, array in enumerate(arrays)
        ]
        return Picture(self._text(pieces), views)

    def _shown(self, name: str, key: bytes, image: Callable[[], Image.Image]) -> Shown:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
                return self._kept[key]
        with blaming_image(name):
            shown = self._design.show(image())
        with self._lock:
            self._bytes += _bytes(shown) * (key not in self._kept)
            self._kept[key] = shown
            while self._bytes > _KEPT_BYTES:
                self._bytes -= _bytes(self._kept.popitem(last=False)[1])
        return shown

    def _text(self, pieces: Iterable[str | int]) -> str:
        def name(token: int) -> str:
            if (found := self._tokenizer.backend.id_to_token(token)) is None:
                raise ValueError(f"the tokenizer lacks the id {token}, which pictures need")
            return found

        return "".join(piece if isinstance(piece, str) else name(piece) for piece in pieces)


def _decoded(content: Callable[[], bytes]) -> Image.Image:
    return upright_rgb(Image.open(io.BytesIO(content()), formats=FORMATS))


def _view_of(shown: Callable[[], Shown], index: int) -> np.ndarray:
    return shown().views[index]


def _bytes(shown: Shown) -> int:
    return sum(view.nbytes for view in shown.views)


def _opened(name: str, source: Any) -> tuple[bytes | Image.Image, int]:
    """Returns a picture that is not yet decoded, and the number of its pixels."""
    data = source if isinstance(source, Image.Image) else _content(name, source)
    with blaming_image(name):
        header = Image.open(io.BytesIO(data), formats=FORMATS) if isinstance(data, bytes) else data
    if not 0 < header.width * header.height <= MOST_PIXELS:
        raise ValueError(
            f"{name} has {header.width} × {header.height} pixels, but the limit is {MOST_PIXELS:,}"
        )
    return data, header.width * header.height


def _content(name: str, source: Any) -> bytes:
    if isinstance(source, bytes):
        return source
    if isinstance(source, Path):
        with blaming_image(f"{name}, {source},"), source.open("rb") as file:
            if len(content := file.read(_LARGEST_FILE + 1)) > _LARGEST_FILE:
                raise ValueError(f"it is over the limit of {_LARGEST_FILE:,} bytes")
        return content
    if not isinstance(source, str):
        raise ValueError(f"{name} is of the type {type(source).__name__}, which is no picture")
    if not (start := _DATA_URL.match(source)):
        raise ValueError(
            f"{name} must be a data: URL in base64, since no address is fetched and no path in a "
            "request is opened"
        )
    try:
        return base64.b64decode(source[start.end() :] + "==")
    except (binascii.Error, ValueError):
        raise ValueError(f"{name} is not valid base64") from None
