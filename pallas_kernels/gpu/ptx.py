"""Helpers for inline code, where a kernel drops from Pallas to one thread's instructions.

This is the only module that uses JAX's unstable API: Mosaic GPU's utilities, the fields of its
`FragmentedArray`, and MLIR. Those names are looked up only while a kernel is lowered, so a JAX
that has moved one still imports this package and runs the XLA path.
"""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)


mgpu = _LazyModule("jax.experimental.mosaic.gpu")
ir = _LazyModule("jaxlib.mlir.ir")
arith, gpu, llvm, vector = (
    _LazyModule(f"jaxlib.mlir.dialects.{name}") for name in ("arith", "gpu", "llvm", "vector")
)

type Value = Any  # An MLIR value: one of a thread's registers, an address, or a ref's memory.
type Array = Any  # A `FragmentedArray`: a tile, as the registers that one thread holds of it.
type Int = Any  # A thread's own 32-bit integer, with Python's operators.

SCALAR = plgpu.Layout.WG_SPLAT(())
# `write` is new in JAX 0.12, which takes any other ref for one that is written.
READ_ONLY = plgpu.RefType(
    **dict[str, Any]({"write": False} if hasattr(plgpu.RefType, "write") else {})
)
# Copies 16 bytes, or writes zeros if $2 is false.
COPY_OR_ZEROS = "cp.async.cg.shared.global.L2::128B [$0], [$1], 16, !$2;"


def scalar_types(scalars: Sequence[Any]) -> list[Any]:
    return [SCALAR] * len(scalars)


def value(x: Int) -> Value:
    return x.registers.item()


def thread() -> Int:
    """Returns this thread's place in its thread block."""
    return _int(mgpu.utils.thread_idx())


def array(registers: Sequence[Value], layout: Any, shape: tuple[int, ...], dtype: Any) -> Array:
    """Gives a thread's registers, of any type that has the right size, back to Pallas."""
    layout = layout.to_mgpu()
    kind = layout.registers_element_type(mgpu.utils.dtype_to_ir_type(dtype))
    vectors = np.fromiter((mgpu.utils.bitcast(each, kind) for each in registers), object)
    return mgpu.FragmentedArray(
        _registers=vectors.reshape(layout.registers_shape(shape)),
        _layout=layout,
        _is_signed=mgpu.utils.is_signed(jnp.dtype(dtype)),
    )


def registers(tile: Array) -> np.ndarray:
    """Returns a thread's registers of a tile.

    Each is a vector, and the layout gives their order.
    """
    return tile.registers


def as_int(condition: Int) -> Int:
    """Returns 1 where the condition holds, and 0 elsewhere."""
    # In JAX 0.11, `astype` would start ptxas each time, to ask for its version.
    return _int(arith.extui(_word(), value(condition)))


def asm(code: str, *operands: Value, words: int = 0, floats: int = 0, **options: Any) -> Any:
    """Emits inline PTX whose results, from `$0` on, are this many 32-bit `words` or `floats`."""
    if results := [_word()] * words + [ir.F32Type.get()] * floats:
        options["result_types"] = results
    return mgpu.utils.inline_ptx(code, *operands, **options)


def block_barrier() -> None:
    gpu.barrier()


def warpgroup_barrier() -> None:
    mgpu.utils.warpgroup_barrier()


def word(register: Value) -> Value:
    """Reinterprets a register of 32 bits as an integer."""
    return mgpu.utils.bitcast(register, _word())


def words(register: Value) -> list[Value]:
    count = mgpu.utils.bytewidth(register.type) // 4
    return elements(mgpu.utils.bitcast(register, ir.VectorType.get((count,), _word())))


def vector_like(register: Value, values: Sequence[Value]) -> Value:
    return vector.from_elements(register.type, values)


def vector_of(values: Sequence[Value]) -> Value:
    return vector.from_elements(ir.VectorType.get((len(values),), values[0].type), values)


def permuted(register: Value, order: Sequence[int]) -> Value:
    return vector.shuffle(register, register, order)


def transposed_in_fours(fragments: Sequence[Value]) -> list[Value]:
    """Swaps 32-bit registers among four threads, so that thread i has each one's ith."""
    parts = list(map(word, fragments))
    for bit, pairs in (1, ((0, 1), (2, 3))), (2, ((0, 2), (1, 3))):
        upper = value((thread() & bit) > 0)
        for i, j in pairs:
            taken = mgpu.utils.shfl_bfly(arith.select(upper, parts[i], parts[j]), bit)
            parts[i] = arith.select(upper, taken, parts[i])
            parts[j] = arith.select(upper, parts[j], taken)
    return [mgpu.utils.bitcast(x, fragments[0].type) for x in parts]


def joined(registers: Sequence[Value]) -> Value:
    return mgpu.utils.vector_concat(registers)


def parts(register: Value, count: int) -> list[Value]:
    """Splits a vector register into `count` equal vectors."""
    if count == 1:
        return [register]
    size = ir.VectorType(register.type).shape[0] // count
    return [
        mgpu.utils.vector_slice(register, slice(i * size, (i + 1) * size)) for i in range(count)
    ]


def elements(register: Value) -> list[Value]:
    return [vector.extract(register, [], [i]) for i in range(ir.VectorType(register.type).shape[0])]


def dot(left: Sequence[Value], right: Sequence[Value], start: Value) -> Value:
    """Adds products to a vector of one float32, and keeps subnormal factors."""
    [total] = elements(start)
    for a, b in zip(left, right, strict=True):
        total = llvm.intr_fma(a, b, total)
    return vector.broadcast(start.type, total)


def keep_order() -> None:
    """Stops ptxas from moving instructions past here, as it does even past a barrier.

    It puts loads off to save registers, or starts all arithmetic early and uses them all up. But it
    moves nothing across a loop, and cannot know that only a GPU with no SMs repeats this one.
    """
    [sms] = asm("mov.u32 $0, %nsmid;", words=1)
    code = "{ .reg .pred p; setp.eq.u32 p, $0, 0; again: @p bar.warp.sync -1; @p bra again; }"
    asm(code, sms, has_side_effects=True)


def shared_address(memory: Value) -> Int:
    return _int(llvm.ptrtoint(_word(), mgpu.utils.memref_ptr(memory)))


def address(memory: Value, indices: Sequence[Value]) -> tuple[Value, list[int]]:
    """Returns where a value lies in global memory, and the array's strides in bytes."""
    kind = ir.MemRefType(memory.type)
    i64 = ir.IntegerType.get_signless(64)
    itemsize = mgpu.utils.bytewidth(kind.element_type)
    strides = [stride * itemsize for stride in kind.get_strides_and_offset()[0]]
    place = llvm.ptrtoint(i64, mgpu.utils.memref_ptr(memory))
    for index, stride in zip(indices, strides, strict=True):
        place = arith.addi(place, arith.muli(arith.extsi(i64, index), mgpu.c(stride, i64)))
    return place, strides


def advanced(address: Value, offset: int) -> Value:
    return arith.addi(address, mgpu.c(offset, address.type))


def in_bounds(memory: Value, indices: Sequence[Value]) -> Value:
    checks = (
        arith.cmpi(arith.CmpIPredicate.ult, index, mgpu.c(size, _word()))
        for index, size in zip(indices, ir.MemRefType(memory.type).shape, strict=True)
    )
    return functools.reduce(arith.andi, checks)


def copy_chunk(destination: Value, memory: Value, rows: Array, i: int, column: Int) -> None:
    """Starts copying 16 bytes of `memory[0]`, from a thread's `i`th row, or zeros if outside."""
    place = [mgpu.c(0, _word()), word(rows.registers.flat[i]), value(column)]
    asm(COPY_OR_ZEROS, destination, address(memory, place)[0], in_bounds(memory, place))


def read(
    address: Value, inside: Value, filler: np.ndarray, caching: str, ordered: bool = False
) -> Value:
    """Loads a vector from global memory, or gives `filler` if it is not `inside`.

    The compiler moves no `ordered` load across a barrier or a store.
    """
    if filler.nbytes > 16:
        half = filler[: len(filler) // 2]
        middle = mgpu.c(filler.nbytes // 2, address.type)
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


def write(address: Value, inside: Value, value: Value, caching: str) -> None:
    if (size := mgpu.utils.bytewidth(value.type)) > 16:
        half = ir.VectorType(value.type).shape[0] // 2
        middle = mgpu.c(size // 2, address.type)
        write(address, inside, mgpu.utils.vector_slice(value, slice(0, half)), caching)
        second = mgpu.utils.vector_slice(value, slice(half, None))
        return write(arith.addi(address, middle), inside, second, caching)
    word, words, kind, names = _access(size)
    packed = mgpu.utils.bitcast(value, ir.VectorType.get((words,), word))
    parts = [vector.extract(packed, [], [i]) for i in range(words)]
    ptx = f"st.global.{caching}.{kind} [${words}], {names};"
    mgpu.utils.inline_ptx(ptx, *parts, address, predicate=inside)


def _int(register: Value) -> Int:
    return mgpu.FragmentedArray.splat(register, (), is_signed=True)


def _word() -> Any:
    return ir.IntegerType.get_signless(32)


def _access(size: int) -> tuple[Any, int, str, str]:
    """Returns, for an access of `size` bytes, its word type and count, PTX type and operands."""
    bits = min(8 * size, 32)
    words = max(size // 4, 1)
    names = ", ".join(f"${i}" for i in range(words))
    kind = f"v{words}.b32" if words > 1 else f"b{bits}"
    return ir.IntegerType.get_signless(bits), words, kind, f"{{{names}}}"
