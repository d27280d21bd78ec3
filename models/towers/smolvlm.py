"""SmolVLM and Idefics3. A picture becomes square tiles, and one more view shows all of it."""

import math

import jax
import numpy as np
from PIL import Image

from models.files.json_config import Settings
from models.nn.layers import Init, LayerNorm
from models.nn.linear import Linear
from models.text.pictures import PictureRules
from models.towers import design
from models.towers.design import Design, Shown
from models.towers.tower import Connector, TowerConfig, VisionTower
from models.vision.preprocessing import MOST_PIXELS

_VISION = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12}
_VISION |= {"num_attention_heads": 16, "image_size": 224, "patch_size": 32}
_PROCESSING = {"resample": 1, "image_mean": 0.5, "image_std": 0.5}
_BORDER = "<fake_token_around_image>"


class _Concatenating(Connector):
    def __init__(self, config: TowerConfig, width: int, init: Init) -> None:
        self.norm = LayerNorm(config.stack.width, config.stack.eps, init)
        self.projection = Linear(config.merge**2 * config.stack.width, width, init)

    def __call__(self, x: jax.Array, taps: list[jax.Array]) -> list[jax.Array]:
        return [self.projection(self.norm(x).reshape(len(x), -1))]


def smolvlm(whole: Settings, processing: Settings, width: int) -> Design:
    processing = processing.with_defaults(_PROCESSING)
    vision = whole.section("vision_config").with_defaults(_VISION)
    config = design.siglip(vision, processing, whole.positive("scale_factor", int, 2))
    token = whole.get("image_token_id", int, 128_257)
    longest = min(processing.section("size").positive("longest_edge", int, 1456), MOST_PIXELS)
    tile = processing.section("max_image_size").positive("longest_edge", int, 364, MOST_PIXELS)
    splits = processing.get("do_image_splitting", bool, True)
    side, odd = divmod(tile // config.patch, config.merge)
    if odd or not side:
        raise processing.error(f"a tile of {tile} pixels has no whole number of tokens on a side")
    resized = design.resizer(processing)
    kept = tile // config.patch * config.patch

    def show(image: Image.Image) -> Shown:
        image = resized(image, *_with_longest_side(image, longest, 2))
        tiles = []
        pieces: list[str | int] = []
        if splits:
            image = resized(image, *_with_longest_side(image, -(-longest // tile) * tile, tile))
        if splits and max(image.size) > tile:
            pixels = np.asarray(image)
            for row, band in enumerate(np.split(pixels, image.height // tile), 1):
                for column, view in enumerate(np.split(band, image.width // tile, axis=1), 1):
                    tiles.append(view)
                    pieces += [f"{_BORDER}<row_{row}_col_{column}>", token]
                pieces.append("\n")
            pieces.append("\n")
        views = [*tiles, np.asarray(resized(image, tile, tile))]
        pieces += [f"{_BORDER}<global-img>", token, _BORDER]
        return Shown([view[:kept, :kept] for view in views], pieces)

    return Design(
        config,
        lambda init: VisionTower(config, _Concatenating(config, width, init), init),
        show,
        token,
        token,
        PictureRules(side**2, side**2),
        r"vision_model\.|connector\.",
        design.SIGLIP_RENAMES | {"modality_projection.proj": "projection"},
        design.flatten_patches,
    )


def _with_longest_side(image: Image.Image, longest: int, multiple: int) -> tuple[int, int]:
    """Returns a height and a width in about the picture's proportions, the shorter rounded up."""
    ratio = image.width / image.height
    shorter = int(longest / ratio if ratio >= 1 else longest * ratio)
    shorter = max(math.ceil(shorter / multiple) * multiple, multiple if multiple > 2 else 1)
    return (shorter, longest) if ratio >= 1 else (longest, shorter)
