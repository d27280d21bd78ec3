"""Matrices in shared memory: `cp.async` fills them, and `ldmatrix` reads them as fragments.

A kernel calls `Shared.fetch` for some, `Copies.commit` to close that group of copies, and later
`Copies.wait`. Pallas has these instructions too, but its copies cannot pass an array's edge.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.mosaic import SWIZZLED, THREADS, Index, Ref, take
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.gpu.sm80.fragments import Partition
from pallas_kernels.gpu.sm80.global_memory import GlobalMatrix
from pallas_kernels.target import Target

_CHUNK = 16  # Bytes in one copy, and in one row of a fragment.


@dataclasses.dataclass(frozen=True)
class Copies:
    """The asynchronous copies of a whole thread block. The simulator's land at once."""

    target: Target
    warpgroups: int = 1
    barrier: Ref = None  # For the simulator, if there are several warpgroups.
    for_wgmma: bool = False  # Whether Hopper's wgmma reads the 16-bit matrices.

    @staticmethod
    def scratch(target: Target, warpgroups: int) -> Any:
        simulated = target.interpret and warpgroups > 1
        return plgpu.Barrier(num_arrivals=warpgroups) if simulated else None

    def commit(self) -> None:
        if not self.target.interpret:
            plgpu.inline_mgpu()(lambda _: ptx.asm("cp.async.commit_group;"))()

    def drain(self) -> None:
        """Waits for all copies. Loops prefetch past their end, and none may outlive the block."""
        if not self.target.interpret:
            plgpu.inline_mgpu()(lambda _: ptx.asm("cp.async.wait_all;"))()

    def wait(self, in_flight: int = 0) -> None:
        """Waits for all but this many of the latest groups, and for every thread to get here.

        So what the thread block read before this call may be overwritten after it.
        """

        def synchronize(_: Any) -> None:
            ptx.asm(f"cp.async.wait_group {in_flight};")
            if self.for_wgmma:
                ptx.asm("fence.proxy.async.shared::cta;", has_side_effects=True)
            ptx.block_barrier()

        if not self.target.interpret:
            plgpu.inline_mgpu()(synchronize)()
        elif self.warpgroups > 1:
            plgpu.barrier_arrive(self.barrier)
            plgpu.barrier_wait(self.barrier)

    def storing(self, store: Callable[[], None]) -> None:
        """Calls `store`, in turns if simulated, since there a store rewrites its whole array."""
        if self.barrier is None:
            return store()

        @pl.loop(0, self.warpgroups)
        def _(turn: jax.Array) -> None:
            pl.when(turn == lax.axis_index("warpgroup"))(store)
            self.wait()


@dataclasses.dataclass(frozen=True)
class Shared:
    """One matrix of a stack `[slots, rows, columns]`. Rows are 32 or 64 bytes, or n times 128.

    The chunks of each row are permuted, so that those of 8 rows in one column lie in other banks.
    For wgmma, a matrix is also stored in blocks of 8 rows by 128 bytes.
    """

    ref: Ref
    copies: Copies
    slot: Index = 0
    transposed: bool = False  # `load` then reads the transpose.

    def __getitem__(self, slot: Index) -> "Shared":
        return dataclasses.replace(self, slot=slot)

    @property
    def T(self) -> "Shared":
        return dataclasses.replace(self, transposed=not self.transposed)

    def fetch(self, source: GlobalMatrix) -> None:
        """Starts filling the matrix. All of the thread block's threads take part."""
        _, rows, columns = self.ref.shape
        copies = self.copies
        if copies.target.interpret:

            @pl.when(copies.warpgroups == 1 or lax.axis_index("warpgroup") == 0)
            def _() -> None:
                self.ref[self.slot] = source.simulated((rows, columns))

            return
        lanes = min(columns // self._chunk, 8)  # Threads for each row.
        height = THREADS * copies.warpgroups // lanes

        @plgpu.inline_mgpu(
            arg_types=(self._type(), ptx.SCALAR, ptx.READ_ONLY, ptx.scalar_types(source.scalars))
        )
        def copy(_: Any, smem: ptx.Value, slot: ptx.Int, gmem: ptx.Value, scalars: Any) -> None:
            row = ptx.thread() >> lanes.bit_length() - 1
            column = (ptx.thread() & lanes - 1) * self._chunk
            address = self._addresses(smem, slot, row, column)
            place = source.places(gmem, scalars, row, column)
            passes = range(0, rows, height), range(0, columns, lanes * self._chunk)
            for down, across in itertools.product(*passes):
                origin, inside = place(down, across)
                ptx.asm(
                    ptx.COPY_OR_ZEROS,
                    address(down, across),
                    origin,
                    inside,
                    predicate=ptx.value(row < rows - down) if down + height > rows else None,
                )

        copy(self.ref, jnp.int32(self.slot), source.ref, source.scalars)

    def gather(self, source: Ref, rows: jax.Array, column: Index) -> None:
        """Starts filling the matrix with chosen rows of `source[0]`. Others read as zeros."""
        width = self.ref.shape[2]
        copies = self.copies
        tile = self.row_tile
        if copies.target.interpret:
            values = take(source[0], (rows[:, :1], column + jnp.arange(width)[None]))
            self.ref[self.slot, pl.ds(self.first_row, len(values))] = values
            return

        @plgpu.inline_mgpu(
            arg_types=(plgpu.RefType(), ptx.READ_ONLY, tile.layout, *[ptx.SCALAR] * 3)
        )
        def copy(_: Any, smem: ptx.Value, gmem: ptx.Value, rows: Any, *scalars: ptx.Int) -> None:
            slot, top, left = scalars
            own = (ptx.thread() & 7) * self._chunk
            address = self._addresses(smem, slot, top + (ptx.thread() >> 3 & 15), own)
            for i, across in itertools.product(range(tile.stack), range(0, width, 8 * self._chunk)):
                ptx.copy_chunk(address(16 * i, across), gmem, rows, i, left + own + across)

        copy(self.ref, source, rows, *map(jnp.int32, (self.slot, self.first_row, column)))

    @property
    def row_tile(self) -> Registers:
        """The tile of `gather`'s row indices. Each warpgroup has a share, from `first_row` on."""
        stack = self.ref.shape[1] // 16 // self.copies.warpgroups
        return Registers(8, 1, 1, self.copies.target, stack=stack)

    @property
    def first_row(self) -> Index:
        warpgroup = lax.axis_index("warpgroup") if self.copies.warpgroups > 1 else 0
        return warpgroup * self.row_tile.shape[0]

    def load(
        self,
        partition: Partition,
        shape: tuple[int, int],
        row: Index,
        column: Index,
        repeat: bool = False,
    ) -> jax.Array:
        """Reads `shape` values from a fragment's corner on.

        With `repeat`, a transposed matrix gives its one `column`, which may be any, 8 times over.
        """
        turn = slice(None, None, -1 if self.transposed else 1)
        if self.copies.target.interpret:
            part = [pl.ds(row, shape[0]), pl.ds(column, 1 if repeat else shape[1])]
            values = self.ref[self.slot, *part[turn]]
            return jnp.broadcast_to(values.T if self.transposed else values, shape)
        # What is known now becomes a constant offset, which costs no register.
        fixed = [x if isinstance(x, int) and not repeat else 0 for x in (row, column)]
        corners = [[fixed[0] + r, fixed[1] + c][turn] for r, c in partition.corners(shape)]

        @plgpu.inline_mgpu(
            arg_types=(self._type(ptx.READ_ONLY), *[ptx.SCALAR] * 3),
            return_type=partition.of_type(shape, self.ref.dtype),
        )
        def read(_: Any, smem: ptx.Value, slot: ptx.Int, *start: ptx.Int) -> ptx.Array:
            top, left = [a + b for a, b in zip(start, partition.warp_corner(), strict=True)][turn]
            if not repeat:
                top += ptx.thread() & 7
            registers: list[ptx.Value] = []
            while count := next((n for n in (4, 2, 1) if n <= len(corners) - len(registers)), 0):
                # Each 8 threads name the rows of one fragment.
                (down, across), *others = corners[len(registers) :][:count]
                own_top = top
                own_left = left
                for i, (r, c) in enumerate(others, 1):
                    chosen = ptx.as_int((ptx.thread() >> 3 & 3) == i)
                    own_top += chosen * (r - down)
                    own_left += chosen * (c - across)
                address = self._addresses(smem, slot, own_top, own_left)(down, across)
                registers += _ldmatrix(address, count, self.transposed)
            return ptx.array(registers, partition.layout, shape, self.ref.dtype)

        starts = (jnp.int32(x - known) for x, known in zip((row, column), fixed, strict=True))
        return read(self.ref, jnp.int32(self.slot), *starts)

    def store(self, value: jax.Array, partition: Partition) -> None:
        """Fills a 16-bit matrix from registers. Other warps may read it after `Copies.wait`."""
        value = value.astype(self.ref.dtype)
        if self.copies.target.interpret:
            self.ref[self.slot] = value
            return

        @plgpu.inline_mgpu(arg_types=(self._type(), ptx.SCALAR, partition.layout))
        def write(_: Any, smem: ptx.Value, slot: ptx.Int, matrix: ptx.Array) -> None:
            address = self._addresses(smem, slot, *partition.own_corner(partition.pack))
            for corner, register in partition.by_corner(matrix).items():
                ptx.asm("st.shared.b32 [$0], $1;", address(*corner), ptx.word(register))

        write(self.ref, jnp.int32(self.slot), value)

    @property
    def _chunk(self) -> int:
        return _CHUNK // self.ref.dtype.itemsize

    @property
    def _is_in_blocks(self) -> bool:
        return self.copies.for_wgmma and self.ref.dtype.itemsize == 2

    def _type(self, plain: Any = None) -> Any:
        """Returns how inline code takes the ref."""
        return SWIZZLED if self._is_in_blocks else plain or plgpu.RefType()

    def _addresses(
        self, smem: ptx.Value, slot: ptx.Int, row: ptx.Int, column: ptx.Int
    ) -> Callable[[int, int], ptx.Value]:
        """Returns a function for the addresses of chunks, whole fragments from (row, column).

        It is called in inline code.
        """
        itemsize = self.ref.dtype.itemsize
        rows = self.ref.shape[1]
        pitch = self.ref.shape[2] * itemsize
        line = min(pitch, 128)  # Chunks are permuted within this many bytes.
        base = ptx.shared_address(smem) + slot * (rows * pitch)
        permutation = ((row & 7) * line >> 7) * _CHUNK
        in_blocks = self._is_in_blocks and pitch > line

        @functools.cache
        def within_line(offset: int) -> ptx.Value:
            byte = column * itemsize + offset ^ permutation
            if not in_blocks:
                return ptx.value(base + (row * pitch + byte))
            block = (row >> 3) * (8 * pitch) + (byte >> 7) * (8 * line)
            return ptx.value(base + (block + (row & 7) * line + (byte & line - 1)))

        def address(down: int, across: int) -> ptx.Value:
            start = within_line(rest := across * itemsize % line)
            return ptx.advanced(
                start, down * pitch + (across * itemsize - rest) * (8 if in_blocks else 1)
            )

        return address


def _ldmatrix(address: ptx.Value, count: int, transposed: bool) -> tuple[ptx.Value, ...]:
    names = ", ".join(f"${i}" for i in range(count))
    return ptx.asm(
        f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16 "
        f"{{{names}}}, [${count}];",
        address,
        words=count,
        has_side_effects=True,  # This keeps it between its barriers.
        convergent=True,
    )
