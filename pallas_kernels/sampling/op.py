"""The public sampler: its contract, argument checks and dispatch."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_kernels.dispatch import Implementation, Kernel, dispatch
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.sampling import kernel, reference
from pallas_kernels.shapes import check_same_float_dtype, check_shape
from pallas_kernels.sharding import over_batch

_MOST_TOKENS = 2**24  # Top-k counts them in float32.


@standard_promotion()
def sample(
    logits: jax.Array,
    keys: jax.Array,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    *,
    min_p: ArrayLike | None = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Draws a token for each row from `softmax(logits / temperature)`; returns int32 `[batch]`.

    Nothing is sorted. The likeliest token is always kept, and so are tokens that tie with the last
    one kept. Each setting is a scalar or `[batch]`, and may be traced. A filter that is None costs
    nothing, and the kernel skips the rows for which a filter keeps everything.

    Args:
      logits: `[batch, vocabulary]`, with up to 2 ** 24 tokens. Minus infinity bans one.
      keys: `[batch]`, from `jax.random.key` or `jax.random.split`.
      temperature: at 0, the likeliest token is drawn, or the first of several that tie.
      top_k: keeps this many of the likeliest tokens.
      top_p: then keeps the fewest whose probabilities add up to this.
      min_p: then keeps those that are at least this fraction as likely as the likeliest.
    """
    op = "sample"
    check_same_float_dtype(op, logits=logits)
    if logits.ndim != 2 or not 0 < logits.shape[1] <= _MOST_TOKENS:
        raise ValueError(f"{op}: logits must be [batch, 1 to {_MOST_TOKENS}], not {logits.shape}")
    if not jnp.issubdtype(keys.dtype, jax.dtypes.prng_key):
        raise TypeError(f"{op}: keys must come from jax.random.key, not be {keys.dtype}")
    check_shape(op, "keys", keys, logits.shape[:1])
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    settings = {name: x if x is None else jnp.asarray(x, jnp.float32) for name, x in given.items()}
    for name, setting in settings.items():
        check_shape(op, name, setting, (), logits.shape[:1])

    def search(order: jax.Array, weights: jax.Array, needed: jax.Array) -> jax.Array:
        design = Kernel(kernel.cutoff, "radix search")
        operands = order, weights, needed
        return dispatch(op, implementation, design, reference.cutoff, operands, {"logits": weights})

    def draw(logits: jax.Array, keys: jax.Array, shared: Any, own: Any) -> jax.Array:
        settings = jax.tree.map(lambda x: x + jnp.zeros_like(logits[:, 0], x.dtype), shared | own)
        return reference.sample(logits, keys, **settings, search=search).astype(jnp.int32)

    logits, settings = jax.lax.stop_gradient((logits, settings))
    own = {name: x for name, x in settings.items() if x is not None and x.ndim}
    shared = {name: x for name, x in settings.items() if name not in own}
    return over_batch(op, draw, logits, keys, shared, own, batched=(True, True, False, True))
