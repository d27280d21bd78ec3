"""The scales that a checkpoint gives the keys and values of an fp8 cache."""

import dataclasses
import math
import re
from collections.abc import Mapping

import numpy as np

from models.files.tensors import StoredTensor
from models.text.config import DecoderConfig
from models.text.mixers.attention import AttentionSpec

# These are all that describe attention's inputs. Only the scales of keys and values are used.
TENSOR = re.compile(r".*\.((k|v|kv|q|prob)_(scale|zero_point)|[qkv]_proj\.output_scale)")
_SCALE = re.compile(r"\w+\.(\d+)\..*\.(k|v|kv)_(?:proj\.output_)?scale")


def applied(config: DecoderConfig, stored: Mapping[str, StoredTensor]) -> DecoderConfig:
    """Returns the config with each layer's scales.

    Each is raised to a power of two, which scales exactly and costs a floating format no precision.
    """
    found: dict[tuple[int, str], float] = {}
    for name, tensor in stored.items():
        if match := _SCALE.fullmatch(name):
            if not (largest := float(tensor.read().astype(np.float32).max(initial=0))) > 0:
                raise ValueError(f"{tensor.file}: {tensor.name} must be positive")
            found |= {
                (int(match[1]), kind): 2.0 ** math.ceil(math.log2(largest)) for kind in match[2]
            }
    layers = list(config.layers)
    for i, layer in enumerate(layers):
        if found and isinstance(layer.mixer, AttentionSpec):
            source = i if layer.mixer.shared_with is None else layer.mixer.shared_with
            scales = found.get((source, "k"), 1.0), found.get((source, "v"), 1.0)
            mixer = dataclasses.replace(layer.mixer, cache_scales=scales)
            layers[i] = dataclasses.replace(layer, mixer=mixer)
    return dataclasses.replace(config, layers=tuple(layers))


def tensors(mixers: Mapping[str, AttentionSpec]) -> dict[str, np.ndarray]:
    """Returns the tensors that store the scales of these named layers."""
    return {
        f"{name}.{kind}_scale": np.array([scale], np.float32)
        for name, spec in mixers.items()
        if spec.cache_scales and spec.shared_with is None
        for kind, scale in zip("kv", spec.cache_scales, strict=True)
    }
