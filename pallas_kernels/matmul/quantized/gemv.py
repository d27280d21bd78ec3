"""Packed weights in the matmul of one row.

With no tensor cores, an instruction or two for each weight is all that memory leaves time for.
So a code is never converted. It is masked out of its word and read as a subnormal float32, which
is the code times a power of two, and the row is scaled to make up for that.
"""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.matmul.gemv.kernel import Dense
from pallas_kernels.matmul.gemv.tiles import VECTOR, values_per_load
from pallas_kernels.matmul.quantized.unpack import tables
from pallas_kernels.quant.quantized import Bits, planes_of, unpack, width_of

type _Arrays = list[jax.Array]

# Sums are scaled down by this factor. Then values of the row from 2 ** -65 up give
# normal products, and those below 2 ** 39 do not overflow.
_FRACTION = 2.0**-61
_OFFSETS = {4: 8, 8: 128, "fp8": 0, "fp4": 0}  # The offsets that make the codes unsigned.
_EXPONENT_BITS = {"fp8": 4, "fp4": 2}


@dataclasses.dataclass(frozen=True)
class Packed(Dense):
    """How threads read and multiply a `Quantized` weight. A load's codes are all in one group."""

    kernel = "quant_gemv"

    @property
    def words(self) -> Registers:
        return dataclasses.replace(self.tile, vector=16 // self.w._words.dtype.itemsize)

    def load(self, vectors: jax.Array) -> Any:
        w = self.w
        starts = dataclasses.replace(self.tile.starts, streams=False)
        loads = (w.group_size or 0) // values_per_load(w)  # Loads in a group.
        groups = vectors >> (loads.bit_length() - 1) if loads else 0
        stack = (self.batch,) * (w.ndim - 2)
        words = self.words.load(w._words, *stack, self.columns, vectors * self.words.vector)
        return words, [starts.load(table, *stack, groups, self.columns) for table in tables(w)]

    def multiply(self, loaded: Any, xs: _Arrays, totals: jax.Array) -> jax.Array:
        words, values = loaded
        row = dataclasses.replace(self.tile, stack=1)
        scales, *zero_points = (each.astype(jnp.float32) for each in values)
        x_total = row.thread_sums(functools.reduce(jnp.add, xs))
        offsets = jnp.concatenate([x_total] * self.tile.stack) * sum(
            zero_points, _OFFSETS[self.w.bits]
        )
        return totals + (self._dot(words, xs) - offsets) * scales

    def _dot(self, words: jax.Array, xs: _Arrays) -> jax.Array:
        """Dots each load's unsigned codes with the row, which has a tile for each plane of them."""
        bits = self.w.bits
        tile = self.tile
        starts = tile.starts
        if tile.target.interpret:  # The simulator has no subnormal numbers.
            codes = unpack(words, bits).astype(jnp.float32) + _OFFSETS[bits]
            planes = codes.reshape(-1, len(xs), VECTOR)
            sums = starts.full(0)
            for plane, x in enumerate(xs):
                sums = tile.dot(planes[:, plane].reshape(tile.shape), x, sums)
            return sums

        @plgpu.inline_mgpu(
            arg_types=(self.words.layout, starts.layout, *[tile.layout] * len(xs)),
            return_type=plgpu.ShapeDtypeStruct(starts.shape, xs[0].dtype, layout=starts.layout),
        )
        def accumulate(_: Any, packed: Any, zeros: Any, *planes: Any) -> ptx.Array:
            row = [x for plane in planes for x in ptx.elements(ptx.value(plane))]
            sums = list(ptx.registers(zeros).flat)
            for i, register in enumerate(ptx.registers(packed).flat):
                if i % 2 == 0:  # Two columns at a time keep the SM busy.
                    ptx.keep_order()
                sums[i] = ptx.dot(_subnormals(register, bits), row, sums[i])
            return ptx.array(sums, starts.layout, starts.shape, jnp.float32)

        xs = [x * (_FRACTION / _unit(bits, plane)) for plane, x in enumerate(xs)]
        return accumulate(words, starts.full(0), *xs) * (1 / _FRACTION)


def _unit(bits: Bits, plane: int) -> float:
    """Returns the subnormal float that a code of 1 reads as."""
    if isinstance(bits, str):
        return 2.0 ** (2 ** (_EXPONENT_BITS[bits] - 1) - 128)
    return 2.0 ** (bits * plane - 149)


def _subnormals(register: ptx.Value, bits: Bits) -> list[ptx.Value]:
    """Returns the codes in 16 bytes as subnormal floats, in the order of K."""
    words = ptx.words(register)
    return [
        ptx.asm(_instructions(bits, plane, half), word, floats=1)[0]
        for plane, word, half in itertools.product(range(planes_of(bits)), words, range(2))
    ]


def _instructions(bits: Bits, plane: int, half: int) -> str:
    """Returns PTX that makes the float `$0` from a code in one half of the register `$1`."""
    if isinstance(bits, str):  # The sign goes to the top, and the rest to the exponent's low end.
        width = width_of(bits)
        shift = 8 - _EXPONENT_BITS[bits]
        top = f"shl.b32 $0, $1, {32 - width - 16 * half - width * plane};"
        mask = 1 << 31 | 2 ** (width - 1) - 1 << 32 - width - shift
        return f"{top} shr.s32 $0, $0, {shift}; and.b32 $0, $0, {mask:#x};"
    flipped = 0x8080 if bits == 8 else 0
    mask = (1 << bits) - 1 << bits * plane
    return f"shr.u32 $0, $1, {16 * half}; xor.b32 $0, $0, {flipped}; and.b32 $0, $0, {mask};"
