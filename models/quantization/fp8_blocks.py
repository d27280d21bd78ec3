"""fp8 weights with a scale for each block of outputs by inputs, as DeepSeek and Qwen publish."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from models.files.tensors import SCALES, Expected
from models.quantization.formats import Decoded, Packing


@dataclasses.dataclass(frozen=True)
class Fp8Blocks(Packing):
    """The format in which a block's inputs are a group, whose scale all its outputs repeat."""

    block_outputs: int
    marker: str  # type: ignore[misc]  # The scales, which multiply whatever they are called.

    def tensors(self, k: int, n: int) -> dict[str, Expected]:
        scales = Expected((math.ceil(n / self.block_outputs), self.groups(k)), SCALES)
        return {"weight": Expected((n, k), ("F8_E4M3",)), self.marker: scales}

    def decode(self, tensors: Mapping[str, Any], k: int, n: int) -> Decoded:
        scales = jnp.repeat(tensors[self.marker], self.block_outputs, axis=0)[:n]
        return Decoded(tensors["weight"].T, scales.T, None)
