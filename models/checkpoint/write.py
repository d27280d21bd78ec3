"""Writes a model as a Hugging Face checkpoint."""

import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pallas_kernels as pk
from models.checkpoint import experts
from models.checkpoint.read import (
    FORMAT_KEY,
    FORMAT_VERSION,
    WEIGHTS_KEY,
    Checkpoint,
    named_parameters,
)
from models.files import hub
from models.files.json_config import Settings
from models.files.new_folder import new_folder
from models.files.other_parts import OtherParts, StoredParts
from models.files.tensors import write_tensors
from models.nn.experts import stacks
from models.nn.layers import named
from models.nn.linear import linears
from models.quantization import cache_scales
from models.quantization.config import CONFIG_KEYS
from models.quantization.formats import CompressedTensors
from models.text.base import LanguageModel
from models.text.families import family_of
from models.text.gpt2 import GPT, GPTAttention
from models.text.mixers.attention import Attention

_EMBEDDING = re.compile(r"(embed_tokens|wte)\.weight")
# Keys of config.json that say how one folder's tensors are stored.
_FILE_KEYS = "transformers_weights", WEIGHTS_KEY


def save(model: LanguageModel, folder: str | os.PathLike[str]) -> None:
    """Writes a language model from `models.load`, with its present weights and its tokenizer.

    `models.load` and transformers open the result. Quantized layers are stored in the
    compressed-tensors format. For a family whose quantized layers transformers would leave random,
    the file gets a name that it does not find. The towers and the processor of a multimodal model
    are copied from its checkpoint. The folder must be new or empty, and appears whole or not
    at all.
    """
    if not isinstance(model, LanguageModel) or model.origin is None:
        raise TypeError(f"save takes a language model from load, not this {type(model).__name__}")
    layers = linears(model)
    config = dict(model.origin.config)
    for name, layer in layers.items():
        if layer.lora_A is not None:
            raise ValueError(f"cannot save {name}: an adapter cannot join quantized weights")
        if layer.order is not None:
            raise ValueError(f"cannot save {name}: its quantized inputs are reordered (desc_act)")
    weights = {name: p.get_value() for name, p in named_parameters(model).items()}
    if isinstance(model, GPT):  # `load` has transposed them.
        turned = {name: y for name, y in layers.items() if y.transposed and not y.is_quantized}
        weights |= {f"{name}.weight": y.matrix.T for name, y in turned.items()}
    config = _with_packing(config, model)
    with new_folder(folder, "save the model in another folder") as partial:
        write(config, weights | _cache_scales(model), partial, _read(model.origin.other_parts))
        copy_tokenizer(model.origin.folders, partial)


def copy_tokenizer(sources: Sequence[Path], folder: Path) -> None:
    """Copies a tokenizer's files, which belong together, from the first folder that has them."""
    for source in [each for each in sources if (each / hub.TOKENIZER[0]).exists()][:1]:
        for name in (name for name in hub.TOKENIZER if (source / name).exists()):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, folder / name)
    if generation := hub.generation_config(sources).values:
        (folder / hub.GENERATION).write_text(json.dumps(generation, indent=2) + "\n")


def _cache_scales(model: LanguageModel) -> dict[str, Any]:
    layers = named(model, Attention) | named(model, GPTAttention)
    return cache_scales.tensors({name: layer.spec for name, layer in layers.items()})


def _with_packing(config: Mapping[str, Any], model: LanguageModel) -> dict[str, Any]:
    """Returns the config with a `quantization_config` that describes all of the model's matmuls."""
    mixed = [each.matrix for each in stacks(model).values()]
    is_mxfp4 = bool(mixed) and all(getattr(w, "bits", None) == "fp4" for w in mixed)
    layers = linears(model)
    left_out = {name for name, y in layers.items() if y.stays_dense and not y.is_quantized}
    matrices = [y.matrix for name, y in layers.items() if name not in left_out]
    matrices += [] if is_mxfp4 else mixed
    head = model.head()[1]
    matrices += [head.matrix] * head.is_quantized
    formats = {isinstance(w, pk.Quantized) and CompressedTensors.holding(w) for w in matrices}
    if len(formats) > 1 or (is_mxfp4 and any(formats)):
        raise ValueError("cannot save a model whose linear layers are not all quantized alike")
    if is_mxfp4:
        return dict(config)
    plain = {key: value for key, value in config.items() if key not in CONFIG_KEYS}
    packing = formats.pop()
    if not packing:
        return plain
    dense = sorted({name.rpartition(".")[2] for name in left_out})
    return plain | {"quantization_config": packing.config(bool(mixed), head.is_quantized, dense)}


def write(
    config: Mapping[str, Any],
    weights: Mapping[str, Any],
    folder: Path,
    others: OtherParts | None = None,
) -> None:
    """Writes a checkpoint from a language model's config, and from weights as it holds them."""
    family = family_of(Settings(others.config if others else config, "config.json"))
    dtype = next(w for name, w in weights.items() if _EMBEDDING.search(name)).dtype.name
    tensors: dict[str, Any] = {}
    for name, w in experts.as_stored(family, weights):
        if isinstance(w, pk.Quantized):
            parts = CompressedTensors.holding(w).encode(w.codes, w.scales, w.zero_points)
            tensors |= {f"{name.removesuffix('weight')}{part}": x for part, x in parts.items()}
        else:
            tensors[name] = (w - offset).astype(dtype) if (offset := family.offset(name)) else w
    tensors = {family.stored_name(name): w for name, w in tensors.items()}
    facts = {"tie_word_embeddings": "lm_head.weight" not in weights, FORMAT_KEY: FORMAT_VERSION}
    complete = {**config, **facts, "dtype": dtype, "torch_dtype": dtype}
    for key in _FILE_KEYS:
        complete.pop(key, None)
    method = (complete.get("quantization_config") or {}).get("quant_method")
    if method == "compressed-tensors" and not family.opens_compressed:
        complete[WEIGHTS_KEY] = "model-pallas-kernels.safetensors"
    if others:
        complete = _whole_config(complete, others)
        tensors = {others.name_of(name): w for name, w in tensors.items()} | dict(others.tensors)
        for name, content in others.files.items():
            (folder / name).write_bytes(content)
    write_tensors(folder / complete.get(WEIGHTS_KEY, "model.safetensors"), tensors)
    (folder / "config.json").write_text(json.dumps(complete, indent=2) + "\n")


def _whole_config(text: Mapping[str, Any], others: OtherParts) -> dict[str, Any]:
    """Returns a multimodal config, with what `text` says about how the weights are stored."""
    facts = {key: text[key] for key in ("tie_word_embeddings", "dtype", "torch_dtype")}

    def updated(config: Mapping[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in config.items() if k not in (*_FILE_KEYS, *CONFIG_KEYS)} | facts

    whole = updated(others.config) | {"text_config": updated(others.config.get("text_config", {}))}
    whole |= {key: text[key] for key in (FORMAT_KEY, WEIGHTS_KEY) if key in text}
    if packing := text.get("quantization_config"):
        dense = [rf"re:(.*\.)?{name}\..*" for name in others.modules()]
        heads = [r"re:.*\.lm_head$"] * ("lm_head" in packing["ignore"])
        whole["quantization_config"] = packing | {"ignore": packing["ignore"] + heads + dense}
    return whole


def _read(parts: StoredParts | None) -> OtherParts | None:
    return parts.read() if parts else None


def save_quantized(checkpoint: Checkpoint, folder: Path) -> None:
    """Writes the model's quantized layers, and the checkpoint's other tensors as they were."""
    weights = {name: p.get_value() for name, p in named_parameters(checkpoint.model).items()}
    for name, w in weights.items():
        weights[name] = (
            w.astype("bfloat16") if isinstance(w, pk.Quantized) else checkpoint.tensor(name)
        )
    weights |= _cache_scales(checkpoint.model)
    config = _with_packing(checkpoint.settings.values, checkpoint.model)
    write(config, weights, folder, _read(checkpoint.other_parts))
