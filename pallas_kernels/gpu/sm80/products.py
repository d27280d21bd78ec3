"""Products of matrices in shared memory and in registers, in which each warp has its own rows."""

from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.mosaic import PANEL
from pallas_kernels.gpu.sm80.fragments import DEPTH, TALL
from pallas_kernels.gpu.sm80.shared_memory import Shared
from pallas_kernels.shapes import round_up


def buffer(slots: int, rows: int, like: jax.Array, width: int | None = None) -> Any:
    """Returns the type of shared memory for rows of one head, which is padded with zeros."""
    return plgpu.SMEM((slots, rows, round_up(width or like.shape[-1], PANEL)), like.dtype)


def product(left: Shared, right: Shared, head_dim: int) -> jax.Array:
    """Returns `left @ right.T`, such as the scores of q and k."""
    rows = left.ref.shape[1]
    columns = right.ref.shape[1]
    sums = TALL.zeros(rows, columns)
    target = left.copies.target
    for k in range(0, head_dim, depth := _depth(right, right.ref.shape[2])):
        a = left.load(TALL.left, (rows, depth), 0, k)
        b = right.load(TALL.right, (columns, depth), 0, k)
        sums = TALL.multiply(sums, a, b, target)
    return sums


def add_product(sums: jax.Array, left: jax.Array, right: Shared, column: int = 0) -> jax.Array:
    """Returns `sums + left @ right[:, column:]`, such as with the weights and v."""
    left = left.astype(right.ref.dtype)
    for k in range(0, left.shape[1], depth := _depth(right, left.shape[1])):
        b = right.T.load(TALL.right, (sums.shape[1], depth), column, k)
        sums = TALL.multiply(sums, left[:, k : k + depth], b, right.copies.target)
    return sums


def _depth(right: Shared, whole: int) -> int:
    """Returns how much of K to multiply at once.

    Thin slices save registers on a GPU. The simulator is faster with one thick slice.
    """
    return whole if right.copies.target.interpret else DEPTH
