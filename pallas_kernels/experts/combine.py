"""Sums chosen rows in a fixed order. No atomic is involved, so the result is repeatable."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.gpu import elementwise
from pallas_kernels.gpu.mosaic import Ref
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.target import Target


@functools.partial(jax.jit, static_argnames="target")
def combine(
    rows: jax.Array,
    places: jax.Array,
    shares: jax.Array | None,
    residual: jax.Array | None,
    target: Target,
) -> jax.Array:
    """`residual + (shares[..., None] * rows[places]).sum(1)`, less the places out of bounds."""
    count, k = places.shape

    def body(tile: Registers, where: tuple[jax.Array, ...], *refs: Ref) -> None:
        (token, column), (rows, places, shares, residual, result) = where, refs
        own = [tile.starts.load(places, token, j, fill=-1) for j in range(k)]
        loaded = [tile.load(rows, place, column) for place in own]
        total = tile.full(0) if residual is None else tile.load(residual, token, column)
        for j, part in enumerate(loaded):
            part = part.astype(jnp.float32)
            if shares is not None:
                part *= tile.per_vector(tile.starts.load(shares, token, j))
            total = total.astype(jnp.float32) + part
        tile.store(result, token, column, value=total)

    out = jax.ShapeDtypeStruct((count, rows.shape[1]), rows.dtype)
    kernel = elementwise.launch(
        body, target, name="combine_experts", out_type=out, over=out, vectors=max(4 // k, 1)
    )
    return kernel(rows, places, shares, residual)
