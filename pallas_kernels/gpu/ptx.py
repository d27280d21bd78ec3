"""What inline code shares, where a kernel drops from Pallas to one thread's own instructions."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

type Int = Any  # A thread's own 32-bit integer, with Python's operators.

SCALAR = plgpu.Layout.WG_SPLAT(())
# `write` is new in JAX 0.12, which takes any other ref for one that is written.
READ_ONLY = plgpu.RefType(
    **dict[str, Any]({"write": False} if hasattr(plgpu.RefType, "write") else {})
)


def scalar_types(scalars: Sequence[Any]) -> list[Any]:
    return [SCALAR] * len(scalars)


def value(x: Int) -> ir.Value:
    return x.registers.item()


def thread() -> Int:
    """This thread's place in its block."""
    return mgpu.FragmentedArray.splat(mgpu.utils.thread_idx(), (), is_signed=True)


def array(
    registers: Sequence[ir.Value], layout: Any, shape: tuple[int, ...], dtype: Any
) -> mgpu.FragmentedArray:
    """Gives a thread's registers, of any type that has the right size, back to Pallas."""
    layout = layout.to_mgpu()
    kind = layout.registers_element_type(mgpu.utils.dtype_to_ir_type(dtype))
    vectors = np.fromiter((mgpu.utils.bitcast(each, kind) for each in registers), object)
    return mgpu.FragmentedArray(
        _registers=vectors.reshape(layout.registers_shape(shape)),
        _layout=layout,
        _is_signed=mgpu.utils.is_signed(jnp.dtype(dtype)),
    )


def elements(register: ir.Value) -> list[ir.Value]:
    return [vector.extract(register, [], [i]) for i in range(ir.VectorType(register.type).shape[0])]


def dot(left: Sequence[ir.Value], right: Sequence[ir.Value], start: ir.Value) -> ir.Value:
    """Adds products to a vector of one float32, and keeps subnormal factors."""
    [total] = elements(start)
    for a, b in zip(left, right, strict=True):
        total = llvm.intr_fma(a, b, total)
    return vector.broadcast(start.type, total)


def keep_order() -> None:
    """Stops ptxas from moving instructions past here, as it does even past a barrier.

    It puts loads off to save registers, or starts all arithmetic early and uses them all up. But it
    moves nothing across a loop, and cannot know that only a GPU with no cores repeats this one.
    """
    i32 = ir.IntegerType.get_signless(32)
    cores = mgpu.utils.inline_ptx("mov.u32 $0, %nsmid;", result_types=i32)
    code = "{ .reg .pred p; setp.eq.u32 p, $0, 0; again: @p bar.warp.sync -1; @p bra again; }"
    mgpu.utils.inline_ptx(code, cores, has_side_effects=True)


def shared_address(memory: ir.Value) -> Int:
    start = llvm.ptrtoint(ir.IntegerType.get_signless(32), mgpu.utils.memref_ptr(memory))
    return mgpu.FragmentedArray.splat(start, (), is_signed=True)


def address(memory: ir.Value, indices: Sequence[ir.Value]) -> tuple[ir.Value, list[int]]:
    """Where a value lies in global memory, and the array's strides in bytes."""
    kind, i64 = ir.MemRefType(memory.type), ir.IntegerType.get_signless(64)
    itemsize = mgpu.utils.bytewidth(kind.element_type)
    strides = [stride * itemsize for stride in kind.get_strides_and_offset()[0]]
    place = llvm.ptrtoint(i64, mgpu.utils.memref_ptr(memory))
    for index, stride in zip(indices, strides, strict=True):
        place = arith.addi(place, arith.muli(arith.extsi(i64, index), mgpu.c(stride, i64)))
    return place, strides


def read(
    address: ir.Value, inside: ir.Value, filler: np.ndarray, caching: str, ordered: bool = False
) -> ir.Value:
    """Loads a vector from global memory, or gives `filler` if it is not `inside`.

    The compiler moves no `ordered` load across a barrier or a store.
    """
    if filler.nbytes > 16:
        half, middle = filler[: len(filler) // 2], mgpu.c(filler.nbytes // 2, address.type)
        halves = [
            read(each, inside, half, caching, ordered)
            for each in (address, arith.addi(address, middle))
        ]
        return mgpu.utils.vector_concat(halves)
    word, words, kind, names = _access(filler.nbytes)
    bits = int.from_bytes(filler.tobytes()[:4], "little")
    ptx = "".join(f"mov.{kind[-3:]} ${i}, {bits}; " for i in range(words))
    ptx += f"@${words + 1} ld.global.{caching}.{kind} {names}, [${words}];"
    loaded = mgpu.utils.inline_ptx(
        ptx, address, inside, result_types=[word] * words, has_side_effects=ordered
    )
    packed = vector.from_elements(ir.VectorType.get((words,), word), loaded)
    element = mgpu.utils.dtype_to_ir_type(filler.dtype)
    return mgpu.utils.bitcast(packed, ir.VectorType.get(filler.shape, element))


def write(address: ir.Value, inside: ir.Value, value: ir.Value, caching: str) -> None:
    if (size := mgpu.utils.bytewidth(value.type)) > 16:
        half, middle = ir.VectorType(value.type).shape[0] // 2, mgpu.c(size // 2, address.type)
        write(address, inside, mgpu.utils.vector_slice(value, slice(0, half)), caching)
        second = mgpu.utils.vector_slice(value, slice(half, None))
        return write(arith.addi(address, middle), inside, second, caching)
    word, words, kind, names = _access(size)
    packed = mgpu.utils.bitcast(value, ir.VectorType.get((words,), word))
    parts = [vector.extract(packed, [], [i]) for i in range(words)]
    ptx = f"st.global.{caching}.{kind} [${words}], {names};"
    mgpu.utils.inline_ptx(ptx, *parts, address, predicate=inside)


def _access(size: int) -> tuple[ir.Type, int, str, str]:
    """For so many bytes: the type of a word, how many there are, and their PTX type and list."""
    bits, words = min(8 * size, 32), max(size // 4, 1)
    names = ", ".join(f"${i}" for i in range(words))
    kind = f"v{words}.b32" if words > 1 else f"b{bits}"
    return ir.IntegerType.get_signless(bits), words, kind, f"{{{names}}}"
