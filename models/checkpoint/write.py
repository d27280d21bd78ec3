"""Writes a model as a Hugging Face checkpoint."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from models.checkpoint.read import FORMAT_KEY, FORMAT_VERSION, Checkpoint
from models.nn.linear import linears
from models.quantization.formats import CompressedTensors
from models.quantization.scheme import Scheme


def stored_name(config: Mapping[str, Any], name: str) -> str:
    prefix = "transformer." if config["model_type"].lower() == "gpt2" else "model."
    return name if name.startswith("lm_head.") else prefix + name


def save(config: Mapping[str, Any], weights: Mapping[str, np.ndarray], folder: Path) -> None:
    """`config` is what config.json holds, and the weights have their names in the model."""
    tensors = {stored_name(config, name): np.ascontiguousarray(w) for name, w in weights.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    dtype = next(iter(weights.values())).dtype.name
    facts = {"tie_word_embeddings": "lm_head.weight" not in weights, FORMAT_KEY: FORMAT_VERSION}
    complete = {**config, **facts, "dtype": dtype, "torch_dtype": dtype}
    (folder / "config.json").write_text(json.dumps(complete, indent=2) + "\n")


def save_quantized(checkpoint: Checkpoint, scheme: Scheme, folder: Path) -> None:
    """Writes the model's quantized layers, and the checkpoint's other tensors as they were."""
    packing, layers = CompressedTensors.of(scheme), linears(checkpoint.model)
    replaced = {f"{name}.weight" for name in layers}
    weights = {name: t.read() for name, t in checkpoint.stored.items() if name not in replaced}
    for name, layer in layers.items():
        weights |= {f"{name}.{part}": each for part, each in packing.encode(layer.matrix).items()}
    save({**checkpoint.settings.values, "quantization_config": packing.config()}, weights, folder)
