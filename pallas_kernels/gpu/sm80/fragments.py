"""Matrices in registers, and their multiplication by `mma`.

`mma` works on *fragments* of 8 rows by 16 bytes, each in one register of a warp's 32 threads. A
matmul of 16 by 8 by 16 takes four from its left operand, two from its right, and adds to two.
"""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.mosaic import WGMMA, filled
from pallas_kernels.target import Target

DEPTH = 16  # Values of K in one instruction.


@dataclasses.dataclass(frozen=True)
class Partition:
    """How a matrix is partitioned among four warps.

    They take `rows` by 16 bytes in turn, or each gets all of it.
    """

    rows: int  # 16 for a left operand or sums, 8 for a right operand, which is held as [N, K].
    axis: int | None  # The axis along which the warps take turns.
    pack: int = 2  # Values in a thread's register.

    @property
    def tile(self) -> tuple[int, int]:
        """The part of the matrix that the warps take in one round."""
        return self.rows * (4 if self.axis == 0 else 1), self.pack * (16 if self.axis == 1 else 4)

    @property
    def layout(self) -> Any:
        if self == TALL.sums:
            return WGMMA
        columns = 4 * self.pack
        levels = dict.fromkeys((self.tile, (self.rows, columns), (8, columns)))
        warps = plgpu.Replicated(4) if self.axis is None else self.axis - 1 - 2 * len(levels)
        tiling = plgpu.Tiling((*levels, (self.pack,)))
        return plgpu.Layout.TILED(tiling, (warps,), lane_dims=(-3, -2), vector_dim=-1)

    def corners(self, shape: tuple[int, ...]) -> list[tuple[int, int]]:
        """Returns where each of the first warp's fragments starts, in its registers' order."""
        rounds = (range(0, size, step) for size, step in zip(shape, self.tile, strict=True))
        places = itertools.product(*rounds, range(0, self.rows, 8))
        return [(row + half, column) for row, column, half in places]

    def warp_corner(self) -> tuple[ptx.Int, ptx.Int]:
        """Returns the offset of this warp's fragments from the first warp's."""
        warp = ptx.thread() >> 5 & 3
        return warp * self.rows * (self.axis == 0), warp * 4 * self.pack * (self.axis == 1)

    def own_corner(self, width: int) -> tuple[ptx.Int, ptx.Int]:
        """Returns the row and column of this thread's first access. Four threads share a row."""
        row, column = self.warp_corner()
        thread = ptx.thread()
        return row + (thread >> 2 & 7), column + (thread & 3) * width

    def by_corner(self, matrix: ptx.Array) -> dict[tuple[int, int], ptx.Value]:
        return dict(zip(self.corners(matrix.shape), ptx.registers(matrix).flat, strict=True))

    def of_type(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return plgpu.ShapeDtypeStruct(shape, dtype, layout=self.layout)


class Warps(NamedTuple):
    """How four warps share a matmul."""

    left: Partition
    right: Partition
    sums: Partition

    def zeros(self, rows: int, columns: int) -> jax.Array:
        return filled((rows, columns), 0, self.sums.layout)

    def multiply(
        self, sums: jax.Array, left: jax.Array, right: jax.Array, target: Target
    ) -> jax.Array:
        """Returns `sums + left @ right.T`, in float32."""
        if target.interpret:
            return sums + left.astype(jnp.float32) @ right.T.astype(jnp.float32)
        kind = "bf16" if left.dtype == jnp.bfloat16 else "f16"
        instruction = (
            f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
            "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
        )

        @plgpu.inline_mgpu(
            arg_types=(self.sums.layout, self.left.layout, self.right.layout),
            return_type=self.sums.of_type(sums.shape, jnp.float32),
        )
        def mma(_: Any, *matrices: ptx.Array) -> ptx.Array:
            c, a, b = map(Partition.by_corner, (self.sums, self.left, self.right), matrices)
            corners = sorted(self.sums.corners(sums.shape)[::2], key=lambda corner: corner[::-1])
            for k, (m, n) in itertools.product(range(0, left.shape[1], DEPTH), corners):
                factors = a[m, k], a[m + 8, k], a[m, k + 8], a[m + 8, k + 8], b[n, k], b[n, k + 8]
                results = ptx.asm(
                    instruction,
                    *map(ptx.word, factors),
                    *ptx.elements(c[m, n]),
                    *ptx.elements(c[m + 8, n]),
                    floats=4,
                    convergent=True,
                )
                c[m, n] = ptx.vector_like(c[m, n], results[:2])
                c[m + 8, n] = ptx.vector_like(c[m, n], results[2:])
            return ptx.array(list(c.values()), self.sums.layout, sums.shape, jnp.float32)

        return mma(sums, left, right)


# Each warp has rows of its own and reads all of the right operand, as with wgmma; or the converse.
TALL = Warps(left=Partition(16, axis=0), right=Partition(8, axis=None), sums=Partition(16, axis=0))
WIDE = Warps(left=Partition(16, axis=None), right=Partition(8, axis=0), sums=Partition(16, axis=1))


def transposed(fragment: ptx.Value) -> ptx.Value:
    """Transposes one fragment of 16-bit values, in inline code."""
    instruction = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
    return ptx.asm(instruction, ptx.word(fragment), words=1, convergent=True)[0]


def add_warp_products(
    sums: jax.Array, left: jax.Array, right: jax.Array, target: Target
) -> jax.Array:
    """Returns `sums + left @ right` for each warp's own 16 × 16 matrices, stacked as `[64, 16]`."""
    if target.interpret:
        a, b = (x.astype(jnp.float32).reshape(-1, DEPTH, DEPTH) for x in (left, right))
        return sums + (a @ b).reshape(sums.shape)
    square = DEPTH, DEPTH

    # The layout says that all warps hold the same right operand, but `mma` never relies on that.
    @plgpu.inline_mgpu(arg_types=(WGMMA,), return_type=TALL.right.of_type(square, right.dtype))
    def turn(_: Any, matrix: ptx.Array) -> ptx.Array:
        own = TALL.sums.by_corner(matrix)
        fragments = [transposed(own[k, n]) for n, k in TALL.right.corners(square)]
        return ptx.array(fragments, TALL.right.layout, square, right.dtype)

    return TALL.multiply(sums, left, turn(right), target)
