"""Rounds weights so that their product with typical inputs changes least.

This is GPTQ (Frantar et al., arXiv:2210.17323): one row of K is rounded at a time, and the rows
still to come absorb its error as far as the inputs' correlations allow. Rows go in the order of
their inputs' energy. The grids are fixed beforehand, so the result is stored like any other.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jax.typing import DTypeLike

from pallas_kernels.quant import rounding
from pallas_kernels.quant.quantized import Bits
from pallas_kernels.quant.rounding import Grid
from pallas_kernels.shapes import pad_to_multiple

# This share of the mean energy is added to each input's, so that few samples do not mislead.
_DAMPING = 0.1
_BLOCK = 64  # Rows whose errors are passed on to the rest in one matmul.
_CLIPPINGS = tuple(1 - 0.025 * i for i in range(13))


def clipped_grid(
    groups: jax.Array, energy: jax.Array, bits: Bits, symmetric: bool, dtype: DTypeLike
) -> Grid:
    """Lets each group's grid fall short of its extremes, where the finer steps repay that."""

    def grid(share: jax.Array) -> Grid:
        return rounding.covering(groups * share, bits, symmetric, dtype)

    def error(share: jax.Array) -> jax.Array:
        candidate = grid(share)
        wrong = candidate.decode(candidate.encode(groups, bits)) - groups
        return (wrong**2 * energy).sum(axis=-1, keepdims=True)

    shares = jnp.array(_CLIPPINGS, jnp.float32)
    return grid(shares[lax.map(error, shares).argmin(axis=0)])


@jax.default_matmul_precision("highest")
def compensated_codes(w: jax.Array, grid: Grid, moments: jax.Array, bits: Bits) -> jax.Array:
    """Returns codes for `w[K, N]` on a grid of the same shape, given the inputs' `x.T @ x`."""
    k = len(w)
    order = jnp.argsort(-jnp.diag(moments))
    carry = pad_to_multiple(_carry(moments[order][:, order]), _BLOCK, _BLOCK)
    w, scales, zero_points = (pad_to_multiple(x[order], _BLOCK, 1) for x in (w, *grid))
    scales = jnp.where(scales == 0, 1, scales)  # The padding's scales are 0.

    def round_block(rest: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        def block(x: jax.Array, axis: int = 0) -> jax.Array:
            return lax.dynamic_slice_in_dim(x, start, _BLOCK, axis)

        def round_row(rows: jax.Array, each: Any) -> tuple[jax.Array, Any]:
            index, row_grid, shares = each
            codes = row_grid.encode(rows[index], bits)
            error = rows[index] - row_grid.decode(codes)
            return rows - jnp.outer(shares, error), (codes, error)

        each = jnp.arange(_BLOCK), Grid(block(scales), block(zero_points)), block(block(carry), 1)
        _, (codes, errors) = lax.scan(round_row, block(rest), each)
        return rest - block(carry).T @ errors, codes

    _, codes = lax.scan(round_block, w, jnp.arange(0, len(w), _BLOCK))
    return codes.reshape(w.shape)[:k][jnp.argsort(order)]


def _carry(moments: jax.Array) -> jax.Array:
    """Returns how much of row i's error row j takes.

    That is the Cholesky factor of the moments' inverse, with a unit diagonal.
    """
    identity = jnp.eye(len(moments), dtype=jnp.float32)
    mean = jnp.diag(moments).mean()
    damped = moments / jnp.where(mean > 0, mean, 1) + _DAMPING * identity
    # Factoring in reverse order gives `damped = upper @ upper.T`, with no inverse to round.
    upper = jnp.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    factor = solve_triangular(upper, identity)
    return factor / jnp.diag(factor)[:, None]
