"""LoRA adapters in PEFT's format: `weight + alpha / rank * lora_B @ lora_A` for some layers."""

import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from models.checkpoint.read import FORMAT_KEY, FORMAT_VERSION, Checkpoint, check_format
from models.files import hub
from models.files.json_config import Settings
from models.files.tensors import (
    Expected,
    StoredTensor,
    check_tensors,
    list_file,
    read_metadata,
    write_tensors,
)
from models.nn.experts import stacks
from models.nn.linear import linears, with_adapter
from models.quantization.scheme import Scheme
from models.text.base import LanguageModel
from models.text.families.family import Family

_CONFIG, _WEIGHTS = hub.ADAPTER
_WRAPPER = "base_model.model."
# Each of these changes what the two matrices mean.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "rank_pattern", "alpha_pattern", "lora_bias"),
    *("layer_replication", "alora_invocation_tokens", "trainable_token_indices"),
    *("target_parameters", "arrow_config", "kasa_config", "monteclora_config"),
)
# These values of PEFT's `init_lora_weights` leave the base's weights as they are.
_KEEP_THE_BASE = "true", "false", "gaussian", "eva", "orthogonal", "mica", "nora"


def has_adapter(source: hub.Source) -> bool:
    return (Path(source).expanduser() / _CONFIG).exists()


@dataclasses.dataclass(frozen=True)
class Adapter:
    folder: Path
    settings: Settings
    stored: dict[str, StoredTensor]
    scheme: Scheme | None  # How the base was quantized for training, if we trained it.

    @classmethod
    def open(cls, source: hub.Source) -> "Adapter":
        folder = hub.adapter_folder(source)
        settings = Settings.read(folder / _CONFIG)
        settings.choice("peft_type", {"lora": None})
        settings.refuse(*_VARIANTS)
        if (
            str(start := settings.values.get("init_lora_weights", True)).lower()
            not in _KEEP_THE_BASE
        ):
            raise settings.error(f"init_lora_weights {start!r} needs a base that it has changed")
        if not (path := folder / _WEIGHTS).exists():
            raise FileNotFoundError(f"{folder} has no {_WEIGHTS}; pickles are never loaded")
        facts = Settings(read_metadata(path), str(path))
        check_format(facts, str)
        stored = {t.name.removeprefix(_WRAPPER): t for t in list_file(path)}
        return cls(folder, settings, stored, Scheme.named(facts.get("quantize", str, "")))

    @property
    def base(self) -> hub.Source:
        """The base model. One in the adapter's own folder wins over the one that it names."""
        if (self.folder / "config.json").exists() and any(self.folder.glob("model*.safetensors")):
            return self.folder
        name = self.settings.get("base_model_name_or_path", str)
        return hub.Revision(name, self.settings.get("revision", str, "") or None)

    @property
    def rank(self) -> int:
        return self.settings.positive("r", int, 8)

    @property
    def scale(self) -> float:
        root = 0.5 if self.settings.get("use_rslora", bool, False) else 1
        return self.settings.get("lora_alpha", float, 8) / self.rank**root

    def named_for(self, family: Family) -> "Adapter":
        """Returns the adapter with the model's names, like `layers.0.mlp.up_proj.lora_A.weight`."""
        stored = {own: t for name, t in self.stored.items() if (own := family.own_name(name))}
        return dataclasses.replace(self, stored=stored)

    def check(self, model: LanguageModel) -> None:
        rank = self.rank
        expected: dict[str, Expected] = {}
        for name, layer in linears(model).items():
            shapes = {"lora_A": (rank, layer.inputs), "lora_B": (layer.outputs, rank)}
            pair = {f"{name}.{part}.weight": Expected(shape) for part, shape in shapes.items()}
            expected |= pair if pair.keys() & self.stored.keys() else {}
        check_tensors(self.folder, "the base model", self.stored, expected)

    def install(self, model: LanguageModel, dtype: DTypeLike, only: str = "") -> None:
        """Adds the adapter into dense weights, which is free; beside quantized ones it stays."""
        for name, layer in linears(model).items():
            if f"{name}.lora_A.weight" not in self.stored or not re.match(only, name):
                continue
            a, b = (self.stored[f"{name}.lora_{part}.weight"].read() for part in "AB")
            if layer.is_quantized:
                layer.adapt(jnp.asarray(a, dtype), jnp.asarray(b, dtype), self.scale)
            else:
                merged = with_adapter(layer.matrix, a, b, self.scale, layer.transposed)
                layer.weight.set_value(merged)


def save_adapter(
    checkpoint: Checkpoint,
    base: str,
    scheme: Scheme | None,
    alpha: float,
    dropout: float,
    weights: Mapping[str, np.ndarray],
    folder: Path,
) -> None:
    """Writes an adapter for the checkpoint `base`. The weights have their names in the model."""
    names = {name: checkpoint.family.stored_name(name) for name in weights}
    targets: Any = sorted({name.split(".")[-2] for name in names.values()})
    if checkpoint.is_multimodal:  # PEFT opens the whole model, whose vision tower has such layers.
        place = checkpoint.family.place_in_whole
        names = {own: place + name.removeprefix("model.") for own, name in names.items()}
        targets = rf"{re.escape(place)}(.*\.)?({'|'.join(targets)})"
    elif stacks(checkpoint.model) and any(".mlp." in name for name in names):
        # PEFT would take the short names of a plain MLP for those of the experts too.
        targets = sorted({name.rpartition(".")[0] for name in names.values()})
    tensors = {f"{_WRAPPER}{names[name]}.weight": weight for name, weight in weights.items()}
    # PEFT warns of any key in its config that it does not know, so ours go with the tensors.
    facts = {FORMAT_KEY: str(FORMAT_VERSION), "quantize": scheme.name if scheme else ""}
    write_tensors(folder / _WEIGHTS, tensors, **facts)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": next(len(weight) for name, weight in weights.items() if name.endswith("lora_A")),
        "lora_alpha": alpha,
        "lora_dropout": dropout,
        "target_modules": targets,
        "fan_in_fan_out": checkpoint.settings.get("model_type", str).lower() == "gpt2",
    }
    (folder / _CONFIG).write_text(json.dumps(settings, indent=2) + "\n")
