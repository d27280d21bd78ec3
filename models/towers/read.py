"""Opens the vision tower of a multimodal checkpoint."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
from flax import nnx
from jax.typing import DTypeLike

from models.checkpoint.read import named_parameters, stored_tensors
from models.files import hub
from models.files.json_config import Settings
from models.files.tensors import FLOATS
from models.nn.layers import Init
from models.text.families import family_of
from models.text.families.family import renamed
from models.towers import gemma3, gemma4, qwen, smolvlm
from models.towers.design import Design, Weights
from models.towers.tower import VisionTower

BOUNDS = "_min", "_max"  # The names of the bounds on a clipped layer's values end so.

# Each takes config.json, the image processor's config, and the language model's width.
_DESIGNS: dict[str, Callable[[Settings, Settings, int], Design]] = {
    "idefics3": smolvlm.smolvlm,
    "smolvlm": smolvlm.smolvlm,
    "gemma3": gemma3.gemma3,
    "gemma4": gemma4.gemma4,
    "qwen3_5": qwen.qwen3_5,
    "qwen3_5_moe": qwen.qwen3_5,
    "qwen3_vl": qwen.qwen3_vl,
    "qwen3_vl_moe": qwen.qwen3_vl,
}


class Vision(NamedTuple):
    design: Design
    tower: VisionTower


def read_vision(source: hub.Source, dtype: DTypeLike) -> Vision:
    """Returns a checkpoint's tower, or raises why it has none."""
    design = read_design(source)
    weights = read_weights(source, design)
    return Vision(design, jax.device_put(built(design, weights, dtype)))


def read_design(source: hub.Source) -> Design:
    whole = Settings.read(hub.config_file(source))
    kind = whole.get("model_type", str).lower()
    if kind not in _DESIGNS or not whole.values.get("vision_config"):
        raise ValueError(f"no vision tower is read from this {kind} checkpoint")
    folder = hub.folder(source, weights=False, processor=True)
    family = family_of(whole)
    width = family.config(family.text_part(whole)).width
    return _DESIGNS[kind](whole, _processing(folder), width)


def read_weights(source: hub.Source, design: Design) -> Weights:
    """Returns a tower's tensors, in their stored names and layouts."""
    weights = {}
    for tensor in stored_tensors(hub.folder(source), Settings.read(hub.config_file(source))):
        if not re.match(design.stored, tensor.name.removeprefix("model.")):
            continue
        if tensor.dtype not in FLOATS:
            raise ValueError(f"its tower is quantized: {tensor.name} is {tensor.dtype}")
        weights[tensor.name] = tensor.read(is_bound=tensor.name.endswith(BOUNDS))
    return weights


def built(design: Design, stored: Weights, dtype: DTypeLike) -> VisionTower:
    """Makes a tower from the result of `read_weights`, which may be traced."""

    def own_name(name: str) -> str:
        parts = renamed(name.removeprefix("model."), design.renames).split(".")
        return ".".join(filter(None, parts))

    weights = {own_name(name): w for name, w in stored.items()}
    try:
        design.convert(weights)
    except KeyError as error:
        raise ValueError(f"its tower has no {error.args[0]}") from None
    tower = nnx.eval_shape(lambda: design.build(Init(dtype, nnx.Rngs(0))))
    parameters = named_parameters(tower)
    if odd := parameters.keys() ^ weights.keys():
        raise ValueError(f"its tower's tensors do not match config.json, such as {min(odd)}")
    for name, parameter in parameters.items():
        if (w := weights.pop(name)).shape != parameter.shape:
            raise ValueError(f"its tower's {name} has the shape {w.shape}, not {parameter.shape}")
        parameter.set_value(w.astype(parameter.dtype))
    return tower


def _processing(folder: Path) -> Settings:
    """Returns the image processor's config, which transformers 5 keeps inside the processor's."""
    inner = Settings.read(folder / hub.PROCESSOR, optional=True).section("image_processor")
    return inner if inner.values else Settings.read(folder / hub.PREPROCESSOR)
