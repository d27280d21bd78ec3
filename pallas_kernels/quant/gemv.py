"""Packed weights in the product of one row.

With no tensor cores, an instruction or two for each weight is all that memory leaves time for.
So a code is never converted. It is masked out of its word and read as a subnormal float32, which
is the code times a power of two, and the row is scaled to make up for that.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import vector

from pallas_kernels import mosaic, ptx
from pallas_kernels.matmul.gemv import Dense
from pallas_kernels.matmul.gemv_tiles import VECTOR, values_per_load
from pallas_kernels.quant.quantized import Bits, planes_of, unpack
from pallas_kernels.quant.unpack import tables
from pallas_kernels.registers import Registers

type _Arrays = list[jax.Array]

# Sums are kept at this fraction of their worth. Then values of the row from 2 ** -65 up give
# normal products, and those below 2 ** 39 do not overflow.
_FRACTION = 2.0**-61
_OFFSETS = {4: 8, 8: 128, "fp8": 0}  # That make the codes unsigned.


@dataclasses.dataclass(frozen=True)
class Packed(Dense):
    """As `Dense`, for a `Quantized` weight. All of a load's codes are in one group."""

    kernel = "quant_gemv"

    @property
    def words(self) -> Registers:
        return dataclasses.replace(self.tile, vector=16 // self.w._words.dtype.itemsize)

    def load(self, column: jax.Array, vector: jax.Array) -> Any:
        w, starts = self.w, dataclasses.replace(self.tile.starts, streams=False)
        loads = (w.group_size or 0) // values_per_load(w)  # In a group.
        group = vector >> (loads.bit_length() - 1) if loads else 0
        words = self.words.load(w._words, column, vector * self.words.vector)
        return words, [starts.load(table, group, column) for table in tables(w)]

    def multiply(self, loaded: Sequence[Any], xs: _Arrays, totals: _Arrays) -> _Arrays:
        tile, results = self.tile, []
        x_total = tile.thread_sums(functools.reduce(jnp.add, xs)) * _FRACTION
        xs = [x * (_FRACTION / self._unit(plane)) for plane, x in enumerate(xs)]
        for i, ((words, values), total) in enumerate(zip(loaded, totals, strict=True)):
            if i % 2 == 0:
                mosaic.keep_order(tile.target)
            scales, *zero_points = (each.astype(jnp.float32) for each in values)
            sums = x_total * -sum(zero_points, _OFFSETS[self.w.bits])
            for plane, x in enumerate(xs):
                sums = tile.dot(self._plane(words, plane), x, sums)
            results.append(total + sums * (1 / _FRACTION) * scales)
        return results

    def _unit(self, plane: int) -> float:
        """What `_plane` gives for a code of 1. The simulator has no subnormal numbers."""
        if self.tile.target.interpret:
            return 1.0
        return 2.0 ** (-120 if self.w.bits == "fp8" else self.w.bits * plane - 149)

    def _plane(self, words: jax.Array, plane: int) -> jax.Array:
        """One code of each 16 bits, plus its offset, in units of `_unit`."""
        bits, tile = self.w.bits, self.tile
        if tile.target.interpret:
            codes = unpack(words, bits).astype(jnp.float32) + _OFFSETS[bits]
            return codes.reshape(-1, planes_of(bits), VECTOR)[:, plane].reshape(tile.shape)

        @plgpu.inline_mgpu(
            arg_types=(self.words.layout,),
            return_type=plgpu.ShapeDtypeStruct(tile.shape, jnp.float32, layout=tile.layout),
        )
        def extract(_: Any, packed: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
            i32 = ir.IntegerType.get_signless(32)
            registers = mgpu.utils.bitcast(packed.registers.item(), ir.VectorType.get((4,), i32))
            floats = [
                mgpu.utils.inline_ptx(
                    _instructions(bits, plane, half),
                    vector.extract(registers, [], [i]),
                    result_types=i32,
                    has_side_effects=False,
                )
                for i in range(4)
                for half in range(2)
            ]
            joined = vector.from_elements(ir.VectorType.get((VECTOR,), i32), floats)
            return ptx.array([joined], tile.layout, tile.shape, jnp.float32)

        return extract(words)


def _instructions(bits: Bits, plane: int, half: int) -> str:
    """PTX that makes the float `$0` from a code in one half of the register `$1`."""
    if bits == "fp8":  # The sign goes to the top, and the rest around the exponent's low end.
        top = f"shl.b32 $0, $1, {24 - 16 * half - 8 * plane};"
        return f"{top} shr.s32 $0, $0, 4; and.b32 $0, $0, 0x87F00000;"
    flipped = 0x8080 if bits == 8 else 0
    mask = (1 << bits) - 1 << bits * plane
    return f"shr.u32 $0, $1, {16 * half}; xor.b32 $0, $0, {flipped}; and.b32 $0, $0, {mask};"
