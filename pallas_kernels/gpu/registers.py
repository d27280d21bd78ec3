"""A tile in one warpgroup's registers, whose threads address global memory each by itself.

The memory-bound kernels are written on this. It needs no TMA, so it suits any GPU from Ampere on,
and an access out of bounds is skipped, so no shape needs padding.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.mosaic import THREADS, Index, Ref, filled, spread, take
from pallas_kernels.target import Target

type _Access = tuple[ptx.Value, ptx.Value]


def widest_vector(width: int, itemsize: int) -> int:
    """Returns how many values of a row one aligned access of up to 16 bytes can hold."""
    return math.gcd(width, 16 // itemsize)


@dataclasses.dataclass(frozen=True)
class Registers:
    """The layout of a tile in one warpgroup's registers, with loads and stores for it.

    Neighbouring threads hold neighbouring vectors of a row, so that their accesses coalesce.
    """

    lanes: int  # Threads that share a row: 4, 8, 16, 32 or all 128.
    vectors: int  # Vectors that each thread holds.
    vector: int  # Values in one vector.
    target: Target
    streams: bool = False  # Its accesses are marked evict-first.
    ordered: bool = False  # Its loads stay where they are written, and may see the kernel's stores.
    stack: int = 1  # Rows that each thread has a part in.
    aligned: bool = True  # Otherwise each value of a vector is accessed, and skipped, by itself.

    @property
    def shape(self) -> tuple[int, int]:
        return THREADS // self.lanes * self.stack, self.lanes * self.vectors * self.vector

    @property
    def layout(self) -> Any:
        rows = THREADS // self.lanes
        across = self.lanes * self.vector
        tiling: tuple[tuple[int, ...], ...]
        if rows == 1:
            tiling = (1, across), (across // 4,)
            warps = -3
            lanes = [-2]
        elif rows == 4:
            tiling = ((4, across),)
            warps = -3
            lanes = [-2]
        else:
            tiling = (rows, across), (rows // 4, across)
            warps = -5
            lanes = [-3, -2]
        tiles = plgpu.Tiling((*tiling, (self.vector,)))
        return plgpu.Layout.TILED(tiles, (warps,), lane_dims=tuple(lanes), vector_dim=-1)

    @property
    def starts(self) -> "Registers":
        """The tile that has one value for each vector of this one. Indices live in it."""
        return dataclasses.replace(self, vector=1)

    @property
    def transposed(self) -> "Registers":
        """The tile that `transpose` gives."""
        return dataclasses.replace(self, vector=self.stack, stack=self.vector)

    def iota(self, axis: int) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, self.shape, axis, layout=self.layout)

    def full(self, value: Any, dtype: Any = jnp.float32) -> jax.Array:
        return filled(self.shape, value, self.layout, dtype)

    def per_row(self, values: jax.Array) -> jax.Array:
        return spread(values, self.shape, 0, self.layout)

    def per_vector(self, values: jax.Array) -> jax.Array:
        """Repeats each value of a tile like `starts` over its vector."""
        if self.target.interpret:
            return jnp.repeat(values, self.vector, axis=1)
        return self._shuffled(values, self.starts.layout, [0] * self.vector)

    def swap_neighbours(self, values: jax.Array) -> jax.Array:
        """Exchanges columns 0 and 1, 2 and 3, and so on. The vectors must be of an even size."""
        return self.permuted(values, [i ^ 1 for i in range(self.vector)])

    def permuted(self, values: jax.Array, order: list[int]) -> jax.Array:
        """Gives each vector's values this order."""
        if self.target.interpret:
            columns = jnp.unstack(values.reshape(-1, self.vector), axis=1)
            return jnp.stack([columns[i] for i in order], axis=1).reshape(self.shape)
        return self._shuffled(values, self.layout, order)

    def transpose(self, values: jax.Array) -> jax.Array:
        """Transposes what each thread holds, which must be a stack of single vectors."""
        layout = self.transposed.layout
        shape = self.transposed.shape
        if self.target.interpret:
            by_thread = values.reshape(self.stack, -1, self.lanes, self.vector)
            return by_thread.swapaxes(0, 3).reshape(shape)

        @plgpu.inline_mgpu(
            arg_types=(self.layout,),
            return_type=plgpu.ShapeDtypeStruct(shape, values.dtype, layout=layout),
        )
        def swap(_: Any, tile: ptx.Array) -> Any:
            columns = zip(*map(ptx.elements, ptx.registers(tile).flat), strict=True)
            return ptx.array(list(map(ptx.vector_of, columns)), layout, shape, values.dtype)

        return swap(values)

    def dot(self, a: jax.Array, b: jax.Array, start: jax.Array) -> jax.Array:
        """Adds the product of each two float32 vectors to `start`, a tile like `starts`.

        If `b` has no stack, it repeats for each row of `a`'s.
        """
        if self.target.interpret:
            products = a * jnp.tile(b, (len(a) // len(b), 1))
            return start + products.reshape(*start.shape, self.vector).sum(axis=2)

        @plgpu.inline_mgpu(
            arg_types=(self.layout, self.layout, self.starts.layout),
            return_type=plgpu.ShapeDtypeStruct(start.shape, start.dtype, layout=self.starts.layout),
        )
        def accumulate(_: Any, *tiles: ptx.Array) -> Any:
            left, right, totals = (ptx.registers(each).flat for each in tiles)
            lefts = map(ptx.elements, left)
            sums = map(ptx.dot, lefts, itertools.cycle(map(ptx.elements, right)), totals)
            return ptx.array(list(sums), self.starts.layout, start.shape, start.dtype)

        return accumulate(a, b, start)

    def thread_sums(self, values: jax.Array) -> jax.Array:
        """Adds up what each thread holds of a float32 tile, into `[rows, lanes]`."""
        one = dataclasses.replace(self, vectors=1)
        width = one.shape[1]
        parts = (values[:, i : i + width] for i in range(0, self.shape[1], width))
        total = functools.reduce(jnp.add, parts)
        return one.dot(total, one.full(1), one.starts.full(0))

    def load(self, ref: Ref, *indices: Index, fill: float = 0) -> jax.Array:
        """Reads the vectors that start at `ref[indices]`, and `fill` for those out of bounds.

        A vector must be aligned to its size, and lie wholly inside or outside the last axis.
        """
        arrays = self._arrays(indices)
        if self.target.interpret:
            return take(ref[...], self._every_index(arrays), fill)

        @plgpu.inline_mgpu(
            arg_types=(ptx.READ_ONLY, *[self.starts.layout] * len(arrays)),
            return_type=plgpu.ShapeDtypeStruct(self.shape, ref.dtype, layout=self.layout),
        )
        def read(_: Any, memory: ptx.Value, *indices: ptx.Array) -> Any:
            filler = np.full(self.vector if self.aligned else 1, fill, ref.dtype)
            caching = "cs" if self.streams else "weak" if self.ordered else "nc"
            loaded = [
                ptx.joined([ptx.read(*place, filler, caching, self.ordered) for place in vector])
                for vector in self._accesses(memory, indices)
            ]
            return ptx.array(loaded, self.layout, self.shape, ref.dtype)

        return read(ref, *arrays)

    def store(self, ref: Ref, *indices: Index, value: jax.Array) -> None:
        """Writes the vectors that start at `ref[indices]`, and drops those out of bounds."""
        arrays = self._arrays(indices)
        value = value.astype(ref.dtype)
        if self.target.interpret:
            ref[...] = (
                ref[...]
                .at[self._every_index(arrays)]
                .set(value, mode="drop", wrap_negative_indices=False)
            )
            return

        @plgpu.inline_mgpu(
            arg_types=(plgpu.RefType(), self.layout, *[self.starts.layout] * len(arrays))
        )
        def write(_: Any, memory: ptx.Value, value: Any, *indices: ptx.Array) -> None:
            vectors = zip(self._accesses(memory, indices), ptx.registers(value).flat, strict=True)
            for places, register in vectors:
                for place, part in zip(places, ptx.parts(register, len(places)), strict=True):
                    ptx.write(*place, part, "cs" if self.streams else "wb")

        write(ref, value, *arrays)

    def prefetch(self, ref: Ref, *indices: Index) -> None:
        """Asks L2 for the lines at `ref[indices]`, which takes no registers."""
        if self.target.interpret:
            return

        @plgpu.inline_mgpu(arg_types=(ptx.READ_ONLY, *[self.starts.layout] * len(indices)))
        def ask(_: Any, memory: ptx.Value, *indices: ptx.Array) -> None:
            for address, inside in _places(memory, indices):
                ptx.asm("prefetch.global.L2 [$0];", address, predicate=inside)

        ask(ref, *self._arrays(indices))

    def _shuffled(self, values: jax.Array, layout: Any, order: list[int]) -> jax.Array:
        @plgpu.inline_mgpu(
            arg_types=(layout,),
            return_type=plgpu.ShapeDtypeStruct(self.shape, values.dtype, layout=self.layout),
        )
        def shuffle(_: Any, tile: ptx.Array) -> Any:
            vectors = [ptx.permuted(each, order) for each in ptx.registers(tile).flat]
            return ptx.array(vectors, self.layout, self.shape, values.dtype)

        return shuffle(values)

    def _accesses(self, memory: ptx.Value, indices: Sequence[ptx.Array]) -> list[Sequence[_Access]]:
        """Returns the places at which each of a thread's vectors is read or written."""
        *leading, last = indices
        columns = [last] if self.aligned else [last + i for i in range(self.vector)]
        return list(zip(*(_places(memory, [*leading, each]) for each in columns), strict=True))

    def _arrays(self, indices: Sequence[Index]) -> list[jax.Array]:
        return [jnp.asarray(i) if jnp.ndim(i) else self.starts.full(i, jnp.int32) for i in indices]

    def _every_index(self, indices: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        *leading, last = map(self.per_vector, indices)
        return *leading, last + self.iota(1) % self.vector


def _places(memory: ptx.Value, indices: Sequence[ptx.Array]) -> Iterator[_Access]:
    """Yields the address of each of a thread's vectors, and whether it is in bounds."""
    for registers in zip(*(ptx.registers(index).flat for index in indices), strict=True):
        place = list(map(ptx.word, registers))
        yield ptx.address(memory, place)[0], ptx.in_bounds(memory, place)
