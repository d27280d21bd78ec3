"""Turns packed weights into wgmma's left operand, in registers."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir

from pallas_kernels.mosaic import MMA_ROWS, PANEL, PER_ROW, WGMMA, Ref, spread
from pallas_kernels.quant.quantized import Bits, Quantized, planes_of, unpack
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

        packed = plgpu.load(words, layout=_layout(w.bits))
        return cls(w, packed, groups(scales), None if zero_points is None else groups(zero_points))

    def panel(self, index: int, target: Target) -> jax.Array:
        """Dequantizes 64 values of K. Only the multiplication by the scales rounds."""
        w, count = self.w, PANEL // 4 if self.w.bits == 4 else PANEL

        def by_group(values: list[jax.Array], plus: int = 0) -> jax.Array:
            width = min(w.group_size or PANEL, PANEL)
            starts = range(index * PANEL, (index + 1) * PANEL, width)
            rows = [values[start // w.group_size if w.group_size else 0] for start in starts]
            tiles = [spread(row + plus if plus else row, (MMA_ROWS, width), 0) for row in rows]
            return jnp.concatenate(tiles, axis=1)

        words = self.words[:, index * count : (index + 1) * count]
        bias = _unit(w.dtype) + 8 if w.bits == 4 else 0
        if target.interpret:
            codes = unpack(words, w.bits).astype(w.dtype) + bias
        else:
            codes = _biased_codes(words, w.bits, w.dtype)
        if self.zero_points:
            codes -= by_group(self.zero_points, plus=bias)
        elif bias:
            codes -= bias
        return codes * by_group(self.scales)


def _layout(bits: Bits) -> Any:
    """One in which each register holds 32 bits of a row."""
    return WGMMA if bits == 4 else plgpu.Layout.WGMMA_8BIT


def _unit(dtype: Any) -> int:
    """The float whose last bit of mantissa is worth 1."""
    return 1 << jnp.finfo(dtype).nmant


def _instructions(bits: Bits, dtype: Any, plane: int) -> str:
    """PTX that makes a pair of floats, `$0`, from one code in each half of the register `$1`.

    Integers are masked into the mantissa of `_unit`, which is far quicker than converting them.
    The table 0xEA is `a & b | c`.
    """
    unit = int(np.array(_unit(dtype), dtype).view(np.uint16)) * 0x10001
    pair = "bf16x2" if dtype == jnp.bfloat16 else "f16x2"
    if bits == 4:
        return f"shr.u32 t, $1, {4 * plane}; lop3.b32 $0, t, 0x000F000F, {unit}, 0xEA;"
    if bits == 8:  # The low seven bits, less the sign bit.
        return f"""shr.u32 t, $1, {8 * plane};
            lop3.b32 u, t, 0x007F007F, {unit}, 0xEA; lop3.b32 t, t, 0x00800080, {unit}, 0xEA;
            sub.{pair} $0, u, t;"""
    # The sign moves to the top and the rest under the mantissa's top. Then the exponent is mended.
    shift, exponent = jnp.finfo(dtype).nmant - 3, jnp.finfo(dtype).maxexp - 8
    mend = int(np.array(2.0**exponent, dtype).view(np.uint16)) * 0x10001
    return f"""shl.b32 t, $1, {8 - 8 * plane}; shr.u32 u, t, {8 - shift};
        and.b32 u, u, {0x007F007F << shift}; lop3.b32 t, t, 0x80008000, u, 0xEA;
        mov.b32 u, {mend}; mul.{pair} $0, t, u;"""


def _biased_codes(words: jax.Array, bits: Bits, dtype: Any) -> jax.Array:
    """A panel's codes as floats; 4-bit ones plus `_unit(dtype) + 8`.

    This works on whole 32-bit registers, which Pallas has no words for.
    """

    @plgpu.inline_mgpu(
        arg_types=(_layout(bits),),
        return_type=plgpu.ShapeDtypeStruct((MMA_ROWS, PANEL), dtype, layout=WGMMA),
    )
    def convert(_: Any, packed: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        i32 = ir.IntegerType.get_signless(32)
        pair = ir.VectorType.get((2,), mgpu.utils.dtype_to_ir_type(dtype))

        def extract(register: ir.Value, plane: int) -> ir.Value:
            ptx = f"{{ .reg .b32 t, u; {_instructions(bits, dtype, plane)} }}"
            both = mgpu.utils.inline_ptx(ptx, mgpu.utils.bitcast(register, i32), result_types=i32)
            return mgpu.utils.bitcast(both, pair)

        # Registers are listed by columns, then rows, and each plane is the next 8 columns.
        each = np.frompyfunc(extract, 2, 1)
        planes = np.stack([each(packed.registers, plane) for plane in range(planes_of(bits))], 2)
        registers = planes.reshape(mgpu.WGMMA_LAYOUT.registers_shape((MMA_ROWS, PANEL)))
        return mgpu.FragmentedArray(
            _registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None
        )

    return convert(words)
