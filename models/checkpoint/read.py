"""Builds a model from a Hugging Face checkpoint."""

import concurrent.futures
import dataclasses
import math
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from models.files import hub
from models.files.json_config import Settings
from models.files.tensors import Expected, StoredTensor, check_tensors, list_tensors
from models.nn.layers import Init, named
from models.nn.linear import linears
from models.quantization.config import parse_packing
from models.quantization.formats import Packing
from models.quantization.scheme import Scheme
from models.text.base import LanguageModel
from models.text.gpt2 import GPT, GPTConfig
from models.text.llama import Llama
from models.text.llama_config import LlamaConfig

_ARCHITECTURES: dict[str, tuple[Any, Any]] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), (Llama, LlamaConfig)),
    "gpt2": (GPT, GPTConfig),
}
FORMAT_KEY, FORMAT_VERSION = "pallas_kernels_format", 1  # In the config.json that we write.
_DTYPES = ("bfloat16", "float16", "float32")
_READERS = 8
PREFIX = re.compile(r"^(model|transformer)\.")
_BUFFER = re.compile(r"\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)$")  # Saved, but not weights.


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Files that have been checked against their config, and the model that `read` fills."""

    folder: Path
    settings: Settings
    model: LanguageModel
    dtype: jnp.dtype
    stored: dict[str, StoredTensor]  # By their names in the model.
    packing: Packing | None

    @classmethod
    def open(cls, source: hub.Source, dtype: DTypeLike, quantizing: bool = False) -> "Checkpoint":
        dtype = resolve_dtype(dtype)
        settings = Settings.read(hub.config_file(source))
        model_class, config_class = settings.choice("model_type", _ARCHITECTURES)
        check_format(settings, int)
        config, packing = config_class.parse(settings), parse_packing(settings)
        if packing and quantizing:
            raise settings.error("this model is quantized already, so leave out quantize")

        folder = hub.folder(source)
        tensors = (t for t in list_tensors(folder) if not _BUFFER.search(t.name))
        stored = {PREFIX.sub("", t.name): t for t in tensors}
        if "lm_head.weight" in stored:
            config = dataclasses.replace(config, tied=False)
        model = nnx.eval_shape(lambda: model_class(config, Init(dtype, nnx.Rngs(0))))
        checkpoint = cls(folder, settings, model, dtype, stored, packing)
        check_tensors(folder, "config.json", stored, checkpoint._expected())
        return checkpoint

    def read(self, scheme: Scheme | None = None, only: str = "") -> LanguageModel:
        """Fills the parameters whose names match `only`, with few tensors on the host at a time."""
        layers = linears(self.model)
        parameters = {n: p for n, p in named_parameters(self.model).items() if re.match(only, n)}
        scheme = scheme and scheme.settled(layers.values())
        dense = []
        # The largest go first, so that their passing copies come while memory is still empty.
        for name in sorted(parameters, key=lambda name: -math.prod(parameters[name].shape)):
            owner, _, kind = name.rpartition(".")
            layer = layers.get(owner) if kind == "weight" else None
            if layer and (packing := self._packing_of(owner)):
                parts = packing.tensors(layer.inputs, layer.outputs)
                found = {part: self.stored.get(f"{owner}.{part}") for part in parts}
                tensors = {part: tensor.read() for part, tensor in found.items() if tensor}
                packing.install(f"{self.folder}: {owner}", layer, tensors, self.dtype)
            elif layer and scheme:
                scheme.apply(name, layer, self.stored[name].read(), self.dtype)
            else:
                dense.append(name)
        for name, array in zip(dense, self._read_dense(dense), strict=True):
            parameters[name].set_value(array)
        return self.model

    def _read_dense(self, names: list[str]) -> list[jax.Array]:
        """One thread cannot keep a GPU's link busy. On a CPU, more would only take more memory."""
        default = jax.default_device.value  # Other threads do not see this one's setting.

        def read(name: str) -> jax.Array:
            with jax.default_device(default):
                array = jax.device_put(self.stored[name].read().astype(self.dtype, copy=False))
            return array.block_until_ready()

        if jax.default_backend() == "cpu" or jax.sharding.get_abstract_mesh().axis_names:
            return list(map(read, names))
        with concurrent.futures.ThreadPoolExecutor(_READERS) as pool:
            return list(pool.map(read, names))

    def _packing_of(self, layer: str) -> Packing | None:
        packed = self.packing and f"{layer}.{self.packing.marker}" in self.stored
        return self.packing if packed else None

    def _expected(self) -> dict[str, Expected]:
        expected = {name: Expected(p.shape) for name, p in named_parameters(self.model).items()}
        for name, layer in linears(self.model).items():
            if packing := self._packing_of(name):
                del expected[f"{name}.weight"]
                parts = packing.tensors(layer.inputs, layer.outputs)
                expected |= {f"{name}.{part}": each for part, each in parts.items()}
                # AutoGPTQ saves a bias of zeros for layers that have none.
                bias = self.stored.get(f"{name}.bias")
                if bias and layer.bias is None and not bias.read().any():
                    expected[f"{name}.bias"] = Expected((layer.outputs,))
        return expected


def check_format(settings: Settings, kind: type[Any]) -> None:
    """The version is an int in JSON, and a str in safetensors metadata."""
    if (version := settings.get(FORMAT_KEY, kind, kind(FORMAT_VERSION))) != kind(FORMAT_VERSION):
        raise settings.error(f"it has format {version}, but this release reads {FORMAT_VERSION}")


def fresh(settings: Settings, init: Init) -> LanguageModel:
    """A model with new weights, from what a config.json holds."""
    model_class, config_class = settings.choice("model_type", _ARCHITECTURES)
    return model_class(config_class.parse(settings), init)


def named_parameters(model: nnx.Module) -> dict[str, nnx.Param]:
    return named(model, nnx.Param)


def resolve_dtype(dtype: DTypeLike, training: bool = False) -> jnp.dtype:
    name = dtype.lower() if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name == "auto":
        name = _suited_dtype(jax.devices()[0], training)
    if name not in _DTYPES:
        raise ValueError(f"dtype must be auto, {', '.join(_DTYPES)}, not {name!r}")
    return jnp.dtype(name)


def _suited_dtype(device: Any, training: bool) -> str:
    capability = getattr(device, "compute_capability", "")  # On NVIDIA's GPUs, such as "7.5".
    if "." in capability and float(capability) < 8:  # These have no bfloat16 arithmetic.
        return "float32" if training else "float16"  # Gradients in float16 need loss scaling.
    return "float32" if device.platform == "cpu" else "bfloat16"
