"""The paged KV cache, and causal attention with or without it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

import pallas_kernels as pk
from models.nn.dropout import Dropout

PAGE_SIZE = 64


class Rows(NamedTuple):
    """The sequences that one step's tokens belong to, as `pk.paged_attention` takes them."""

    page_table: Any
    kv_lengths: Any
    q_lengths: Any = None

    @classmethod
    def of_batch(cls, batch: int, context: int, length: Any, queries: int = 1) -> "Rows":
        """Sequences that each own `pages_for(context)` pages, in order."""
        table = jnp.arange(batch * pages_for(context), dtype=jnp.int32).reshape(batch, -1)
        q_lengths = None if queries == 1 else jnp.full(batch, queries, jnp.int32)
        return cls(table, jnp.broadcast_to(length, batch), q_lengths)


class LayerCache(NamedTuple):
    k: jax.Array  # [pages, PAGE_SIZE, kv_heads, head_dim]
    v: jax.Array
    rows: Rows | None = None  # Set for the length of a step.

    @classmethod
    def empty(cls, pages: int, kv_heads: int, head_dim: int, dtype: DTypeLike) -> "LayerCache":
        whole = max(16 // jnp.dtype(dtype).itemsize, 8)  # As the kernel needs.
        shape = pages, PAGE_SIZE, kv_heads, head_dim + -head_dim % whole
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    def attend(self, qkv: tuple[jax.Array, ...], **options: Any) -> tuple[jax.Array, "LayerCache"]:
        """Stores the step's keys and values, and attends to all that each row has stored."""
        assert self.rows is not None
        shape, head_dim = qkv[0].shape, qkv[0].shape[3]
        q, k, v = (x.reshape(-1, *x.shape[2:]) for x in qkv)
        if padding := self.k.shape[3] - head_dim:
            q, k, v = (jnp.pad(x, ((0, 0), (0, 0), (0, padding))) for x in (q, k, v))
        options.setdefault("scale", head_dim**-0.5)
        out, *pages = pk.paged_attention(q, self.k, self.v, *self.rows, new=(k, v), **options)
        return out[..., :head_dim].reshape(shape), LayerCache(*pages)


class Segments(NamedTuple):
    """Stands in for a cache where each row of a batch holds several whole sequences."""

    ids: jax.Array  # [batch, seq]. Neighbours with the same id are one sequence.

    def positions(self) -> tuple[jax.Array, jax.Array]:
        """Each token's place in its sequence, and that sequence's length."""
        ids, seq = self.ids, self.ids.shape[1]
        places, changes = jnp.arange(seq)[None], ids[:, 1:] != ids[:, :-1]
        starts = jnp.where(jnp.pad(changes, ((0, 0), (1, 0))), places, 0)
        ends = jnp.where(jnp.pad(changes, ((0, 0), (0, 1))), places + 1, seq)
        starts, ends = lax.cummax(starts, axis=1), lax.cummin(ends, axis=1, reverse=True)
        return places - starts, ends - starts


class Padded(NamedTuple):
    """Stands in for a cache where padding follows each row's tokens, and sees only those."""

    lengths: jax.Array  # [batch]


# With None, each row of a batch is a whole sequence.
type Past = LayerCache | Segments | Padded | None

# Arrays for each layer, not one stack: a donated pytree is updated in place.
type Cache = list[LayerCache]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def attend(
    qkv: tuple[jax.Array, ...], cache: Past, dropout: Dropout, **options: Any
) -> tuple[jax.Array, Past]:
    """Returns the heads side by side, `[batch, seq, heads * head_dim]`, and the new cache."""
    if cache is None or isinstance(cache, Segments | Padded):
        options |= {"dropout_rate": dropout.rate, "dropout_key": dropout.key}
        options["kv_lengths" if isinstance(cache, Padded) else "segment_ids"] = cache and cache[0]
        q, k, v = qkv
        out = pk.flash_attention(q, k, v, causal=True, deterministic=False, **options)
    else:
        out, cache = cache.attend(qkv, **options)
    return out.reshape(*out.shape[:2], out.shape[2] * out.shape[3]), cache
