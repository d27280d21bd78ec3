"""QK-norm and RoPE of the queries and the keys, in one launch.

Each thread reads the other element of its pairs from memory, so any head size and any share of it
can be rotated.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.dispatch import Implementation, Kernel, bind, dispatch, dtype_obstacle
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Ref, grid_index
from pallas_kernels.gpu.registers import widest_vector
from pallas_kernels.gpu.rows import RowTile, choose_registers
from pallas_kernels.norm.forward import MAX_WIDTH
from pallas_kernels.norm.op import rms_norm
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.rope import Rope, apply_rope, checked_rope
from pallas_kernels.shapes import cdiv, check_same_float_dtype, check_shape
from pallas_kernels.sharding import over_batch
from pallas_kernels.target import Target

type _Pair = tuple[Any, ...]  # For the queries and for the keys.


@standard_promotion()
def rotate_qk(
    q: jax.Array,
    k: jax.Array,
    rope: Rope,
    *,
    norm: tuple[jax.Array, jax.Array, float] | None = None,
    implementation: Implementation = "auto",
) -> tuple[jax.Array, ...]:
    """Returns `apply_rope` of `q` and of `k`, after an RMSNorm if there is one, from one kernel.

    The kernel takes bfloat16, float16 or float32, and computes in float32.

    Args:
      q, k: `[batch, seq, heads, head_dim]`, which may differ in their numbers of heads.
      rope: as in `apply_rope`.
      norm: `(q_scale, k_scale, eps)`. A scale of `[head_dim]` normalises each head, and one of
        `[heads * head_dim]` all of a token's heads together.
    """
    op = "rotate_qk"
    check_same_float_dtype(op, q=q, k=k)
    if q.ndim < 2 or k.ndim != q.ndim or (q.shape[:-2], q.shape[-1]) != (k.shape[:-2], k.shape[-1]):
        raise ValueError(
            f"{op}: q and k must be [..., seq, heads, head_dim] and differ only in their heads, "
            f"not {q.shape} and {k.shape}"
        )
    rope = checked_rope(op, rope, q.shape[:-2], q.shape[-1])
    if norm is not None and len(norm) != 3:
        raise TypeError(f"{op}: norm must be (q_scale, k_scale, eps)")
    scales, eps = ((None, None), 0.0) if norm is None else (tuple(norm[:2]), float(norm[2]))
    for x, scale in zip((q, k), scales, strict=True):
        check_shape(op, "a scale", scale, x.shape[-1:], (math.prod(x.shape[-2:]),))

    obstacle = dtype_obstacle(q.dtype, jnp.float32)
    if (width := max(map(_width, (q, k), scales))) > MAX_WIDTH:
        obstacle = f"the kernel takes widths up to {MAX_WIDTH}, not {width}"
    run, forward, plain = bind({"eps": eps}, _launch, _forward, _reference)
    kernel = Kernel(run, "one pass over both", obstacle, vjp=(forward, _backward))

    def rotate(heads: _Pair, rope: Rope, scales: _Pair) -> Any:
        main = dict(zip("qk", heads, strict=True))
        return dispatch(op, implementation, kernel, plain, (heads, rope, scales), main)

    batched = q.ndim > 2, q.ndim > 2 and rope[0].ndim == q.ndim - 1, False
    return over_batch(op, rotate, (q, k), rope, scales, batched=batched)


def _width(x: jax.Array, scale: jax.Array | None) -> int:
    """Returns the width that one norm covers."""
    return x.shape[-1] if scale is None else len(scale)


def _normalized(x: jax.Array, scale: jax.Array | None, eps: float, how: Any) -> jax.Array:
    if scale is None or not x.size:
        return x
    rows = x.reshape(*x.shape[:-2], -1, len(scale))
    return rms_norm(rows, scale, eps, implementation=how).reshape(x.shape)


def _reference(heads: _Pair, rope: Rope, scales: _Pair, *, eps: float) -> _Pair:
    # Fusing the norm with the rotation, XLA 0.11.2 gives wrong values on a GPU for some shapes.
    normalized = (_normalized(x, s, eps, "xla") for x, s in zip(heads, scales, strict=True))
    return tuple(apply_rope(lax.optimization_barrier(x), rope) for x in normalized)


def _forward(heads: _Pair, rope: Rope, scales: _Pair, *, eps: float, target: Target) -> Any:
    """Runs the forward pass. With a norm, the gradient is that of `rms_norm`'s kernels."""
    if scales[0] is None:
        return _launch(heads, rope, scales, eps=eps, target=target), (heads, rope)
    how: Implementation = "interpret" if target.interpret else "pallas"

    def apart(heads: _Pair, rope: Rope, scales: _Pair) -> _Pair:
        pairs = list(zip(heads, scales, strict=True))
        if heads[0].ndim > 2 and all(len(scale) == x.shape[-1] for x, scale in pairs):
            return tuple(rms_norm(*pair, eps, rope=rope, implementation=how) for pair in pairs)
        q, k = (_normalized(x, scale, eps, how) for x, scale in pairs)
        return rotate_qk(q, k, rope, implementation=how)

    return jax.vjp(apart, heads, rope, scales)


def _backward(saved: Any, cotangents: _Pair, *, target: Target) -> Any:
    if callable(saved):
        return saved(cotangents)
    heads, (cos, sin) = saved
    none = None, None
    # The tables' own gradient is almost always dead code.
    by_tables = functools.partial(_reference, heads, scales=none, eps=0)
    [d_rope] = jax.vjp(by_tables, (cos, sin))[1](cotangents)
    return _launch(cotangents, (cos, -sin), none, eps=0.0, target=target), d_rope, None


@functools.partial(jax.jit, static_argnames=("eps", "target"))
def _launch(heads: _Pair, rope: Rope, scales: _Pair, *, eps: float, target: Target) -> _Pair:
    head_dim = heads[0].shape[-1]
    pairs = rope[0].shape[-1]
    tokens = math.prod(heads[0].shape[:-2])
    vector = widest_vector(math.gcd(head_dim, pairs), heads[0].dtype.itemsize)
    arrays = [x.reshape(-1, _width(x, scale)) for x, scale in zip(heads, scales, strict=True)]
    tiles = [choose_registers(len(x), x.shape[1], vector, target) for x in arrays]
    counts = [cdiv(len(x), tile.shape[0]) for x, tile in zip(arrays, tiles, strict=True)]

    def rotate(rows: RowTile, x: Ref, rope: tuple[Ref, Ref], scale: Ref, out: Ref) -> None:
        tile = rows.tile
        full = functools.partial(tile.starts.full, dtype=jnp.int32)
        token = lax.rem(lax.div(rows.row, full(x.shape[0] // tokens)), full(rope[0].shape[0]))
        place = lax.rem(rows.column, full(head_dim))
        # Past the rotated part, a pair is out of the tables' bounds, and so does not turn.
        is_first = place < pairs
        pair = jnp.where(is_first, place, place - pairs)
        step = jnp.where(is_first, pairs, -pairs)
        cos, sin = (
            tile.load(t, token, pair, fill=fill) for t, fill in zip(rope, (1, 0), strict=True)
        )
        columns = rows.column, rows.column + step
        own, other = (tile.load(x, rows.row, each).astype(jnp.float32) for each in columns)
        if scale is not None:
            gains = [tile.load(scale, each).astype(jnp.float32) for each in columns]
            inverse = tile.per_row(lax.rsqrt(rows.mean(own * own) + eps))
            own = own * inverse * gains[0]
            other = other * inverse * gains[1]
        sign = tile.per_vector(jnp.where(is_first, -1.0, 1.0))
        rows.store(out, own * cos + other * sign * sin)

    def body(arrays: list[Ref], rope: tuple[Ref, Ref], scales: _Pair, *outs: Ref) -> None:
        for i, block in enumerate((grid_index("block"), grid_index("block") - counts[0])):
            rows = RowTile(tiles[i], arrays[i].shape[1], (), block * tiles[i].shape[0])
            pl.when((block >= 0) & (block < counts[i]))(
                functools.partial(rotate, rows, arrays[i], rope, scales[i], outs[i])
            )

    out_type = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)
    kernel = mosaic.launch(
        body, target, name="rotate_qk", out_type=out_type, grid={"block": sum(counts)}
    )
    results = kernel(arrays, tuple(table.reshape(-1, pairs) for table in rope), scales)
    return tuple(y.reshape(x.shape) for x, y in zip(heads, results, strict=True))
