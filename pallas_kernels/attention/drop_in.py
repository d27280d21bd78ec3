"""Attention with the signatures of JAX's and Flax's own."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.attention.op import flash_attention
from pallas_kernels.promotion import standard_promotion


@standard_promotion()
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Any = None,
    return_residual: bool = False,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    broadcast_dropout: bool = True,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: Any = None,
    module: Any = None,
) -> Any:
    """`flash_attention` in place of `jax.nn.dot_product_attention`, or as Flax's `attention_fn`.

    The arguments mean what they do there. So the first query stands at the first key, there may be
    any number of batch axes, and a mask of numbers hides its zeros. What differs: a query that sees
    no key gives zeros, dropout draws another mask, `precision` is ignored, "cudnn" means "auto",
    and the weights never exist, so a `module` cannot sow them.
    """
    if module is not None:
        raise ValueError("dot_product_attention never forms the weights, so it cannot sow them")
    dtype = dtype or jnp.result_type(query, key, value)
    q, k, v = (jnp.asarray(x).astype(dtype) for x in (query, key, value))
    if min(q.ndim, k.ndim, v.ndim) < 3:
        raise ValueError(
            "dot_product_attention: query, key and value must be [..., seq, heads, head_dim], "
            f"not {q.shape}, {k.shape} and {v.shape}"
        )
    batch = q.shape[:-3]
    q_len = q.shape[-3]
    kv_len = k.shape[-3]

    def flattened(x: Any) -> Any:
        """Returns `x` with its batch axes collapsed into one."""
        if x is None or (x := jnp.asarray(x)).ndim < 4 + (len(batch) < 2):
            return x
        if math.prod(x.shape[:-3]) != 1:
            x = jnp.broadcast_to(x, (*batch, *x.shape[-3:]))
        return jax.lax.collapse(x, 0, -3)

    mask = None if mask is None else jnp.asarray(mask).astype(bool)
    causal, window, visible = _reach(is_causal, local_window_size, q_len, kv_len)
    if visible is not None:
        mask = visible if mask is None else mask & visible
    q, k, v = (flattened(x) if batch else x[None] for x in (q, k, v))
    results = flash_attention(
        q,
        k,
        v,
        causal=causal,
        scale=scale,
        window=window,
        q_lengths=query_seq_lengths,
        kv_lengths=key_value_seq_lengths,
        bias=flattened(bias),
        mask=flattened(mask),
        return_lse=return_residual,
        dropout_rate=0 if deterministic else dropout_rate,
        dropout_key=dropout_rng,
        broadcast_dropout=broadcast_dropout,
        implementation="auto" if implementation in (None, "cudnn") else implementation,
    )
    return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]).astype(dtype), results)


def _reach(
    causal: bool, sizes: int | tuple[int, int] | None, q_len: int, kv_len: int
) -> tuple[bool, int | None, jax.Array | None]:
    """Returns `flash_attention`'s `causal` and `window`, or a mask for what those cannot say."""
    if sizes is None and (not causal or q_len == kv_len):
        return causal, None, None
    back, ahead = (sizes, sizes) if isinstance(sizes, int) else sizes or (q_len, kv_len)
    ahead = min(ahead, 0) if causal else ahead
    if q_len == kv_len and back >= 0 and ahead in (0, back):
        return ahead == 0, back + 1, None
    distances = jnp.arange(q_len)[:, None] - jnp.arange(kv_len)
    return False, None, (distances <= back) & (distances >= -ahead)
