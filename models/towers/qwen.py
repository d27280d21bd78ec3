"""Qwen3.5 and Qwen3-VL. A picture keeps its size, and its tokens have positions on three axes."""

import dataclasses
import functools
import math

import jax
import numpy as np
from flax import nnx
from PIL import Image

from models.files.json_config import Settings
from models.nn.layers import Init, LayerNorm
from models.nn.linear import Linear
from models.text.pictures import PictureRules
from models.text.rope import RopeConfig
from models.towers import design
from models.towers.design import Design, Shown, Weights
from models.towers.tower import Connector, TowerConfig, VisionTower
from models.vision.preprocessing import CLIP_STATISTICS

_EPS = 1e-6
_LONGEST_RATIO = 200  # Of a picture's sides.
_MOST_TOKENS = 2**14
_RENAMES = {
    **dict.fromkeys(("visual", "attn"), ""),
    "patch_embed.proj": "patches",
    "pos_embed": "positions",
    "blocks": "layers",
    "norm1": "attention_norm",
    "norm2": "mlp_norm",
    "attn.proj": "o_proj",
    "mlp.linear_fc1": "up_proj",
    "mlp.linear_fc2": "down_proj",
    "merger": "connector.last",
    "deepstack_merger_list": "connector.tapped",
}


class _Merger(nnx.Module):
    def __init__(self, config: TowerConfig, width: int, norms_joined: bool, init: Init) -> None:
        joined = config.merge**2 * config.stack.width
        self.norm = LayerNorm(joined if norms_joined else config.stack.width, _EPS, init)
        self.linear_fc1 = Linear(joined, joined, init, bias=True)
        self.linear_fc2 = Linear(joined, width, init, bias=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        rows = self.norm(x.reshape(-1, self.norm.weight.size)).reshape(len(x), -1)
        return self.linear_fc2(self.linear_fc1(rows, "gelu_exact"))


class _Mergers(Connector):
    def __init__(self, config: TowerConfig, width: int, init: Init) -> None:
        self.last = _Merger(config, width, False, init)
        self.tapped = nnx.List(_Merger(config, width, True, init) for _ in config.taps)

    def __call__(self, x: jax.Array, taps: list[jax.Array]) -> list[jax.Array]:
        return [self.last(x), *(merge(tap) for merge, tap in zip(self.tapped, taps, strict=True))]


def _tower_config(vision: Settings, processing: Settings, has_taps: bool) -> TowerConfig:
    usual = {"hidden_size": 1152, "intermediate_size": 4304}
    usual["num_hidden_layers"] = vision.positive("depth", int, 27)
    usual["num_attention_heads"] = vision.positive("num_heads", int, 16)
    vision = vision.with_defaults(usual)
    head_dim = vision.positive("hidden_size", int) // usual["num_attention_heads"]
    theta = vision.section("rope_parameters").positive("rope_theta", float, 10_000)
    positions = vision.positive("num_position_embeddings", int, 2304)
    if head_dim % 4 or math.isqrt(positions) ** 2 != positions:
        raise vision.error("it needs heads of a multiple of 4, and a square number of positions")
    stack = design.stack_of(vision, positions, _EPS, rope=RopeConfig(head_dim, theta))
    patch = vision.positive("patch_size", int, 16)
    merge = vision.positive("spatial_merge_size", int, 2)
    processing.require(patch_size=patch, merge_size=merge)
    config = TowerConfig(stack, patch, merge, "bilinear", *design.normalization(processing))
    layers = vision.get("deepstack_visual_indexes", list, [8, 16, 24]) if has_taps else []
    if layers != [i for i in range(len(stack.layers)) if i in layers]:
        raise vision.error(f"deepstack_visual_indexes must be layers in order, not {layers}")
    return dataclasses.replace(config, taps=tuple(i + 1 for i in layers))


def _qwen(is_3_5: bool, whole: Settings, processing: Settings, width: int) -> Design:
    processing = processing.with_defaults(CLIP_STATISTICS)
    config = _tower_config(whole.section("vision_config"), processing, has_taps=not is_3_5)
    unit = config.patch * config.merge
    size = processing.section("size")
    least = processing.positive("min_pixels", int, size.get("shortest_edge", int, 56**2))
    most = processing.positive(
        "max_pixels", int, size.get("longest_edge", int, 1280 * 28**2), _MOST_TOKENS * unit**2
    )
    token = whole.get("image_token_id", int, 248_056 if is_3_5 else 151_655)
    resized = design.resizer(processing)

    def show(image: Image.Image) -> Shown:
        sides = image.height, image.width
        if max(sides) > _LONGEST_RATIO * min(sides):
            raise ValueError(f"one of its sides is more than {_LONGEST_RATIO} times the other")
        grid = [round(x / unit) for x in sides]
        if math.prod(grid) * unit**2 > most:
            grid = [max(int(x / math.sqrt(math.prod(sides) / most) / unit), 1) for x in sides]
        elif math.prod(grid) * unit**2 < least:
            grid = [math.ceil(x * math.sqrt(least / math.prod(sides)) / unit) for x in sides]
        return Shown([np.asarray(resized(image, grid[0] * unit, grid[1] * unit))], [token])

    text = whole.section("text_config")
    rope = text.section("rope_scaling" if text.values.get("rope_scaling") else "rope_parameters")
    _, rows, columns = rope.sizes("mrope_section", [11, 11, 10] if is_3_5 else [24, 20, 20], 3)
    # Rounding a side up can take a picture past `most`, if that is near the least or very small.
    least_tokens = math.ceil(least / unit**2)
    rounded_up = least_tokens + 2 * math.isqrt(_LONGEST_RATIO * max(least_tokens, 1)) + 3
    largest = max(most // unit**2, rounded_up, math.isqrt(_LONGEST_RATIO * most) // unit)
    return Design(
        config,
        lambda init: VisionTower(config, _Mergers(config, width, init), init),
        show,
        token,
        token,
        PictureRules(1, largest, rope_pairs=(rows, columns)),
        r"visual\.",
        _RENAMES,
        _convert,
    )


qwen3_5 = functools.partial(_qwen, True)
qwen3_vl = functools.partial(_qwen, False)


def _convert(weights: Weights) -> None:
    # The convolution spans two frames, and a picture is both of them.
    weights["patches.weight"] = weights["patches.weight"].astype(np.float32).sum(axis=2)
    design.flatten_patches(weights)
    for name in [name for name in weights if ".qkv." in name]:
        joined = weights.pop(name)
        for letter, part in zip("qkv", joined.reshape(3, -1, *joined.shape[1:]), strict=True):
            weights[name.replace("qkv", f"{letter}_proj")] = part
