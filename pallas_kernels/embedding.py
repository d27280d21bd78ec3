"""Embedding lookup, in plain XLA.

The gradient is XLA's scatter, which takes only 0.2% of GPT-2's training step.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_kernels.promotion import standard_promotion
from pallas_kernels.shapes import checked_integers
from pallas_kernels.sharding import over_batch


@standard_promotion()
def embedding(table: jax.Array, ids: ArrayLike) -> jax.Array:
    """Returns the rows `ids[...]` of `table[count, width]`. An id outside the table gives NaN.

    The gradients of a repeated id are summed in float32. Plain indexing sums them in the
    table's dtype, where in bfloat16 a frequent id's sum stops growing after 256 equal terms.
    """
    if table.ndim != 2:
        raise ValueError(f"embedding: the table must be [count, width], not {table.shape}")
    ids = jnp.asarray(ids)
    ids = checked_integers("embedding", "ids", ids, ids.shape)
    return over_batch("embedding", _look_up, ids, table, batched=(ids.ndim > 0, False))


def _rows(ids: jax.Array, table: jax.Array, outside: float) -> jax.Array:
    return table.at[ids].get(mode="fill", fill_value=outside, wrap_negative_indices=False)


@jax.custom_jvp
def _look_up(ids: jax.Array, table: jax.Array) -> jax.Array:
    return _rows(ids, table, jnp.nan)


@_look_up.defjvp
@standard_promotion()
def _look_up_jvp(
    operands: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    ids, table = operands
    places = ids
    tangent = tangents[1]
    if 0 < 2 * ids.size < len(table):  # A gradient then sums in a row for each id that occurs.
        flat = ids.ravel()
        order = jnp.arange(ids.size, dtype=jnp.int32)
        lasts = jnp.zeros(len(table), jnp.int32).at[flat].max(order, wrap_negative_indices=False)
        places = _rows(flat, lasts, -1)
        tangent = _rows(jnp.where(places == order, flat, -1), tangent, 0)
    wide = tangent.astype(jnp.promote_types(table.dtype, jnp.float32))
    return _look_up(ids, table), _rows(places.reshape(ids.shape), wide, 0).astype(table.dtype)
