"""Turns packed weights into wgmma's left operand, in registers."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir

from pallas_kernels.mosaic import MMA_ROWS, PANEL, PER_ROW, WGMMA, Ref, spread
from pallas_kernels.quant.quantized import NIBBLES, Quantized, unpack_nibbles
from pallas_kernels.target import Target


@dataclasses.dataclass(frozen=True)
class Strip:
    """64 columns of a weight by one step of K, still packed, in a warpgroup's registers."""

    w: Quantized
    words: jax.Array
    scales: list[jax.Array]  # For each group.
    zero_points: list[jax.Array] | None

    @classmethod
    def load(cls, w: Quantized, words: Ref, scales: Ref, zero_points: Ref = None) -> "Strip":
        def groups(ref: Ref) -> list[jax.Array]:
            return [plgpu.load(ref.at[group], layout=PER_ROW) for group in range(ref.shape[0])]

        packed = plgpu.load(words, layout=WGMMA)
        return cls(w, packed, groups(scales), None if zero_points is None else groups(zero_points))

    def panel(self, index: int, target: Target) -> jax.Array:
        """Dequantizes 64 values of K. Only the multiplication by the scales rounds."""
        w, first = self.w, index * PANEL

        def by_group(values: list[jax.Array], plus: int = 0) -> jax.Array:
            width = min(w.group_size or PANEL, PANEL)
            starts = range(first, first + PANEL, width)
            rows = [values[start // w.group_size if w.group_size else 0] for start in starts]
            tiles = [spread(row + plus if plus else row, (MMA_ROWS, width), 0) for row in rows]
            return jnp.concatenate(tiles, axis=1)

        if w.bits == 4:
            words = self.words[:, first // NIBBLES : (first + PANEL) // NIBBLES]
            codes, bias = _biased_nibbles(words, w.dtype, target), _unit(w.dtype) + 8
        else:
            codes = self.words[:, first : first + PANEL]
            if w.bits == "fp8" and w.dtype == jnp.bfloat16:  # No instruction goes straight there.
                codes = codes.astype(jnp.float32)
            codes, bias = codes.astype(w.dtype), 0
        if self.zero_points:
            codes -= by_group(self.zero_points, plus=bias)
        elif bias:
            codes -= bias
        return codes * by_group(self.scales)


def _unit(dtype: Any) -> int:
    """The float whose last bit of mantissa is worth 1."""
    return 1 << jnp.finfo(dtype).nmant


def _biased_nibbles(words: jax.Array, dtype: Any, target: Target) -> jax.Array:
    """Returns `_unit(dtype) + nibble`, by writing each nibble into that float's mantissa.

    That takes a shift and one logic instruction for two weights, but only on whole 32-bit
    registers, which Pallas has no words for.
    """
    unit = int(np.array(_unit(dtype), dtype).view(np.uint16))
    if target.interpret:
        return lax.bitcast_convert_type(unpack_nibbles(words) | unit, dtype)
    rows, count = words.shape

    @plgpu.inline_mgpu(
        arg_types=(WGMMA,),
        return_type=plgpu.ShapeDtypeStruct((rows, count * NIBBLES), dtype, layout=WGMMA),
    )
    def unpack(_: Any, packed: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        i32 = ir.IntegerType.get_signless(32)
        pair = ir.VectorType.get((2,), mgpu.utils.dtype_to_ir_type(dtype))

        def plane(register: ir.Value, nibble: int) -> ir.Value:
            # The table 0xEA is `a & b | c`.
            ptx = f"shr.u32 $0, $1, {4 * nibble}; lop3.b32 $0, $0, 0xF000F, {unit * 0x10001}, 0xEA;"
            both = mgpu.utils.inline_ptx(ptx, mgpu.utils.bitcast(register, i32), result_types=i32)
            return mgpu.utils.bitcast(both, pair)

        each = np.frompyfunc(plane, 2, 1)
        planes = np.stack([each(packed.registers, nibble) for nibble in range(NIBBLES)], axis=2)
        registers = planes.reshape(len(planes), -1, *planes.shape[3:])  # Axis 1 counts 8 columns.
        return mgpu.FragmentedArray(_registers=registers, _layout=packed.layout, _is_signed=None)

    return unpack(words)
