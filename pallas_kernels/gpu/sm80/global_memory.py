"""A matrix in global memory, which each thread addresses by itself, minding its edges."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.mosaic import Index, Ref, take
from pallas_kernels.gpu.sm80.fragments import TALL, Partition, transposed
from pallas_kernels.target import Target

type Access = tuple[ptx.Value, ptx.Value]  # An address, and whether it is in bounds.


@dataclasses.dataclass(frozen=True)
class GlobalMatrix:
    """The matrix in `ref` from `start` on, with rows along `axis` and columns along the last.

    What lies past the array's end, or from row `end` on, reads as zero and is not written. Rows
    must be whole multiples of 16 bytes.
    """

    ref: Ref
    start: tuple[Index, ...]
    axis: int = -2
    end: Index | None = None

    @property
    def scalars(self) -> list[jax.Array]:
        """The start and the last row, in the form that `places` takes."""
        end = self.ref.shape[self.axis] if self.end is None else self.end
        return [jnp.int32(each) for each in (*self.start, end)]

    def places(
        self, memory: ptx.Value, scalars: Sequence[ptx.Int], row: ptx.Int, column: ptx.Int
    ) -> Callable[[int, int], Access]:
        """Returns a function for the places at fixed distances from a thread's own.

        It is called in inline code.
        """
        *indices, end = scalars
        indices[self.axis] += row
        indices[-1] += column
        address, strides = ptx.address(memory, list(map(ptx.value, indices)))
        rows_left = end - indices[self.axis]
        columns_left = -indices[-1] + self.ref.shape[-1]

        def place(down: int, across: int) -> Access:
            offset = down * strides[self.axis] + across * strides[-1]
            inside = (rows_left > down) & (columns_left > across)
            return ptx.advanced(address, offset), ptx.value(inside)

        return place

    def simulated(self, shape: tuple[int, ...]) -> jax.Array:
        return take(self.ref[...], self._every_index(shape))

    def load(self, shape: tuple[int, ...], partition: Partition, target: Target) -> jax.Array:
        if target.interpret:
            return self.simulated(shape)
        zeros = np.zeros(partition.pack, self.ref.dtype)

        @plgpu.inline_mgpu(
            arg_types=(ptx.READ_ONLY, ptx.scalar_types(self.scalars)),
            return_type=partition.of_type(shape, self.ref.dtype),
        )
        def read(_: Any, memory: ptx.Value, scalars: list[ptx.Int]) -> ptx.Array:
            place = self.places(memory, scalars, *partition.own_corner(partition.pack))
            registers = [
                ptx.read(*place(*corner), zeros, "nc") for corner in partition.corners(shape)
            ]
            return ptx.array(registers, partition.layout, shape, self.ref.dtype)

        return read(self.ref, self.scalars)

    def prefetch(self, shape: tuple[int, int], target: Target) -> Callable[[], jax.Array]:
        """Starts loading a matrix in wgmma's layout, and returns a function that finishes.

        Each of a row's four threads reads one fragment's 16 bytes, and they swap only at the end.
        Wider values would hold too many registers meanwhile, so they are read at the end.
        """
        partition = TALL.sums
        dtype = self.ref.dtype
        if target.interpret or dtype.itemsize != 2 or shape[1] % 32:
            return lambda: self.load(shape, partition, target)
        corners = partition.corners(shape)
        kind = partition.of_type(shape, dtype)
        fours = [[(r, c + i) for i in range(0, 32, 8)] for r, c in corners if c % 32 == 0]

        def array(registers: Iterable[Sequence[ptx.Value]]) -> ptx.Array:
            by_corner = dict(zip(chain(*fours), chain(*registers), strict=True))
            return ptx.array([by_corner[each] for each in corners], partition.layout, shape, dtype)

        @plgpu.inline_mgpu(
            arg_types=(ptx.READ_ONLY, ptx.scalar_types(self.scalars)), return_type=kind
        )
        def read(_: Any, memory: ptx.Value, scalars: list[ptx.Int]) -> ptx.Array:
            place = self.places(memory, scalars, *partition.own_corner(8))
            zeros = np.zeros(8, dtype)
            return array(ptx.words(ptx.read(*place(*four[0]), zeros, "nc", True)) for four in fours)

        @plgpu.inline_mgpu(arg_types=(partition.layout,), return_type=kind)
        def swap(_: Any, matrix: ptx.Array) -> ptx.Array:
            own = partition.by_corner(matrix)
            return array(ptx.transposed_in_fours([own[each] for each in four]) for four in fours)

        return functools.partial(swap, read(self.ref, self.scalars))

    def store(self, value: jax.Array, partition: Partition, target: Target) -> None:
        value = value.astype(self.ref.dtype)
        if target.interpret:
            self.ref[...] = self.ref[...].at[self._every_index(value.shape)].set(value, mode="drop")
            return
        in_fours = value.dtype.itemsize == 2 and partition.axis == 0 and value.shape[1] % 32 == 0

        @plgpu.inline_mgpu(
            arg_types=(plgpu.RefType(), ptx.scalar_types(self.scalars), partition.layout)
        )
        def write(_: Any, memory: ptx.Value, scalars: list[ptx.Int], matrix: Any) -> None:
            place = self.places(
                memory, scalars, *partition.own_corner(8 if in_fours else partition.pack)
            )
            for (row, column), register in (fragments := partition.by_corner(matrix)).items():
                if not in_fours:
                    ptx.write(*place(row, column), register, "wb")
                elif column % 32 == 0:
                    four = [fragments[row, column + i] for i in range(0, 32, 8)]
                    # Each of a row's four threads then writes one fragment's 16 bytes.
                    ptx.write(*place(row, column), ptx.joined(ptx.transposed_in_fours(four)), "wb")

        write(self.ref, self.scalars, value)

    def store_transposed(self, value: jax.Array, partition: Partition, target: Target) -> None:
        """Writes the transpose of `value`, in 16 bits."""
        value = value.astype(self.ref.dtype)
        if target.interpret:
            return self.store(value.T, partition, target)

        @plgpu.inline_mgpu(
            arg_types=(plgpu.RefType(), ptx.scalar_types(self.scalars), partition.layout)
        )
        def write(_: Any, memory: ptx.Value, scalars: list[ptx.Int], matrix: Any) -> None:
            left, top = partition.warp_corner()
            thread = ptx.thread()
            place = self.places(memory, scalars, top + (thread >> 2 & 7), left + (thread & 3) * 2)
            for (row, column), register in partition.by_corner(matrix).items():
                ptx.write(*place(column, row), transposed(register), "wb")

        write(self.ref, self.scalars, value)

    def _every_index(self, shape: tuple[int, ...]) -> tuple[jax.Array, ...]:
        *indices, end = self.scalars
        rows = indices[self.axis] + jnp.arange(shape[0])[:, None]
        indices[self.axis] = jnp.where(rows < end, rows, self.ref.shape[self.axis])
        indices[-1] += jnp.arange(shape[1])
        return tuple(indices)
