"""Gemma 4. A picture keeps its proportions, and is scaled to fill a budget of tokens."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

import pallas_kernels as pk
from models.files.json_config import Settings
from models.nn.layers import Init
from models.nn.linear import Linear, linears
from models.text.families import gemma
from models.text.pictures import PictureRules
from models.text.rope import RopeConfig
from models.towers import design
from models.towers.design import Design, Shown, Weights
from models.towers.tower import Connector, TowerConfig, VisionTower

_VISION = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16}
_VISION |= {"num_attention_heads": 12}
_RENAMES = {
    **dict.fromkeys(("vision_tower", "encoder", "linear"), ""),
    **gemma.RENAMES,
    "patch_embedder.input_proj": "patches",
    "patch_embedder.position_embedding_table": "positions.weight",
    "std_bias": "connector.mean",
    "std_scale": "connector.gain",
    "embed_vision.embedding_projection": "connector.projection",
}


class _Clipped(Linear):
    """A linear layer whose inputs and results are kept within stored bounds."""

    is_fusable = False

    def __init__(self, inputs: int, outputs: int, init: Init) -> None:
        super().__init__(inputs, outputs, init)
        self.input_min, self.input_max, self.output_min, self.output_max = (
            init.normal() for _ in range(4)
        )

    def _base(self, x: jax.Array, activation: Any, residual: Any, **options: Any) -> jax.Array:
        y = super()._base(x.clip(self.input_min[...], self.input_max[...]), None, None, **options)
        return self.finished(
            y.clip(self.output_min[...], self.output_max[...]), activation, residual
        )


class _Averaging(Connector):
    def __init__(self, config: TowerConfig, width: int, standardizes: bool, init: Init) -> None:
        own = config.stack.width
        self.mean, self.gain = (init.normal(own) if standardizes else None for _ in range(2))
        self.projection = Linear(own, width, init)
        self.eps = config.stack.eps

    def __call__(self, x: jax.Array, taps: list[jax.Array]) -> list[jax.Array]:
        pooled = x.mean(axis=1, dtype=jnp.float32) * math.sqrt(x.shape[2])  # It may exceed float16.
        if self.mean is not None and self.gain is not None:
            mean, gain = (each[None].astype(jnp.float32) for each in (self.mean, self.gain))
            pooled = (pooled - mean) * gain
        return [self.projection(pk.rms_norm(pooled, None, self.eps).astype(x.dtype))]


def _tower_config(vision: Settings, processing: Settings) -> TowerConfig:
    activation = {"hidden_act": vision.values.get("hidden_activation")}
    eps = vision.positive("rms_norm_eps", float, 1e-6)
    head_dim = vision.positive("head_dim", int, 64)
    if head_dim % 4:
        raise vision.error(f"head_dim must be a multiple of 4, not {head_dim}")
    rope = RopeConfig(
        head_dim, vision.section("rope_parameters").positive("rope_theta", float, 100)
    )
    stack = design.stack_of(
        vision.with_defaults(activation),
        2 * vision.positive("position_embedding_size", int, 10_240),
        eps,
        **{"rope": rope, "scale": 1.0, "qk_norm": "head", "qk_norm_eps": eps, "value_norm": True},
    )
    first: Any = stack.layers[0]
    vision.require(num_key_value_heads=first.mixer.heads)
    mixer = dataclasses.replace(first.mixer, head_dim=head_dim)
    layer = dataclasses.replace(first, mixer=mixer, norms="both")
    stack = dataclasses.replace(stack, layers=(layer,) * len(stack.layers))
    patch = vision.positive("patch_size", int, 16)
    merge = vision.positive("pooling_kernel_size", int, 3)
    processing.require(patch_size=patch, pooling_kernel_size=merge)
    gains, biases = design.normalization(processing)  # The tower maps 0 to 1 onto -1 to 1.
    return TowerConfig(
        stack, patch, merge, "sum", tuple(2 * x for x in gains), tuple(2 * x - 1 for x in biases)
    )


def gemma4(whole: Settings, processing: Settings, width: int) -> Design:
    processing = processing.with_defaults({"do_normalize": False})
    vision = whole.section("vision_config").with_defaults(_VISION)
    config = _tower_config(vision, processing)
    budget = processing.positive("max_soft_tokens", int, 280)
    if budget not in (70, 140, 280, 560, 1120):
        raise processing.error(f"max_soft_tokens must be 70, 140, 280, 560 or 1120, not {budget}")
    if 2 * budget * config.merge > config.stack.vocabulary:
        raise vision.error(f"position_embedding_size is too small for {budget} tokens in a row")
    opening, token, closing = (
        whole.get(f"{name}_token_id", int, default)
        for name, default in {"boi": 255_999, "image": 258_880, "eoi": 258_882}.items()
    )
    resized = design.resizer(processing)
    unit = config.patch * config.merge

    def show(image: Image.Image) -> Shown:
        factor = math.sqrt(budget * unit**2 / (image.height * image.width))
        height, width = (min(max(int(factor * x / unit), 1), budget) for x in image.size[::-1])
        view = np.asarray(resized(image, height * unit, width * unit))
        return Shown([view], [opening, token, closing])

    def build(init: Init) -> VisionTower:
        connector = _Averaging(config, width, vision.get("standardize", bool, False), init)
        tower = VisionTower(config, connector, init)
        for layer in tower.layers if vision.get("use_clipped_linears", bool, False) else ():
            for name, plain in linears(layer).items():
                owner, own = name.split(".")
                setattr(getattr(layer, owner), own, _Clipped(plain.inputs, plain.outputs, init))
        return tower

    text = whole.section("text_config")
    sees_ahead = text.get("use_bidirectional_attention", str, "") == "vision"
    filler = text.get("pad_token_id", int, 0)
    return Design(
        config,
        build,
        show,
        token,
        token,
        PictureRules(budget // 2, budget, "windows" if sees_ahead else None, filler=filler),
        r"vision_tower\.|embed_vision\.",
        _RENAMES,
        lambda weights: _convert(weights, config.stack.ropes[0].size),
    )


def _convert(weights: Weights, head_dim: int) -> None:
    """Reorders the heads of q and k for our RoPE, which pairs the halves and takes rows first.

    As stored, a head's first half turns with the column and its second with the row, and each half
    has its pairs within itself.
    """
    table = weights["positions.weight"]
    weights["positions.weight"] = table.reshape(-1, table.shape[-1])
    for name, w in weights.items():
        if name.endswith(("q_proj.weight", "k_proj.weight", "q_norm.weight", "k_norm.weight")):
            quarters = w.reshape(-1, 4, head_dim // 4, *w.shape[1:])
            weights[name] = quarters[:, [2, 0, 3, 1]].reshape(w.shape)
