"""`flash_attention`: its contract, argument checks and dispatch."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_kernels.attention import arguments, reference, vjp
from pallas_kernels.attention.dropout import Dropout
from pallas_kernels.attention.mask import Mask
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.attention.tiles import MAX_SUMS
from pallas_kernels.dispatch import Implementation, Kernel, bind, dispatch
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.rope import Rope, apply_rope, checked_rope
from pallas_kernels.shapes import checked_integers

_OP = "flash_attention"
_LAYOUTS = {
    **dict.fromkeys(("q", "k", "v"), "b.h."),
    **dict.fromkeys(("bias", "mask"), "bh.."),
    **dict.fromkeys(("q_lengths", "kv_lengths", "segment_ids", "key_words"), "b"),
    **dict.fromkeys(("alibi_slopes", "sinks"), "h"),
    "query_words": "bh",
    "window": "",
}


@standard_promotion()
def flash_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    causal: bool = False,
    scale: float | None = None,
    rope: Rope | None = None,
    segment_ids: jax.Array | tuple[jax.Array, jax.Array] | None = None,
    window: ArrayLike | None = None,
    *,
    q_lengths: ArrayLike | None = None,
    kv_lengths: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    return_lse: bool = False,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    broadcast_dropout: bool = False,
    deterministic: bool = True,
    implementation: Implementation = "auto",
) -> Any:
    """Returns `softmax(scores) @ v` for each head, as `[batch, q_len, heads, v_dim]` in q's dtype.

    A score is `softcap * tanh(scale * q·k / softcap) + bias - slope * |distance|`, with those terms
    that are given. The masks then apply together, and a query that sees no key gives zeros. The
    queries stand at the last `q_len` key positions.

    The kernel takes bfloat16 or float16 and head sizes up to 512, accumulates in float32, and
    skips the blocks of keys that are hidden. Every floating-point array has a gradient.

    Args:
      q: `[batch, q_len, heads, head_dim]`.
      k: `[batch, kv_len, kv_heads, head_dim]`, where `kv_heads` divides `heads`.
      v: `[batch, kv_len, kv_heads, v_dim]`.
      causal: a query sees no key after its own position.
      scale: a Python number; `head_dim ** -0.5` by default.
      rope: from `rope_tables`, for the keys' positions, `[kv_len]` or `[batch, kv_len]`. Tables for
        a smaller size rotate the start of each head. On Hopper queries of up to 256 are rotated
        inside the kernel; the rest by `apply_rope` before it.
      segment_ids: integers `[batch, kv_len]`, or a pair of them for queries and keys. A
        query sees only keys with its own id.
      window: a query sees only keys fewer than `window` positions away. It may be traced.
      q_lengths, kv_lengths: integers `[batch]`. What lies past them in q, k and v is padding and
        may hold anything, even NaN; padded queries give zeros. They move no position.
      bias: floats that broadcast to `[batch, heads, q_len, kv_len]`. -inf hides a key.
      mask: booleans that broadcast likewise. A query sees only the keys where it is true.
      softcap: a positive Python number.
      alibi_slopes: `[heads]`.
      sinks: `[heads]`: one more score in each softmax, which has no value.
      return_lse: also return float32 `[batch, q_len, heads]`, the log-sum-exp of each query's
        scores and sink. It is -inf for padding, and where there are none.
      dropout_rate, dropout_key: a Python number in [0, 1), and a JAX random key. That fraction of
        the weights are zeroed, and the rest scaled up. The mask depends only on the key and the
        shapes, whatever the implementation, and is never stored.
      broadcast_dropout: all sequences and heads drop the same weights.
      deterministic: if False, q's gradient may be summed in any order. On Hopper that is
        faster for heads up to 64 and at least 4096 keys, without dropout or a bias.
    """
    arguments.check_heads(_OP, q, k, v)
    batch, q_len, heads, head_dim = q.shape
    kv_len = k.shape[1]
    if q_len > kv_len and (rope is not None or not isinstance(segment_ids, tuple | list | None)):
        raise ValueError(
            f"{_OP}: rope and a single segment_ids describe the keys, "
            f"so they cannot cover {q_len} queries with {kv_len} keys"
        )
    scoring = arguments.checked_scoring(_OP, q, scale, softcap, alibi_slopes, sinks)
    dropout = _dropout(dropout_rate, dropout_key, broadcast_dropout, q, kv_len)
    fixed_window, traced_window = _window(window, max(q_len, kv_len))
    rope = None if rope is None else checked_rope(_OP, rope, (batch, kv_len), head_dim)
    operands: dict[str, Any] = {
        "q": q,
        "k": k,
        "v": v,
        "bias": _broadcastable("bias", bias, jnp.floating, (batch, heads, q_len, kv_len)),
        "mask": _broadcastable("mask", mask, jnp.bool, (batch, heads, q_len, kv_len)),
        "alibi_slopes": scoring.slopes,
        "sinks": scoring.sinks,
        "segment_ids": _segment_ids(segment_ids, batch, q_len, kv_len),
        "window": traced_window,
        "rope": rope,
        "query_words": dropout and dropout.query_words,
        "key_words": dropout and dropout.key_words,
    }
    for name, x in ("q_lengths", q_lengths), ("kv_lengths", kv_lengths):
        operands[name] = None if x is None else checked_integers(_OP, name, x, (batch,))

    # With fewer K/V heads than devices, each device gets a copy of the one that its queries use.
    split = (q, 2), (k, 2), (operands["bias"], 1), (operands["mask"], 1)
    shares = arguments.head_shares(*split, (scoring.slopes, 0), (scoring.sinks, 0))
    if k.shape[2] > 1 and (copies := shares // math.gcd(shares, k.shape[2])) > 1:
        operands |= {name: jnp.repeat(operands[name], copies, axis=2) for name in "kv"}

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, rope: Any, **own: Any) -> Any:
        lengths = own["q_lengths"], own["kv_lengths"]
        mask = Mask(
            *lengths, own["segment_ids"], own["mask"], own["window"], bool(causal), fixed_window
        )
        words = dropout and Dropout(own["query_words"], own["key_words"], dropout.rate)
        terms = {"bias": own["bias"], "slopes": own["alibi_slopes"], "sinks": own["sinks"]}
        own_scoring = dataclasses.replace(scoring, dropout=words, **terms)
        options = bool(return_lse), bool(deterministic), implementation
        return _dispatch(q, k, v, mask, own_scoring, rope, *options)

    layouts = _LAYOUTS | {"rope": "b" if rope is not None and rope[0].ndim == 3 else ""}
    results = ("b.h.", "b.h") if return_lse else "b.h."
    return arguments.on_each_device(_OP, attend, operands, layouts, results)


def _dispatch(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    scoring: Scoring,
    rope: Rope | None,
    return_lse: bool,
    deterministic: bool,
    implementation: Implementation,
) -> Any:
    run, forward, backward, plain = bind(
        {"return_lse": return_lse}, vjp.attend, vjp.forward, vjp.backward, reference.attend
    )
    kernel = Kernel(
        run,
        "persistent flash attention",
        arguments.obstacle(q, v.shape[3], scoring.scale),
        portable_design="mma flash attention",
        simulator_since=(0, 12),
        vjp=(forward, functools.partial(backward, deterministic=deterministic)),
    )
    q_rope = None
    if rope is not None:
        k = apply_rope(k, rope)
        q_rope = jax.tree.map(lambda table: table[..., k.shape[1] - q.shape[1] :, :], rope)
        # Registers hold 8 columns together, and no more than 256 of a head.
        if rope[0].shape[-1] % 8 or max(q.shape[3], v.shape[3]) > MAX_SUMS:
            q = apply_rope(q, q_rope)
            q_rope = None
    main = {"q": q, "k": k} | ({} if v.shape == k.shape else {"v": v})
    return dispatch(_OP, implementation, kernel, plain, (q, k, v, mask, scoring, q_rope), main)


def _broadcastable(name: str, values: Any, kind: Any, shape: tuple[int, ...]) -> jax.Array | None:
    """Checks a bias or a mask, and returns it with four axes, each of full size or 1."""
    if values is None:
        return None
    array = jnp.asarray(values)
    if not jnp.issubdtype(array.dtype, kind):
        other = "; a mask that is added to the scores is a bias" if name == "mask" else ""
        raise TypeError(f"{_OP}: {name} must be {kind.__name__}, not {array.dtype}{other}")
    sizes = (1,) * (4 - array.ndim) + array.shape
    if array.ndim > 4 or any(
        size not in (1, full) for size, full in zip(sizes, shape, strict=True)
    ):
        raise ValueError(
            f"{_OP}: {name} must broadcast to [batch, heads, q_len, kv_len], which is {shape}, "
            f"but has shape {array.shape}"
        )
    return array.reshape(sizes)


def _segment_ids(ids: Any, batch: int, q_len: int, kv_len: int) -> tuple[Any, Any] | None:
    if isinstance(ids, tuple | list):
        q_ids, kv_ids = ids
        q_ids = checked_integers(_OP, "the queries' segment_ids", q_ids, (batch, q_len))
        return q_ids, checked_integers(_OP, "the keys' segment_ids", kv_ids, (batch, kv_len))
    if ids is None:
        return None
    kv_ids = checked_integers(_OP, "segment_ids", ids, (batch, kv_len))
    return kv_ids[:, kv_len - q_len :], kv_ids


def _window(window: Any, length: int) -> tuple[int | None, jax.Array | None]:
    """Returns a `Mask`'s static and traced window. A traced window below 1 hides every key."""
    if not isinstance(window, jax.core.Tracer):
        return arguments.checked_window(_OP, window, length), None
    return None, jnp.clip(checked_integers(_OP, "window", window, ()), 0, length)[None]


def _dropout(
    rate: float, key: jax.Array | None, shared: bool, q: jax.Array, kv_len: int
) -> Dropout | None:
    if not 0 <= rate < 1:
        raise ValueError(f"{_OP}: dropout_rate must be at least 0 and below 1, not {rate}")
    if rate == 0:
        return None
    if key is None:
        raise ValueError(f"{_OP}: a dropout_rate needs a dropout_key")
    return Dropout.draw(key, float(rate), q, kv_len, shared)
