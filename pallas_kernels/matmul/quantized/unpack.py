"""Turns packed weights into the tensor cores' operand, in registers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.mosaic import Ref
from pallas_kernels.quant.quantized import (
    MANTISSA_BITS,
    Bits,
    Quantized,
    pack,
    planes_of,
    unpack,
    width_of,
)
from pallas_kernels.target import Target


def tables(w: Quantized) -> list[Ref]:
    return [w.scales] if w.zero_points is None else [w.scales, w.zero_points]


def codes_per_word(w: Quantized) -> int:
    return 4 if width_of(w.bits) == 4 else 1


def dequantize(
    w: Quantized,
    words: jax.Array,
    values: Sequence[jax.Array],
    layouts: tuple[Any, Any],
    target: Target,
    scaled: bool = True,
) -> jax.Array:
    """Returns the weights `[N, K]` of some of `w`'s words. Only the scaling rounds.

    `values` are its `tables`, spread like the result. `layouts` are the words' and the result's,
    in both of which a register holds 32 bits of a row. Unless `scaled`, the scales are left out.
    """
    scales, *zero_points = values
    bias = _unit(w.dtype) + 8 if w.bits == 4 else 0
    if target.interpret:
        codes = unpack(words, w.bits).astype(w.dtype) + bias
    else:
        codes = _biased_codes(words, w.bits, scales, layouts)
    if zero_points:
        codes -= zero_points[0] + bias if bias else zero_points[0]
    elif bias:
        codes -= bias
    return codes * scales if scaled else codes


def widen(
    words: jax.Array, zero_points: Sequence[jax.Array], layouts: tuple[Any, Any], target: Target
) -> jax.Array:
    """Returns 4-bit codes as int8, in the order that `pack` gives 8-bit ones.

    They are less their `zero_points`, which are spread like the words. With none they are 16 times
    too large, which takes fewer instructions.
    """
    if target.interpret:
        codes = unpack(words, 4)
        return pack(
            codes - zero_points[0][:, :1].astype(jnp.int8) if zero_points else codes * 16, 8
        )
    shape = len(words), 4 * words.shape[1]
    # A byte of each 16-bit word, and the same byte shifted by a code, make four bytes.
    code = "shl.b32 t, $1, 4; prmt.b32 t, t, $1, {}; lop3.b32 $0, t, 0xF0F0F0F0, 0x80808080, 0x6A;"
    operands = [words]
    if zero_points:  # The top bit keeps a byte from borrowing from the next.
        code = """shr.u32 t, $1, 4; prmt.b32 t, $1, t, {}; and.b32 t, t, 0x0F0F0F0F;
            add.u32 t, t, $2; xor.b32 $0, t, 0x80808080;"""
        operands.append(((120 - zero_points[0].astype(jnp.int32)) * 0x0101).astype(words.dtype))

    @plgpu.inline_mgpu(
        arg_types=layouts[:1] * len(operands),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype(jnp.int8), layout=layouts[1]),
    )
    def convert(_: Any, *arrays: ptx.Array) -> ptx.Array:
        def extract(picks: str, *registers: ptx.Value) -> ptx.Value:
            block = f"{{ .reg .b32 t; {code.format(picks)} }}"
            return ptx.asm(block, *map(ptx.word, registers), words=1)[0]

        each = np.frompyfunc(extract, 1 + len(arrays), 1)
        registers = [ptx.registers(array) for array in arrays]
        halves = np.stack([each(picks, *registers) for picks in ("0x6240", "0x7351")], 2)
        return ptx.array(list(halves.flat), layouts[1], shape, jnp.int8)

    return convert(*operands)


def _unit(dtype: Any) -> int:
    """Returns the float whose unit in the last place is 1."""
    return 1 << jnp.finfo(dtype).nmant


def _instructions(bits: Bits, dtype: Any, plane: int) -> str:
    """Returns PTX that makes two floats, `$0`, from one code in each half of the register `$1`.

    Integers are masked into the mantissa of `_unit`, which is far quicker than converting them.
    The table 0xEA is `a & b | c`. Ampere has no arithmetic on bfloat16 but `fma`.
    """

    def twice(number: float) -> int:
        return int(np.array(number, dtype).view(np.uint16)) * 0x10001

    unit = twice(_unit(dtype))
    pair = "bf16x2" if dtype == jnp.bfloat16 else "f16x2"
    if bits == 4:
        return f"shr.u32 t, $1, {4 * plane}; lop3.b32 $0, t, 0x000F000F, {unit}, 0xEA;"
    if bits == 8:  # The low seven bits, less the sign bit.
        return f"""shr.u32 t, $1, {8 * plane};
            lop3.b32 u, t, 0x007F007F, {unit}, 0xEA; lop3.b32 t, t, 0x00800080, {unit}, 0xEA;
            mov.b32 v, {twice(-1)}; fma.rn.{pair} $0, t, v, u;"""
    # The sign moves to the top and the rest under the mantissa's top. Then the exponent bias is
    # corrected.
    width = width_of(bits)
    mantissa = MANTISSA_BITS[str(bits)]
    shift = jnp.finfo(dtype).nmant - mantissa
    exponent = jnp.finfo(dtype).maxexp - 2 ** (width - mantissa - 2)
    rest = 2 ** (width - 1) - 1
    return f"""shl.b32 t, $1, {16 - width - width * plane}; shr.u32 u, t, {16 - width - shift};
        and.b32 u, u, {rest * 0x10001 << shift}; lop3.b32 t, t, 0x80008000, u, 0xEA;
        mov.b32 u, {twice(2.0**exponent)}; mov.b32 v, {twice(-0.0)}; fma.rn.{pair} $0, t, u, v;"""


def _biased_codes(
    words: jax.Array, bits: Bits, like: jax.Array, layouts: tuple[Any, Any]
) -> jax.Array:
    """Returns the codes as floats. 4-bit ones have `_unit(dtype) + 8` added.

    This works on whole 32-bit registers, which Pallas cannot express.
    """

    @plgpu.inline_mgpu(
        arg_types=layouts[:1],
        return_type=plgpu.ShapeDtypeStruct(like.shape, like.dtype, layout=layouts[1]),
    )
    def convert(_: Any, packed: ptx.Array) -> ptx.Array:
        def extract(register: ptx.Value, plane: int) -> ptx.Value:
            code = f"{{ .reg .b32 t, u, v; {_instructions(bits, like.dtype, plane)} }}"
            return ptx.asm(code, ptx.word(register), words=1)[0]

        # Registers are listed by columns, then rows, and each plane is the next 8 columns.
        each = np.frompyfunc(extract, 2, 1)
        planes = np.stack(
            [each(ptx.registers(packed), plane) for plane in range(planes_of(bits))], 2
        )
        return ptx.array(list(planes.flat), layouts[1], like.shape, like.dtype)

    return convert(words)
