"""Products of 64 rows, for a kernel that has one source for both tiers.

Its operands land by `cp.async`, which can stop at any row. Hopper multiplies them by wgmma, and the
other GPUs and the simulator by `sm80.products`. Either way the sums are in wgmma's layout.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.mosaic import MMA_ROWS, PANEL, SWIZZLED, Ref
from pallas_kernels.gpu.sm80 import products as portable
from pallas_kernels.gpu.sm80.fragments import DEPTH
from pallas_kernels.gpu.sm80.shared_memory import Copies, Shared
from pallas_kernels.shapes import round_up
from pallas_kernels.target import Target

type Term = tuple[jax.Array, jax.Array, Shared]  # It stands for `sums + left @ right`.


def copies(target: Target, warpgroups: int = 1) -> Copies:
    return Copies(target, warpgroups, for_wgmma=not (target.portable or target.interpret))


def padded(size: int, target: Target) -> int:
    """Returns the columns that a matrix of this many takes in registers."""
    return round_up(size, PANEL if copies(target).for_wgmma else DEPTH)


def buffer(slots: int, rows: int, columns: int, dtype: Any, target: Target) -> Any:
    """Returns the type of shared memory for 16-bit matrices, whose rows are padded with zeros."""
    transforms = SWIZZLED.transforms if copies(target).for_wgmma else ()
    return plgpu.SMEM((slots, rows, round_up(columns, PANEL)), dtype, transforms=transforms)


def product(left: Shared, right: Shared, depth: int) -> jax.Array:
    """Returns `left @ right.T`, whose operands have zeros past `depth` columns."""
    if not right.copies.for_wgmma:
        return portable.product(left, right, depth)

    def multiply(sums: Ref) -> jax.Array:
        plgpu.wgmma(sums, _operand(left), _operand(right.T))
        return _awaited(sums[...])

    return pl.run_scoped(multiply, plgpu.ACC((MMA_ROWS, right.ref.shape[1]), jnp.float32))


def add_product(
    sums: jax.Array, left: jax.Array, right: Shared, meanwhile: Callable[[], None] = lambda: None
) -> jax.Array:
    return add_products((sums, left, right), meanwhile=meanwhile)[0]


def add_products(*terms: Term, meanwhile: Callable[[], None] = lambda: None) -> Sequence[jax.Array]:
    """Computes the terms. Hopper starts all of them, and calls `meanwhile` before it waits."""
    if not terms[0][2].copies.for_wgmma:
        meanwhile()
        return [portable.add_product(*term) for term in terms]
    pairs = [(left.astype(right.ref.dtype), right) for _, left, right in terms]

    def add(accumulators: Sequence[Ref]) -> None:
        for sums, (left, right) in zip(accumulators, pairs, strict=True):
            plgpu.wgmma(sums, left, _operand(right))
        meanwhile()

    return _awaited(pl.run_state(add)([plgpu.ACC.init(sums) for sums, _, _ in terms]))


def _awaited[T](sums: T) -> T:
    """Keeps LLVM from using the sums before wgmma's wait, which would make `ptxas` wait early."""
    return jax.lax.optimization_barrier(sums)


def _operand(matrix: Shared) -> Ref:
    ref = matrix.ref.at[matrix.slot]
    return ref.T if matrix.transposed else ref
