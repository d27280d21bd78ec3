"""The rule for one token, which reads each state once and writes it once, in float32.

A few neighbouring threads hold a row of the state, so its products with k and q take few shuffles.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.delta_rule.chunks import EPS, Scaling, decodes
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Ref, div, grid_index, unravel
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.shapes import cdiv
from pallas_kernels.state_rows import StateRows, first_tokens
from pallas_kernels.target import Target

_LANES = 8  # Threads that share a row. Together they read a whole line.
_LOADS = 8  # Loads of 16 bytes that a thread has in flight.


@functools.partial(jax.jit, static_argnames=("scaling", "target"))
def step(
    qkv: tuple[jax.Array, ...],
    scalars: jax.Array,
    states: jax.Array,
    rows: StateRows,
    *,
    scaling: Scaling,
    target: Target,
) -> tuple[jax.Array, jax.Array]:
    """Updates the states of the rows that decode in place. Only their results are written."""
    _, heads, dv, dk = states.shape
    tile = Registers(_LANES, cdiv(dk, 4 * _LANES), 4, target, ordered=True)
    one = dataclasses.replace(tile, vectors=1, vector=1)  # A value for each of a row's threads.
    height = tile.shape[0]
    depth = min(cdiv(_LOADS, tile.vectors), cdiv(dv, height))
    sizes = len(rows.sources), heads, cdiv(dv, depth * height)

    def dot(state: jax.Array, x: jax.Array) -> jax.Array:
        return one.per_row(tile.thread_sums(state * x).sum(axis=1))

    def along_rows(values: jax.Array) -> jax.Array:
        return jnp.concatenate([values] * tile.vectors, axis=1)

    def unit(x: jax.Array) -> jax.Array:
        x = x.astype(jnp.float32)
        if not scaling.normalizes:
            return x
        return x * tile.per_vector(along_rows(lax.rsqrt(dot(x, x) + EPS)))

    def body(
        states: Ref, qkv: tuple[Ref, ...], scalars: Ref, rows: tuple[Ref, ...], out: Ref
    ) -> None:
        row, head, part = unravel(grid_index("block"), sizes)
        token, source, final = (ref[row] for ref in rows)

        @pl.when(token >= 0)
        def _() -> None:
            column = tile.starts.iota(1) * tile.vector
            own = [(part * depth + i) * height + one.iota(0) for i in range(depth)]
            parts = [tile.load(states, source, head, along_rows(each), column) for each in own]
            values = [one.load(qkv[2], token, head, each).astype(jnp.float32) for each in own]
            key_head = div(head, heads // qkv[1].shape[1])
            q, k = [tile.load(x, token, key_head, column) for x in qkv[:2]]
            log_decay, beta = (scalars[i, token, head] for i in range(2))
            q, k = unit(q), unit(k)
            decay = jnp.exp(log_decay)
            for each, state, v in zip(own, parts, values, strict=True):
                state *= decay
                state += tile.per_vector(along_rows(beta * (v - dot(state, k)))) * k
                tile.store(states, final, head, along_rows(each), column, value=state)
                first_thread = jnp.where(one.iota(1) == 0, each, -1)
                one.store(out, token, head, first_thread, value=dot(state, q) * scaling.scale)

    grid = {"block": sizes[0] * sizes[1] * sizes[2]}
    out_type = (jax.ShapeDtypeStruct(qkv[2].shape, qkv[2].dtype),)
    kernel = mosaic.launch(
        body, target, name="delta_rule_decode", out_type=out_type, grid=grid, in_place=1
    )
    tokens = jnp.where(decodes(rows), first_tokens(rows), -1)
    return kernel(states, qkv, scalars, (tokens, rows.sources, rows.targets))
