"""Kernels that move values between tokens and their experts' rows, summing in a fixed order."""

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
    """Returns `residual + (shares[..., None] * rows[places]).sum(1)`, skipping invalid places."""
    count, k = places.shape

    def body(tile: Registers, where: tuple[jax.Array, ...], *refs: Ref) -> None:
        token, column = where
        rows, places, shares, residual, result = refs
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


@functools.partial(jax.jit, static_argnames="target")
def spread(x: jax.Array, places: jax.Array, shares: jax.Array | None, target: Target) -> jax.Array:
    """Computes the transpose of `combine`. It reads each token once, and skips spare rows."""

    def body(tile: Registers, where: tuple[jax.Array, ...], *refs: Ref) -> None:
        token, column = where
        x, places, shares, rows = refs
        values = tile.load(x, token, column).astype(jnp.float32)
        for j in range(places.shape[1]):
            share = 1 if shares is None else tile.per_vector(tile.starts.load(shares, token, j))
            tile.store(
                rows,
                tile.starts.load(places, token, j, fill=places.size),
                column,
                value=values * share,
            )

    over, out = (jax.ShapeDtypeStruct((n, x.shape[1]), x.dtype) for n in (len(x), places.size))
    kernel = elementwise.launch(
        body, target, name="spread_tokens", out_type=out, over=over, vectors=1
    )
    return kernel(x, places, shares)
