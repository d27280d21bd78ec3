"""Gemma 3. A picture is squeezed into one square, whose tokens see each other in every layer."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from PIL import Image

from models.files.json_config import Settings
from models.nn.layers import Init, LayerNorm, RMSNorm
from models.nn.linear import Linear
from models.text.pictures import PictureRules
from models.towers import design
from models.towers.design import Design, Shown, Weights
from models.towers.tower import Connector, TowerConfig, VisionTower

_VISION = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
_VISION |= {"num_attention_heads": 12, "image_size": 224, "patch_size": 16}
_PROCESSING = {"resample": 2, "image_mean": 0.5, "image_std": 0.5}
_RENAMES = {
    "multi_modal_projector.mm_soft_emb_norm": "connector.pooled_norm",
    "multi_modal_projector.mm_input_projection_weight": "connector.projection.weight",
}


class _Averaging(Connector):
    def __init__(self, config: TowerConfig, width: int, init: Init) -> None:
        stack = config.stack
        self.norm = LayerNorm(stack.width, stack.eps, init)
        self.pooled_norm = RMSNorm(stack.width, stack.eps, Init(jnp.float32, nnx.Rngs()))
        self.projection = Linear(stack.width, width, init, transposed=False)

    def __call__(self, x: jax.Array, taps: list[jax.Array]) -> list[jax.Array]:
        return [self.projection(self.pooled_norm(self.norm(x).mean(axis=1)))]


def gemma3(whole: Settings, processing: Settings, width: int) -> Design:
    processing = processing.with_defaults(_PROCESSING)
    processing.refuse("do_pan_and_scan")
    vision = whole.section("vision_config").with_defaults(_VISION)
    size = vision.positive("image_size", int)
    processing.section("size").require(height=size, width=size)
    tokens = whole.positive("mm_tokens_per_image", int, 256)
    side = size // vision.positive("patch_size", int)
    if math.isqrt(tokens) ** 2 != tokens or side % math.isqrt(tokens):
        raise whole.error(f"{tokens} tokens cannot share {side} × {side} patches evenly")
    config = design.siglip(vision, processing, side // math.isqrt(tokens))
    opening, token, closing = (
        whole.get(f"{name}_token_index", int, whole.get(f"{name}_token_id", int, default))
        for name, default in {"boi": 255_999, "image": 262_144, "eoi": 256_000}.items()
    )
    resized = design.resizer(processing)
    kept = side * config.patch

    def show(image: Image.Image) -> Shown:
        view = np.asarray(resized(image, size, size))[:kept, :kept]
        return Shown([view], ["\n\n", opening, token, closing, "\n\n"])

    return Design(
        config,
        lambda init: VisionTower(config, _Averaging(config, width, init), init),
        show,
        token,
        opening,
        PictureRules(tokens, tokens, bidirectional="all"),
        r"vision_tower\.(?!(vision_model\.)?head\.)|multi_modal_projector\.",
        design.SIGLIP_RENAMES | _RENAMES,
        _convert,
    )


def _convert(weights: Weights) -> None:
    design.flatten_patches(weights)
    scale = "connector.pooled_norm.weight"
    weights[scale] = weights[scale].astype(np.float32) + 1
