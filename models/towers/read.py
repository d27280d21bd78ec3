"""Opens the vision tower of a multimodal checkpoint."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
from flax import nnx

from models.checkpoint.read import named_parameters
from models.files import hub
from models.files.json_config import Settings
from models.files.tensors import FLOATS, list_tensors
from models.nn.layers import Init
from models.text.base import LanguageModel
from models.text.families.family import renamed
from models.towers import gemma3, gemma4, qwen, smolvlm
from models.towers.design import Design, Weights
from models.towers.tower import VisionTower

# Each takes config.json, the image processor's config, and the language model's width.
_DESIGNS: dict[str, Callable[[Settings, Settings, int], Design]] = {
    "idefics3": smolvlm.smolvlm,
    "smolvlm": smolvlm.smolvlm,
    "gemma3": gemma3.gemma3,
    "gemma4": gemma4.gemma4,
    "qwen3_5": qwen.qwen3_5,
    "qwen3_5_moe": qwen.qwen3_5,
    "qwen3_vl": qwen.qwen3_vl,
}


class Vision(NamedTuple):
    design: Design
    tower: VisionTower


def read_vision(source: hub.Source, model: LanguageModel) -> Vision:
    """Returns the tower of the checkpoint that the model came from, or raises why it has none."""
    whole = Settings.read(hub.config_file(source))
    kind = whole.get("model_type", str).lower()
    if kind not in _DESIGNS or not whole.values.get("vision_config"):
        raise ValueError(f"no vision tower is read from this {kind} checkpoint")
    folder = hub.folder(source, processor=True)
    design = _DESIGNS[kind](whole, _processing(folder), model.config.width)
    tower = nnx.eval_shape(lambda: design.build(Init(model.dtype, nnx.Rngs(0))))
    weights = _weights(folder, whole, design)
    parameters = named_parameters(tower)
    if odd := parameters.keys() ^ weights.keys():
        raise ValueError(f"its tower's tensors do not match config.json, such as {min(odd)}")
    for name, parameter in parameters.items():
        if (w := weights.pop(name)).shape != parameter.shape:
            raise ValueError(f"its tower's {name} has the shape {w.shape}, not {parameter.shape}")
        parameter.set_value(jax.device_put(w.astype(parameter.dtype)))
    return Vision(design, tower)


def _processing(folder: Path) -> Settings:
    """Returns the image processor's config, which transformers 5 keeps inside the processor's."""
    inner = Settings.read(folder / hub.PROCESSOR, optional=True).section("image_processor")
    return inner if inner.values else Settings.read(folder / hub.PREPROCESSOR)


def _weights(folder: Path, whole: Settings, design: Design) -> Weights:
    weights = {}
    for tensor in list_tensors(folder, whole.get("transformers_weights", str, "")):
        if not re.match(design.stored, name := tensor.name.removeprefix("model.")):
            continue
        if tensor.dtype not in FLOATS:
            raise ValueError(f"its tower is quantized: {tensor.name} is {tensor.dtype}")
        own = ".".join(filter(None, renamed(name, design.renames).split(".")))
        weights[own] = tensor.read(is_bound=own.endswith(("_min", "_max")))
    try:
        design.convert(weights)
    except KeyError as error:
        raise ValueError(f"its tower has no {error.args[0]}") from None
    return weights
