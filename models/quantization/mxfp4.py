"""MXFP4, in which gpt-oss has its experts.

Each 32 inputs have 16 bytes of float4_e2m1fn codes, the even ones in the low halves, and a byte
with the exponent of their scale, plus 127.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk
from models.files.tensors import Expected
from models.quantization.formats import Packing

_VALUES = np.arange(16, dtype=np.uint8).view(jnp.float4_e2m1fn).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Mxfp4(Packing):
    bits: Any = "fp4"
    group_size: int = 32

    marker = "blocks"


def tensors(count: int, k: int, n: int) -> dict[str, Expected]:
    shape = count, n, -(-k // 32)
    return {"blocks": Expected((*shape, 16), ("U8",)), "scales": Expected(shape, ("U8",))}


@functools.partial(jax.jit, static_argnums=(2, 3))
def decode(blocks: jax.Array, exponents: jax.Array, k: int, dtype: jnp.dtype) -> pk.Quantized:
    def one(stored: tuple[jax.Array, jax.Array]) -> pk.Quantized:
        nibbles = jnp.stack([stored[0] & 15, stored[0] >> 4], -1).reshape(len(stored[0]), -1)
        codes = jnp.asarray(_VALUES)[nibbles[:, :k]].astype(jnp.float4_e2m1fn)
        scales = (stored[1].astype(jnp.uint32) << 23).view(jnp.float32).astype(dtype)
        return pk.Quantized.from_codes(codes.T, scales.T, bits="fp4", group_size=32)

    return jax.lax.map(one, (blocks, exponents))


def encode(w: pk.Quantized) -> dict[str, np.ndarray]:
    nibbles = np.asarray(w.codes).view(np.uint8).mT
    nibbles = np.pad(nibbles, ((0, 0), (0, 0), (0, -nibbles.shape[2] % 32)))
    blocks = (nibbles[..., ::2] | nibbles[..., 1::2] << 4).reshape(*nibbles.shape[:2], -1, 16)
    exponents = np.asarray(w.scales, np.float32).view(np.uint32).mT >> 23
    return {"blocks": blocks, "scales": exponents.astype(np.uint8)}
