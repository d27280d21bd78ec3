"""The rule for one token, which reads each state once and writes it once, in float32.

A few neighbouring threads hold a row of the state, so its products with k and q take few shuffles.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.delta_rule.chunks import decodes
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Ref, div, grid_index, unravel
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.shapes import cdiv
from pallas_kernels.state_rows import StateRows, first_tokens
from pallas_kernels.target import Target

_LANES = 8  # Threads that share a row. Together they read a whole line.
_LOADS = 8  # Loads of 16 bytes that a thread has in flight.


@functools.partial(jax.jit, static_argnames="target")
def step(
    qkv: tuple[jax.Array, ...],
    log_decay: jax.Array,
    beta: jax.Array,
    states: jax.Array,
    rows: StateRows,
    *,
    target: Target,
) -> tuple[jax.Array, jax.Array]:
    """Updates the states of the rows that decode in place. Other tokens' results are zeros."""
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

    def body(
        out: Ref, states: Ref, qkv: tuple[Ref, ...], gates: tuple[Ref, ...], rows: tuple[Ref, ...]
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
            q, k = (tile.load(x, token, key_head, column).astype(jnp.float32) for x in qkv[:2])
            decay, beta = (ref[token, head] for ref in gates)
            for each, state, v in zip(own, parts, values, strict=True):
                state *= decay
                state += tile.per_vector(along_rows(beta * (v - dot(state, k)))) * k
                tile.store(states, final, head, along_rows(each), column, value=state)
                first_thread = jnp.where(one.iota(1) == 0, each, -1)
                one.store(out, token, head, first_thread, value=dot(state, q))

    grid = {"block": sizes[0] * sizes[1] * sizes[2]}
    kernel = mosaic.launch(
        body, target, name="delta_rule_decode", out_type=(), grid=grid, in_place=2
    )
    tokens = jnp.where(decodes(rows), first_tokens(rows), -1)
    gates = jnp.exp(log_decay), beta
    return kernel(jnp.zeros_like(qkv[2]), states, qkv, gates, (tokens, rows.sources, rows.targets))
