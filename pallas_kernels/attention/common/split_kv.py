"""How decode attention shares a row of the cache among blocks, and merges their results.

Each share writes its log-sum-exp beside every value, so that merging is elementwise.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_kernels.attention.tiles import DecodeTiles
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import THREADS, Ref, div, grid_index
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target


def share(
    length: jax.Array, capacity: int, reach: int, split: jax.Array, tiles: DecodeTiles
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """This share's first key, the end of the row's valid keys, and its count of blocks."""
    end = jnp.clip(length, 0, capacity)
    first = jnp.maximum(end - reach, 0)
    total = div(end - first + tiles.block_kv - 1, tiles.block_kv)
    before = div(total * split, tiles.splits)
    return first + before * tiles.block_kv, end, div(total * (split + 1), tiles.splits) - before


def result_types(grouped: jax.Array, splits: int) -> tuple[jax.ShapeDtypeStruct, ...]:
    """For queries `[batch * kv_heads, group, 1, head_dim]`: the result, or the shares' two."""
    shape = (splits, *grouped.shape[:2], grouped.shape[3])
    dtypes = [grouped.dtype] if splits == 1 else [jnp.float32] * 2
    return tuple(jax.ShapeDtypeStruct(shape, dtype) for dtype in dtypes)


def merged(results: Sequence[jax.Array], q: jax.Array, target: Target) -> jax.Array:
    """Averages the shares with weights of `2 ** log_totals`, into an array like `q`."""
    out, splits = results[0], len(results[0])
    tile, size = Registers(THREADS, 1, 1, target), out.size // splits

    def body(parts: Ref, log_totals: Ref, out: Ref) -> None:
        place = grid_index("block") * THREADS + tile.iota(1)
        logs, values = (
            [tile.load(ref, i, place) for i in range(splits)] for ref in (log_totals, parts)
        )
        row_max = functools.reduce(jnp.maximum, logs)
        weights = [jnp.exp2(log - row_max) for log in logs]
        weighted = functools.reduce(jnp.add, map(jnp.multiply, weights, values))
        tile.store(out, place, value=weighted / sum(weights))

    if splits > 1:
        out = mosaic.launch(
            body,
            target,
            name="decode_attention_merge",
            out_type=jax.ShapeDtypeStruct((size,), q.dtype),
            grid={"block": cdiv(size, THREADS)},
        )(*(x.reshape(splits, size) for x in results))
    return out.reshape(*q.shape[:2], -1)[..., : q.shape[2]]
