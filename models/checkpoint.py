"""Builds a model from a Hugging Face checkpoint."""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from models import hub
from models.gpt import GPT, GPTConfig
from models.language import LanguageModel
from models.layers import Init
from models.llama import Llama
from models.llama_config import LlamaConfig
from models.settings import Settings
from models.tensors import StoredTensor, list_tensors

_ARCHITECTURES: dict[str, tuple[Any, Any]] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), (Llama, LlamaConfig)),
    "gpt2": (GPT, GPTConfig),
}
FORMAT_KEY, FORMAT_VERSION = "pallas_kernels_format", 1  # In the config.json that we write.
_DTYPES = ("bfloat16", "float16", "float32")
_PREFIX = re.compile(r"^(model|transformer)\.")
_BUFFER = re.compile(r"\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)$")  # Saved, but not weights.


def load(source: hub.Source, dtype: DTypeLike = "auto") -> LanguageModel:
    """Opens a Llama, Mistral, Qwen2, Qwen3 or GPT-2 checkpoint, from a hub id or a folder.

    `model(tokens[batch, seq])` gives float32 logits. Weights are read one at a time, and only
    from safetensors. A checkpoint that cannot be used raises ValueError or OSError.

    Args:
      dtype: "bfloat16", "float16" or "float32". "auto" is float32 on a CPU, else bfloat16.
    """
    return load_with_folder(source, dtype)[0]


def load_with_folder(source: hub.Source, dtype: DTypeLike) -> tuple[LanguageModel, Path]:
    dtype = resolve_dtype(dtype)
    settings = Settings.read(hub.config_file(source))
    model_class, config_class = settings.choice("model_type", _ARCHITECTURES)
    if (quantization := settings.section("quantization_config")).values:
        method = quantization.get("quant_method", str, "an unnamed method")
        raise settings.error(f"weights quantized with {method} are not supported")
    if (version := settings.get(FORMAT_KEY, int, FORMAT_VERSION)) != FORMAT_VERSION:
        raise settings.error(f"it has format {version}, but this release reads {FORMAT_VERSION}")
    config = config_class.parse(settings)

    folder = hub.folder(source)
    stored = {
        _PREFIX.sub("", t.name): t for t in list_tensors(folder) if not _BUFFER.search(t.name)
    }
    if "lm_head.weight" in stored:
        config = dataclasses.replace(config, tied=False)
    model = nnx.eval_shape(lambda: model_class(config, Init(dtype, nnx.Rngs(0))))
    parameters = named_parameters(model)
    _check(folder, stored, {name: p.shape for name, p in parameters.items()})

    # The largest go first, so that their passing copies come while memory is still empty.
    for name in sorted(stored, key=lambda name: -math.prod(stored[name].shape)):
        array = jax.device_put(stored[name].read().astype(dtype, copy=False))
        parameters[name].set_value(array.block_until_ready())
    return model, folder


def fresh(settings: Settings, init: Init) -> LanguageModel:
    """A model with new weights, from what a config.json holds."""
    model_class, config_class = settings.choice("model_type", _ARCHITECTURES)
    return model_class(config_class.parse(settings), init)


def named_parameters(model: nnx.Module) -> dict[str, nnx.Param]:
    nodes = nnx.iter_graph(model)
    return {".".join(map(str, path)): node for path, node in nodes if isinstance(node, nnx.Param)}


def resolve_dtype(dtype: DTypeLike) -> jnp.dtype:
    name = dtype.lower() if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name == "auto":
        name = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    if name not in _DTYPES:
        raise ValueError(f"dtype must be auto, {', '.join(_DTYPES)}, not {name!r}")
    return jnp.dtype(name)


def _check(
    folder: Path, stored: Mapping[str, StoredTensor], shapes: Mapping[str, tuple[int, ...]]
) -> None:
    def some(names: Iterable[str]) -> str:
        first, *others = sorted(names)
        return f"{first} and {len(others)} more" if others else first

    if missing := shapes.keys() - stored.keys():
        raise ValueError(f"{folder}: the weights lack {some(missing)}")
    if extra := stored.keys() - shapes.keys():
        raise ValueError(f"{folder}: config.json has no place for the tensor {some(extra)}")
    for name, tensor in stored.items():
        where = f"{tensor.file}: {tensor.name}"
        if tensor.shape != shapes[name]:
            raise ValueError(
                f"{where} has shape {tensor.shape}, but config.json needs {shapes[name]}"
            )
        if tensor.dtype not in ("BF16", "F16", "F32", "F64"):
            raise ValueError(f"{where} is stored as {tensor.dtype}, which is not supported")
