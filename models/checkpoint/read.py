"""Builds a model from a Hugging Face checkpoint."""

import concurrent.futures
import dataclasses
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

import pallas_kernels as pk
from models.checkpoint import experts
from models.files import hub
from models.files.json_config import Settings
from models.files.other_parts import StoredParts
from models.files.tensors import (
    FLOATS,
    Expected,
    StoredTensor,
    check_tensors,
    list_tensors,
    readers,
)
from models.nn.experts import stacks
from models.nn.layers import Init, Matrix, named
from models.nn.linear import Linear, linears
from models.quantization import cache_scales
from models.quantization.config import parse_packing
from models.quantization.formats import Packing
from models.quantization.scheme import Scheme
from models.text.base import LanguageModel
from models.text.families import family_of
from models.text.families.family import Family

FORMAT_KEY = "pallas_kernels_format"  # The config.json that we write has it.
FORMAT_VERSION = 1
WEIGHTS_KEY = "pallas_kernels_weights"  # It names a file that transformers must not find.
_DTYPES = ("bfloat16", "float16", "float32")
_MOST_VALUES_ON_THREADS = 2**26
_HEAD = "lm_head.weight"
# If activations are quantized here, each row finds its own scale.
_STATIC_SCALE = re.compile(r".*\.(input_scale|input_zero_point|activation_scale)")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Files that have been checked against their config, and the model that `read` fills."""

    folder: Path
    settings: Settings  # The language model's part of config.json.
    is_multimodal: bool
    other_parts: StoredParts | None
    family: Family
    model: LanguageModel
    dtype: jnp.dtype
    stored: dict[str, StoredTensor]  # The keys are their names in the model.
    packing: Packing | None
    # The parameters that are not stored as one tensor of their own name.
    sources: dict[str, experts.Source]
    quantizes_head: bool = False

    @classmethod
    def open(
        cls,
        source: hub.Source,
        dtype: DTypeLike,
        quantizing: bool = False,
        quantizes_head: bool = False,
        with_head: bool = True,
        with_drafting_head: bool = False,
    ) -> "Checkpoint":
        """Checks a checkpoint's files against its config, and reads no weights yet.

        A head that is to be quantized is always a weight of its own. Without `with_head` the
        files need have none, and the model's logits mean nothing. With `with_drafting_head` the
        model gets one if the files have it.
        """
        whole = Settings.read(hub.config_file(source))
        dtype = resolve_dtype(dtype, whole)
        family = family_of(whole)
        check_format(whole, int)
        settings = family.text_part(whole)
        config = family.config(settings)
        packing = parse_packing(settings)
        if packing and quantizing:
            raise settings.error("this model is quantized already, so leave out quantize")

        folder = hub.folder(source)
        tensors = stored_tensors(folder, whole)
        stored = {name: t for t in tensors if (name := family.own_name(t.name))}
        table = "wte.weight" if "wpe.weight" in stored else "embed_tokens.weight"
        if with_drafting_head and "mtp.fc.weight" in stored:
            config = family.with_drafting_head(config)
        if family.drafting_head and not config.drafting_head:
            stored = {name: t for name, t in stored.items() if not name.startswith("mtp.")}
        config = cache_scales.applied(config, stored)
        stored = {name: t for name, t in stored.items() if not cache_scales.TENSOR.fullmatch(name)}
        if packing:
            stored = {packing.own_name(name): t for name, t in stored.items()}
        if not with_head:
            stored = {name: t for name, t in stored.items() if not name.startswith("lm_head.")}
            config = dataclasses.replace(config, tied=True)
        elif packing and f"lm_head.{packing.marker}" in stored:
            config = dataclasses.replace(config, tied=False)
        elif config.tied and (_HEAD in stored or (quantizes_head and table in stored)):
            head = stored[_HEAD] = stored.get(_HEAD) or stored[table]
            embedding = stored.setdefault(table, head)
            may_tie = not quantizes_head
            if may_tie and (head is embedding or np.array_equal(head.read(), embedding.read())):
                del stored[_HEAD]
            config = dataclasses.replace(config, tied=_HEAD not in stored)
        model = nnx.eval_shape(lambda: family.model(config, Init(dtype, nnx.Rngs(0))))
        sources = experts.sources(model, family, stored, packing, dtype)
        is_a_part = settings is not whole
        other_parts = None
        if is_a_part and table in stored:
            prefix = stored[table].name.removesuffix(table)
            unused = (each for each in tensors if not family.own_name(each.name))
            other_parts = StoredParts.find(source, whole.values, prefix, unused)
        checkpoint = cls(
            folder,
            settings,
            is_a_part,
            other_parts,
            family,
            model,
            dtype,
            stored,
            packing,
            sources,
            quantizes_head,
        )
        check_tensors(folder, "config.json", stored, checkpoint._expected())
        return checkpoint

    def tensor(self, name: str, dtype: Any = None) -> np.ndarray:
        """Reads a tensor as the model holds it.

        A scale with an offset needs float32 to keep its bits.
        """
        values = (self.sources.get(name) or self.stored[name]).read()
        if offset := self.family.offset(name):
            return values.astype(np.float32) + offset
        return values.astype(dtype or values.dtype, copy=False)

    def read(self, scheme: Scheme | None = None, only: str = "") -> LanguageModel:
        """Fills the parameters whose names match `only`, with few tensors on the host at a time."""
        layers = self._packable()
        mixed = stacks(self.model)
        parameters = {n: p for n, p in named_parameters(self.model).items() if re.match(only, n)}
        scheme = scheme and scheme.settled([*layers.values(), *mixed.values()])
        of_head = (scheme or Scheme("int8")) if self.quantizes_head else None
        dense = []
        to_quantize = {}
        # The largest go first, so that their passing copies come while memory is still empty.
        for name in sorted(parameters, key=lambda name: -math.prod(parameters[name].shape)):
            owner, _, kind = name.rpartition(".")
            layer = layers.get(owner) if kind == "weight" else None
            target = layer or mixed.get(owner)
            own = of_head if name == _HEAD else scheme
            if layer and (packing := self._packing_of(owner)):
                parts = packing.tensors(layer.inputs, layer.outputs)
                found = {part: self.stored.get(f"{owner}.{part}") for part in parts}
                tensors = {part: tensor.read() for part, tensor in found.items() if tensor}
                packing.install(f"{self.folder}: {owner}", layer, tensors, self.dtype)
                if isinstance(layer, Linear) and layer.stays_dense:
                    layer.make_dense()
            elif name in self.sources and self.sources[name].is_packed:
                parameters[name].set_value(self.sources[name].read())
            elif own and kind == "weight" and target and not target.stays_dense:
                to_quantize[name] = own, target
            else:
                dense.append(name)

        def quantized(name: str) -> pk.Quantized:
            own, target = to_quantize[name]
            return own.quantized(name, target, self.tensor(name), self.dtype)

        def placed(name: str) -> jax.Array:
            return jax.device_put(self.tensor(name, parameters[name].dtype)).block_until_ready()

        # Several passing copies of a head or of a stack of experts would take too much memory.
        large = [n for n in to_quantize if math.prod(parameters[n].shape) > _MOST_VALUES_ON_THREADS]
        values = dict(zip(large, map(quantized, large), strict=True))
        values |= _on_threads(quantized, [name for name in to_quantize if name not in values])
        for name, value in (values | _on_threads(placed, dense)).items():
            parameters[name].set_value(value)
        return self.model

    def _packable(self) -> dict[str, Matrix]:
        """Returns the layers that a checkpoint may store quantized, apart from the experts."""
        head = getattr(self.model, "lm_head", None)
        return {**linears(self.model), **({"lm_head": head} if head else {})}

    def _packing_of(self, layer: str) -> Packing | None:
        packed = self.packing and f"{layer}.{self.packing.marker}" in self.stored
        return self.packing if packed else None

    def _expected(self) -> dict[str, Expected]:
        expected = {name: Expected(p.shape) for name, p in named_parameters(self.model).items()}
        unused = Expected(None, (*FLOATS, "I8", "F8_E4M3"))
        expected |= dict.fromkeys(filter(_STATIC_SCALE.fullmatch, self.stored), unused)
        for name, source in self.sources.items():
            del expected[name]
            expected |= source.tensors
        for name, layer in self._packable().items():
            if packing := self._packing_of(name):
                del expected[f"{name}.weight"]
                parts = packing.tensors(layer.inputs, layer.outputs)
                expected |= {f"{name}.{part}": each for part, each in parts.items()}
                # AutoGPTQ saves a bias of zeros for layers that have none.
                bias = self.stored.get(f"{name}.bias")
                if bias and f"{name}.bias" not in expected and not bias.read().any():
                    expected[f"{name}.bias"] = Expected((layer.outputs,))
        return expected


def _on_threads[T](read: Callable[[str], T], names: list[str]) -> dict[str, T]:
    default = jax.default_device.value  # Other threads do not see this one's settings.

    def on_default_device(name: str) -> T:
        with jax.default_device(default):
            return read(name)

    if readers() == 1 or jax.sharding.get_abstract_mesh().axis_names:
        return {name: read(name) for name in names}
    with concurrent.futures.ThreadPoolExecutor(readers()) as pool:
        return dict(zip(names, pool.map(on_default_device, names), strict=True))


def stored_tensors(folder: Path, config: Settings) -> list[StoredTensor]:
    file = config.get(WEIGHTS_KEY, str, "") or config.get("transformers_weights", str, "")
    return list_tensors(folder, file)


def check_format(settings: Settings, kind: type[Any]) -> None:
    """Refuses another format. The version is an int in JSON, and a str in safetensors metadata."""
    if (version := settings.get(FORMAT_KEY, kind, kind(FORMAT_VERSION))) != kind(FORMAT_VERSION):
        raise settings.error(f"it has format {version}, but this release reads {FORMAT_VERSION}")


def fresh(settings: Settings, init: Init) -> LanguageModel:
    """Returns a model with new weights, from what a config.json holds."""
    family = family_of(settings)
    return family.model(family.config(settings), init)


def named_parameters(model: nnx.Module) -> dict[str, nnx.Param]:
    return named(model, nnx.Param)


def resolve_dtype(dtype: DTypeLike, config: Settings | None = None) -> jnp.dtype:
    """Checks a dtype, and chooses one for "auto".

    That is float16 only for a model whose `config` says so, since others can overflow it.
    """
    name = dtype.lower() if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name == "auto":
        values = config.values if config else {}
        is_float16 = (values.get("dtype") or values.get("torch_dtype")) == "float16"
        name = _suited_dtype(jax.devices()[0], is_float16)
    if name not in _DTYPES:
        raise ValueError(f"dtype must be auto, {', '.join(_DTYPES)}, not {name!r}")
    return jnp.dtype(name)


def _suited_dtype(device: Any, is_float16: bool) -> str:
    # NVIDIA's GPUs give a string such as "7.5".
    capability = getattr(device, "compute_capability", "")
    if "." in capability and float(capability) < 8:  # These have no bfloat16 arithmetic.
        return "float16" if is_float16 else "float32"
    return "float32" if device.platform == "cpu" else "bfloat16"
