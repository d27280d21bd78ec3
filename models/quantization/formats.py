"""How GPTQ, AWQ and compressed-tensors checkpoints store a quantized linear layer.

All three put unsigned codes into 32-bit words from the low bits up, and mean
`(code - zero point) * scale`.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import pallas_kernels as pk
from models.files.tensors import SCALES, Expected
from models.nn.layers import Matrix
from models.nn.linear import Linear

type _Tensors = Mapping[str, Any]

_INTEGERS = "I32", "I64"
_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # Where in a word each of 8 columns is.


class Decoded(NamedTuple):
    """A weight's signed codes and its tables, with the inputs or the groups first."""

    codes: jax.Array
    scales: jax.Array
    zero_points: jax.Array | None


@dataclasses.dataclass(frozen=True)
class Packing:
    bits: Any
    group_size: int | None

    marker: ClassVar[str]  # A layer that lacks this tensor was left dense.
    group_index: ClassVar[str] = "g_idx"  # Each input's group, if the inputs are shuffled.

    def tensors(self, k: int, n: int) -> dict[str, Expected]:
        """Returns what a layer with `k` inputs and `n` outputs has in place of its weight."""
        raise NotImplementedError

    def decode(self, tensors: _Tensors, k: int, n: int) -> Decoded:
        raise NotImplementedError

    def own_name(self, name: str) -> str:
        """Returns the name that `tensors` has for a stored tensor."""
        return name

    def groups(self, k: int) -> int:
        return math.ceil(k / (self.group_size or k))

    def words(self, count: int) -> int:
        return math.ceil(count * self.bits / 32)

    def unpack(self, words: jax.Array, count: int) -> jax.Array:
        """Returns the first `count` signed codes along the last axis."""
        shifts = jnp.arange(0, 32, self.bits, dtype=jnp.int32)[None, None]
        codes = (words[..., None] >> shifts & 2**self.bits - 1) - 2 ** (self.bits - 1)
        return codes.reshape(len(words), -1)[:, :count].astype(jnp.int8)

    def install(self, where: str, layer: Matrix, tensors: _Tensors, dtype: DTypeLike) -> None:
        """Repacks a layer for the kernels. Shuffled inputs are sorted back into their groups."""
        usual = np.arange(layer.inputs) // (self.group_size or layer.inputs)
        groups = tensors.get(self.group_index, usual)
        order = None
        if not np.array_equal(groups, usual):
            order = np.argsort(groups, kind="stable").astype(np.int32)
            if not np.array_equal(groups[order], usual):
                raise ValueError(f"{where}.{self.group_index} does not give groups of equal size")
            if not isinstance(layer, Linear):
                raise ValueError(f"{where}: a head with reordered inputs is not supported")
            layer.reorder(jnp.asarray(order))
        weight = _repack(self, dict(tensors), order, layer.inputs, layer.outputs, jnp.dtype(dtype))
        layer.weight.set_value(checked(where, weight))

    def stacked(
        self, where: str, parts: list[_Tensors], k: int, n: int, dtype: Any
    ) -> pk.Quantized:
        """Repacks a stack of experts.

        Each part has their tensors stacked, and the parts' outputs join.
        """
        usual = np.arange(k) // (self.group_size or k)
        if not all((part.get(self.group_index, usual) == usual).all() for part in parts):
            raise ValueError(f"{where}: experts with reordered inputs (desc_act) are not supported")
        return checked(where, _repack_stack(self, parts, k, n, jnp.dtype(dtype)))


def checked(where: str, weight: pk.Quantized) -> pk.Quantized:
    """Checks that the scales are finite, and drops zero points that are all zero."""
    if not jnp.isfinite(weight.scales).all():
        raise ValueError(f"{where} has scales that are not finite in {weight.dtype}")
    if weight.zero_points is not None and not weight.zero_points.any():
        return dataclasses.replace(weight, zero_points=None)
    return weight


@functools.partial(jax.jit, static_argnums=(0, 2, 3, 4))
def _repack_stack(
    packing: Packing, parts: list[_Tensors], k: int, n: int, dtype: jnp.dtype
) -> pk.Quantized:
    def one(parts: list[_Tensors]) -> pk.Quantized:
        decoded = (packing.decode(part, k, n) for part in parts)
        codes, scales, zero_points = jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), *decoded)
        scheme: Any = {"bits": packing.bits, "group_size": packing.group_size}
        return pk.Quantized.from_codes(codes, scales.astype(dtype), zero_points, **scheme)

    return jax.lax.map(one, parts)


@functools.partial(jax.jit, static_argnums=(0, 3, 4, 5))
def _repack(
    packing: Packing, tensors: _Tensors, order: Any, k: int, n: int, dtype: jnp.dtype
) -> pk.Quantized:
    codes, scales, zero_points = packing.decode(tensors, k, n)
    return pk.Quantized.from_codes(
        codes if order is None else codes[order],
        scales.astype(dtype),
        zero_points,
        bits=packing.bits,
        group_size=packing.group_size,
    )


@dataclasses.dataclass(frozen=True)
class Gptq(Packing):
    first_format: bool  # It stores each word of zero points less a word of ones.

    marker = "qweight"

    def tensors(self, k: int, n: int) -> dict[str, Expected]:
        return {
            "qweight": Expected((self.words(k), n), ("I32",)),
            "qzeros": Expected((self.groups(k), self.words(n)), ("I32",)),
            "scales": Expected((self.groups(k), n)),
            "g_idx": Expected((k,), _INTEGERS, optional=True),
        }

    def decode(self, tensors: _Tensors, k: int, n: int) -> Decoded:
        ones = 0xFFFFFFFF // (2**self.bits - 1) if self.first_format else 0
        zero_points = self.unpack(tensors["qzeros"] + ones, n)
        return Decoded(self.unpack(tensors["qweight"].T, k).T, tensors["scales"], zero_points)


@dataclasses.dataclass(frozen=True)
class Awq(Packing):
    marker = "qweight"

    def tensors(self, k: int, n: int) -> dict[str, Expected]:
        return {
            "qweight": Expected((k, self.words(n)), ("I32",)),
            "qzeros": Expected((self.groups(k), self.words(n)), ("I32",)),
            "scales": Expected((self.groups(k), n)),
        }

    def decode(self, tensors: _Tensors, k: int, n: int) -> Decoded:
        def columns(words: jax.Array) -> jax.Array:
            stored = self.unpack(words, 8 * self.words(n)).reshape(len(words), -1, 8)
            return stored[..., _AWQ_PLACES].reshape(len(words), -1)[:, :n]

        return Decoded(columns(tensors["qweight"]), tensors["scales"], columns(tensors["qzeros"]))


@dataclasses.dataclass(frozen=True)
class CompressedTensors(Packing):
    """The format of vLLM and transformers, and the one that we write."""

    symmetric: bool
    packed: bool  # Otherwise the codes are a plain int8 or float8 tensor.
    one_scale: bool = False

    marker = "weight_scale"
    group_index = "weight_g_idx"

    def own_name(self, name: str) -> str:
        # transformers' fp8 has this name for a scale that multiplies all the same.
        return name.replace(".weight_scale_inv", ".weight_scale")

    @classmethod
    def holding(cls, w: pk.Quantized) -> "CompressedTensors":
        return cls(w.bits, w.group_size, w.zero_points is None, packed=w.bits != "fp8")

    def tensors(self, k: int, n: int) -> dict[str, Expected]:
        expected = {
            "weight_scale": Expected((1,) if self.one_scale else (n, self.groups(k)), SCALES),
            "weight_g_idx": Expected((k,), _INTEGERS, optional=True),
        }
        if not self.packed:
            codes = Expected((n, k), ("F8_E4M3" if self.bits == "fp8" else "I8",))
            return expected | {"weight": codes}
        if not self.symmetric:
            expected["weight_zero_point"] = Expected((self.words(n), self.groups(k)), ("I32",))
        codes = Expected((n, self.words(k)), ("I32",))
        return expected | {"weight_packed": codes, "weight_shape": Expected((2,), _INTEGERS)}

    def decode(self, tensors: _Tensors, k: int, n: int) -> Decoded:
        codes = self.unpack(tensors["weight_packed"], k) if self.packed else tensors["weight"]
        scales = jnp.broadcast_to(tensors["weight_scale"], (n, self.groups(k)))
        zero_points = None if self.symmetric else self.unpack(tensors["weight_zero_point"].T, n)
        return Decoded(codes.T, scales.T, zero_points)

    def encode(self, codes: Any, scales: Any, zero_points: Any) -> dict[str, np.ndarray]:
        """Returns the tensors that store the parts of a `Quantized`."""

        def pack(codes: np.ndarray) -> np.ndarray:
            unsigned = (codes.astype(np.int32) + 2 ** (self.bits - 1)).astype(np.uint8)
            whole = np.pad(unsigned, ((0, 0), (0, -codes.shape[1] % (32 // self.bits))))
            paired = whole[:, ::2] | whole[:, 1::2] << 4 if self.bits == 4 else whole
            return np.ascontiguousarray(paired).view("<i4")

        codes = np.asarray(codes).T
        tensors = {"weight_scale": np.asarray(scales).T}
        if not self.packed:
            return tensors | {"weight": codes}
        if zero_points is not None:
            tensors["weight_zero_point"] = pack(np.asarray(zero_points)).T
        return tensors | {"weight_packed": pack(codes), "weight_shape": np.array(codes.shape)}

    def config(self, has_experts: bool, has_head: bool, dense: list[str]) -> dict[str, Any]:
        """Returns config.json's `quantization_config`. `dense` names kinds of layer left out."""
        form = "pack-quantized" if self.packed else "float-quantized"
        weights = {
            "num_bits": 8 if self.bits == "fp8" else self.bits,
            "type": "float" if self.bits == "fp8" else "int",
            "symmetric": self.symmetric,
            "strategy": "group" if self.group_size else "channel",
            "group_size": self.group_size,
        }
        ignored = [r"re:.*\.(gate|router|router\.layer)$"] * has_experts
        ignored += [rf"re:.*\.{name}$" for name in dense]
        return {
            "quant_method": "compressed-tensors",
            "format": form,
            "quantization_status": "compressed",
            "config_groups": {
                "group_0": {"targets": ["Linear"], "weights": weights, "format": form}
            },
            "ignore": ignored if has_head else ["lm_head", *ignored],
        }
