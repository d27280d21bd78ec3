"""Writes a model as a Hugging Face checkpoint."""

import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from models.checkpoint.read import FORMAT_KEY, FORMAT_VERSION, Checkpoint, named_parameters
from models.files import hub
from models.files.json_config import Settings
from models.files.new_folder import new_folder
from models.files.tensors import write_tensors
from models.nn.linear import linears
from models.quantization.config import CONFIG_KEYS
from models.quantization.formats import CompressedTensors
from models.quantization.scheme import Scheme
from models.text.base import LanguageModel
from models.text.families import family_of
from models.text.gpt2 import GPT

_EMBEDDING = re.compile(r"(embed_tokens|wte)\.weight")


def save(model: LanguageModel, folder: str | os.PathLike[str]) -> None:
    """Writes a language model from `models.load`, with its present weights and its tokenizer.

    `models.load` and transformers open the result. Quantized layers are stored in the
    compressed-tensors format. The folder must be new or empty, and appears whole or not at all.
    """
    if not isinstance(model, LanguageModel) or model.origin is None:
        raise TypeError(f"save takes a language model from load, not this {type(model).__name__}")
    layers, packing = linears(model), _packing(model)
    config = {k: v for k, v in model.origin.config.items() if k not in CONFIG_KEYS}
    weights = {name: p.get_value() for name, p in named_parameters(model).items()}
    if isinstance(model, GPT) and not packing:  # `load` has transposed them.
        weights |= {f"{name}.weight": y.matrix.T for name, y in layers.items() if y.transposed}
    if packing:
        config["quantization_config"] = packing.config()
        for name in layers:
            w = weights.pop(f"{name}.weight")
            parts = packing.encode(w) | {"weight_scale": w.scales.T}  # The scales as they are.
            weights |= {f"{name}.{part}": each for part, each in parts.items()}
    with new_folder(folder, "save the model in another folder") as partial:
        write(config, weights, partial)
        copy_tokenizer(model.origin.folders, partial)


def copy_tokenizer(sources: Sequence[Path], folder: Path) -> None:
    """A tokenizer's files belong together, so they all come from the first folder that has one."""
    for names in hub.TOKENIZER, [hub.GENERATION]:
        for source in [each for each in sources if (each / names[0]).exists()][:1]:
            for name in (name for name in names if (source / name).exists()):
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(source / name, folder / name)


def _packing(model: LanguageModel) -> CompressedTensors | None:
    """The format that holds all of the model's linear layers, or None if they are dense."""
    formats = set[CompressedTensors | None]()
    for name, layer in linears(model).items():
        if layer.lora_A is not None:
            raise ValueError(f"cannot save {name}: an adapter cannot join quantized weights")
        if layer.order is not None:
            raise ValueError(f"cannot save {name}: its quantized inputs are reordered (desc_act)")
        w = layer.matrix
        formats.add(
            CompressedTensors(w.bits, w.group_size, w.zero_points is None, packed=w.bits != "fp8")
            if layer.is_quantized
            else None
        )
    if len(formats) > 1:
        raise ValueError("cannot save a model whose linear layers are not all quantized alike")
    return formats.pop()


def write(config: Mapping[str, Any], weights: Mapping[str, np.ndarray], folder: Path) -> None:
    """`config` is what config.json holds, and the weights are as in the model."""
    family = family_of(Settings(config, "config.json"))
    dtype = next(w for name, w in weights.items() if _EMBEDDING.search(name)).dtype.name
    tensors = {
        family.stored_name(name): (w - offset).astype(dtype)
        if (offset := family.offset(name))
        else w
        for name, w in weights.items()
    }
    write_tensors(folder / "model.safetensors", tensors)
    facts = {"tie_word_embeddings": "lm_head.weight" not in weights, FORMAT_KEY: FORMAT_VERSION}
    complete = {**config, **facts, "dtype": dtype, "torch_dtype": dtype}
    complete.pop("transformers_weights", None)
    (folder / "config.json").write_text(json.dumps(complete, indent=2) + "\n")


def save_quantized(checkpoint: Checkpoint, scheme: Scheme, folder: Path) -> None:
    """Writes the model's quantized layers, and the checkpoint's other tensors as they were."""
    packing, layers = CompressedTensors.of(scheme), linears(checkpoint.model)
    replaced = {f"{name}.weight" for name in layers}
    weights = {name: checkpoint.tensor(name) for name in checkpoint.stored if name not in replaced}
    for name, layer in layers.items():
        weights |= {f"{name}.{part}": each for part, each in packing.encode(layer.matrix).items()}
    write({**checkpoint.settings.values, "quantization_config": packing.config()}, weights, folder)
