"""The chat on which the tiny multimodal checkpoints are compared with transformers."""

import base64
import io
from pathlib import Path

import numpy as np
from PIL import Image

TOWERS = Path(__file__).parent / "fixtures" / "towers"


def picture(width, height, seed=0):
    return Image.fromarray(
        np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype="u1")
    )


def data_url(image, **options):
    """The URL of an image as a PNG, or of any bytes."""
    if not isinstance(image, bytes):
        image.save(file := io.BytesIO(), "png", **options)
        image = file.getvalue()
    return "data:image/png;base64," + base64.b64encode(image).decode()


def user(*parts):
    content = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x}
        for x in parts
    ]
    return {"role": "user", "content": content}


def chat():
    return [
        user("a bad cafe faded " * 2, picture(45, 23), "add"),
        {"role": "assistant", "content": [{"type": "text", "text": "a bee"}]},
        user(picture(9, 30, 1), picture(5, 5, 2), "feed a cab"),
    ]


def answered_chat():
    return [*chat(), {"role": "assistant", "content": [{"type": "text", "text": "a deaf bee"}]}]


def digest(gradient):
    """Its norm, and its product with a fixed vector, which a wrong layout would change."""
    values = np.ravel(gradient)
    return np.float32([np.linalg.norm(values), values @ np.cos(np.arange(len(values)) ** 2)])
