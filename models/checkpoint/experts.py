"""The ways in which checkpoints lay out experts, to and from the model's two stacks.

| Layout | Under a layer's `mlp` | Of |
|---|---|---|
| separate | `experts.7.gate_proj`, `up_proj` and `down_proj` | Most, and all that is quantized |
| numbered | `experts.7.w1`, `w3` and `w2` | Mixtral |
| granite | Stacks as ours, `input_linear` and `output_linear` | Granite |
| stacked | Stacks as ours, `experts.gate_up_proj` and `down_proj` | Gemma 4; transformers 5 |
| turned | Those with the inputs first, unless they are square | Qwen3-VL |
| interleaved | Always with the inputs first, and gate and up in turns; or in MXFP4 | gpt-oss |
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

import pallas_kernels as pk
from models.files.tensors import Expected, StoredTensor
from models.nn.experts import Stack, stacks
from models.quantization import mxfp4
from models.quantization.formats import CompressedTensors, Packing, checked
from models.text.base import LanguageModel
from models.text.families.family import Family

_SEPARATE = {
    "separate": {"gate_up": ("gate_proj", "up_proj"), "down": ("down_proj",)},
    "numbered": {"gate_up": ("w1", "w3"), "down": ("w2",)},
}
_GRANITE = {"gate_up": "input_linear.weight", "down": "output_linear.weight"}

type _Stored = Mapping[str, StoredTensor]


class Source(NamedTuple):
    """Where one of the model's parameters comes from."""

    tensors: dict[str, Expected]
    read: Callable[[], Any]
    is_packed: bool = False


def sources(
    model: LanguageModel, family: Family, stored: _Stored, packing: Packing | None, dtype: Any
) -> dict[str, Source]:
    """Maps each expert parameter to its stored tensors.

    If no known layout is present, the error names the family's usual tensors.
    """
    found = {}
    for name, stack in stacks(model).items():
        mlp, _, kind = name.rpartition(".")
        whole = f"{mlp}.experts.{kind}_proj"
        weight = f"{name}.weight"
        shape = stack.weight.shape
        is_interleaved = family.experts == "interleaved"
        in_halves = _in_halves if is_interleaved and kind == "gate_up" else lambda x: x
        own = "numbered" if family.experts == "numbered" else "separate"
        layout = next((n for n in _SEPARATE if _has(stored, mlp, _SEPARATE[n][kind][0])), None)
        if isinstance(packing, mxfp4.Mxfp4) and f"{whole}_blocks" in stored:
            found[weight] = _from_mxfp4(stored, whole, stack, in_halves, dtype)
        elif layout or (family.experts in _SEPARATE and whole not in stored):
            parts = [f"{mlp}.experts.{{}}.{part}" for part in _SEPARATE[layout or own][kind]]
            found[weight] = _from_separate(stored, parts, stack, packing, dtype)
        elif is_interleaved or (family.experts == "turned" and _is_turned(stored, whole, shape)):
            turned = shape[0], shape[2], shape[1]
            found[weight] = _from_one(stored, whole, turned, np.matrix_transpose, in_halves)
        else:
            is_granites = family.experts == "granite" and whole not in stored
            where = f"{mlp}.{_GRANITE[kind]}" if is_granites else whole
            found[weight] = _from_one(stored, where, shape)
        if stack.bias is not None:
            found[f"{name}.bias"] = _from_one(stored, f"{whole}_bias", shape[:2], in_halves)
        if (router := f"{mlp}.router.layer.weight") in stored and kind == "gate_up":
            found[f"{mlp}.router.weight"] = _from_one(stored, router, (stack.count, stack.inputs))
    return found


def as_stored(family: Family, weights: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields the model's weights, with its experts in the family's layout."""
    for name, w in weights.items():
        *path, kind, part = ["", *name.split(".")]
        mlp = ".".join(path[1:])
        layout = family.experts
        whole = f"{mlp}.experts.{kind}_proj"
        in_turns = _in_turns if kind == "gate_up" else lambda x: x
        if kind == "router" and layout == "granite":
            yield f"{mlp}.router.layer.{part}", w
        elif kind not in _GRANITE:
            yield name, w
        elif part == "bias":
            yield f"{whole}_bias", in_turns(np.asarray(w))
        elif isinstance(w, pk.Quantized) and w.bits == "fp4":
            yield from ((f"{whole}_{key}", in_turns(x)) for key, x in mxfp4.encode(w).items())
        elif isinstance(w, pk.Quantized) or layout in _SEPARATE:
            yield from _separated(mlp, _SEPARATE.get(layout, _SEPARATE["separate"])[kind], w)
        elif layout == "granite":
            yield f"{mlp}.{_GRANITE[kind]}", w
        elif layout == "stacked" or (layout == "turned" and w.shape[1] == w.shape[2]):
            yield whole, w
        elif layout == "turned":
            yield whole, np.asarray(w).mT
        else:
            yield whole, in_turns(np.asarray(w)).mT


def _has(stored: _Stored, mlp: str, part: str) -> bool:
    return any(
        f"{mlp}.experts.0.{part}.{x}" in stored for x in ("weight", "qweight", "weight_scale")
    )


def _is_turned(stored: _Stored, name: str, shape: tuple[int, ...]) -> bool:
    """Tells by the shape, as transformers does."""
    return name in stored and stored[name].shape != shape


def _in_halves(x: np.ndarray) -> np.ndarray:
    return np.concatenate([x[:, ::2], x[:, 1::2]], axis=1)


def _in_turns(x: np.ndarray) -> np.ndarray:
    return np.stack(np.split(x, 2, axis=1), axis=2).reshape(x.shape)


def _from_one(stored: _Stored, name: str, shape: tuple[int, ...], *steps: Any) -> Source:
    def read() -> np.ndarray:
        return functools.reduce(lambda x, step: step(x), steps, stored[name].read())

    return Source({name: Expected(shape)}, read)


def _from_mxfp4(stored: _Stored, whole: str, stack: Stack, in_halves: Any, dtype: Any) -> Source:
    parts = mxfp4.tensors(stack.count, stack.inputs, stack.outputs)

    def read() -> pk.Quantized:
        blocks, exponents = (in_halves(stored[f"{whole}_{part}"].read()) for part in parts)
        return checked(whole, mxfp4.decode(blocks, exponents, stack.inputs, dtype))

    return Source({f"{whole}_{part}": each for part, each in parts.items()}, read, True)


def _from_separate(
    stored: _Stored, parts: list[str], stack: Stack, packing: Packing | None, dtype: Any
) -> Source:
    """Returns the source of a stack that is stored expert by expert.

    Each of `parts` is a name with a place for the expert's number.
    """
    k = stack.inputs
    n = stack.outputs // len(parts)
    experts = range(stack.count)
    if packing and f"{parts[0].format(0)}.{packing.marker}" not in stored:
        packing = None
    kinds = packing.tensors(k, n) if packing else {"weight": Expected((n, k))}
    expected: dict[str, Expected] = {}
    for part in parts:
        for kind, each in kinds.items():  # What the first expert has, all must have.
            if not each.optional or f"{part.format(0)}.{kind}" in stored:
                each = each._replace(optional=False)
                expected |= {f"{part.format(i)}.{kind}": each for i in experts}
        if packing and stack.bias is None:  # AutoGPTQ saves zeros for layers with no bias.
            biases = {name for i in experts if (name := f"{part.format(i)}.bias") in stored}
            expected |= {name: Expected((n,)) for name in biases if not stored[name].read().any()}

    def read_dense() -> np.ndarray:
        rows = [stored[f"{part.format(i)}.weight"].read() for i in experts for part in parts]
        return np.stack(rows).reshape(stack.count, stack.outputs, k)

    def read_packed() -> pk.Quantized:
        assert packing
        tensors: list[Any] = [
            {
                kind: np.stack([stored[f"{part.format(i)}.{kind}"].read() for i in experts])
                for kind in kinds
                if f"{part.format(0)}.{kind}" in stored
            }
            for part in parts
        ]
        return packing.stacked(parts[0].format("*"), tensors, k, n, dtype)

    return Source(expected, read_packed if packing else read_dense, bool(packing))


def _separated(mlp: str, parts: tuple[str, ...], w: Any) -> Iterator[tuple[str, Any]]:
    is_packed = isinstance(w, pk.Quantized)
    arrays = jax.device_get((w.codes, w.scales, w.zero_points)) if is_packed else np.asarray(w).mT
    n = w.shape[2 if is_packed else 1] // len(parts)
    for i, j in np.ndindex(w.shape[0], len(parts)):
        own = jax.tree.map(lambda x, i=i, j=j: x[i, :, j * n : (j + 1) * n], arrays)
        tensors = {"weight": own.T} if not is_packed else CompressedTensors.holding(w).encode(*own)
        yield from ((f"{mlp}.experts.{i}.{parts[j]}.{key}", x) for key, x in tensors.items())
