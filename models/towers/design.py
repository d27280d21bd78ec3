"""What a family says about its pictures, and the parts that families share."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from models.files.json_config import Settings
from models.nn.layers import ACTIVATIONS, MAX_LAYERS, Init
from models.nn.mlp import MLPSpec
from models.text.config import DecoderConfig, LayerSpec
from models.text.mixers.attention import AttentionSpec
from models.text.pictures import PictureRules
from models.towers.tower import TowerConfig, VisionTower
from models.vision.preprocessing import channel_statistics, resampling

type Weights = dict[str, Any]  # Arrays of NumPy or, in training, of JAX.


class Shown(NamedTuple):
    """One picture as the model gets it. A *view* is the whole of it or a tile, resized."""

    views: list[np.ndarray]  # Each is bytes [height, width, 3].
    # The text that stands for it, as strings and token ids. Each view is one `Design.token`.
    pieces: list[str | int]


@dataclasses.dataclass(frozen=True)
class Design:
    config: TowerConfig
    build: Callable[[Init], VisionTower]
    show: Callable[[Image.Image], Shown]
    token: int  # A view's embeddings take the places of a run of this token.
    template_token: int  # The chat template writes this for a picture.
    rules: PictureRules
    stored: str  # A pattern for the start of its tensors' names.
    renames: Mapping[str, str]  # As in `Family`. A part that becomes "" is dropped.
    convert: Callable[[Weights], None]  # Brings renamed tensors into the tower's layouts.


SIGLIP_RENAMES = {
    **dict.fromkeys(("vision_tower", "vision_model", "encoder", "self_attn"), ""),
    "embeddings.patch_embedding": "patches",
    "embeddings.position_embedding": "positions",
    "layer_norm1": "attention_norm",
    "layer_norm2": "mlp_norm",
    "out_proj": "o_proj",
    "mlp.fc1": "up_proj",
    "mlp.fc2": "down_proj",
    "post_layernorm": "connector.norm",
}


def stack_of(vision: Settings, positions: int, eps: float, **attention: Any) -> DecoderConfig:
    """Returns the layers that a `vision_config` with SigLIP's keys describes."""
    width = vision.positive("hidden_size", int)
    heads = vision.positive("num_attention_heads", int)
    if width % heads:
        raise vision.error(f"hidden_size {width} is no multiple of {heads} heads")
    vision.require(num_channels=3)
    activation = vision.choice("hidden_act", ACTIVATIONS, "gelu_pytorch_tanh")
    mlp = MLPSpec(vision.positive("intermediate_size", int), activation)
    layer = LayerSpec(AttentionSpec(heads, heads, width // heads, **attention), mlp)
    count = vision.positive("num_hidden_layers", int, most=MAX_LAYERS)
    return DecoderConfig(positions, 0, width, (layer,) * count, eps=eps)


def siglip(vision: Settings, processing: Settings, merge: int) -> TowerConfig:
    patch = vision.positive("patch_size", int)
    side = vision.positive("image_size", int) // patch
    stack = stack_of(vision, side**2, vision.positive("layer_norm_eps", float, 1e-6))
    return TowerConfig(stack, patch, merge, "nearest", *normalization(processing))


def normalization(processing: Settings) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Returns the gain and the bias of each channel."""
    scale, mean, std = channel_statistics(processing, 3)
    return tuple(np.divide(scale, std).tolist()), tuple((-np.divide(mean, std)).tolist())


def resizer(processing: Settings) -> Callable[[Image.Image, int, int], Image.Image]:
    """Returns a function that gives a picture a height and a width, with the config's filter."""
    processing.require(do_resize=True)
    method = resampling(processing)
    return lambda image, height, width: image.resize((width, height), method)


def flatten_patches(weights: Weights) -> None:
    """Turns the convolution `[width, 3, patch, patch]` into a matmul on a patch's pixels."""
    kernel = weights["patches.weight"]
    weights["patches.weight"] = kernel.transpose(0, 2, 3, 1).reshape(len(kernel), -1)
