"""Writes a model as a Hugging Face checkpoint."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from models.checkpoint import FORMAT_KEY, FORMAT_VERSION


def save(config: Mapping[str, Any], weights: Mapping[str, np.ndarray], folder: Path) -> None:
    """`config` is what config.json holds, and the weights have their names in the model."""
    prefix = "transformer." if config["model_type"].lower() == "gpt2" else "model."
    tensors = {
        name if name.startswith("lm_head.") else prefix + name: np.ascontiguousarray(weight)
        for name, weight in weights.items()
    }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    dtype = next(iter(weights.values())).dtype.name
    facts = {"tie_word_embeddings": "lm_head.weight" not in weights, FORMAT_KEY: FORMAT_VERSION}
    complete = {**config, **facts, "dtype": dtype, "torch_dtype": dtype}
    (folder / "config.json").write_text(json.dumps(complete, indent=2) + "\n")
