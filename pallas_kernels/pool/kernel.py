"""The pooling kernels. A thread makes a vector of channels of one pixel.

Going forward it reads that pixel's window, and going backward every window that covers it, so no
sum needs atomics. Where windows overlap, the caches serve the repeated reads.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.conv.window import Slide, Window
from pallas_kernels.gpu import elementwise
from pallas_kernels.gpu.mosaic import Index, Ref, div, mod
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.pool.reference import counted
from pallas_kernels.shapes import cdiv
from pallas_kernels.target import Target

type _Arrays = tuple[jax.Array, ...]

MOST_TAPS = 2**15  # The winning tap of a maximum is kept in 16 bits.
_MOST_UNROLLED = 49


def maximum(x: jax.Array, *, window: Window, target: Target) -> jax.Array:
    return _maximum(x, window, target, finds_winners=False)[0]


def maximum_and_save(x: jax.Array, *, window: Window, target: Target) -> _Arrays:
    """Returns each window's maximum, and the first of its taps that holds it."""
    return _maximum(x, window, target, finds_winners=True)


@functools.partial(jax.jit, static_argnames=("window", "target", "finds_winners"))
def _maximum(x: jax.Array, window: Window, target: Target, finds_winners: bool) -> _Arrays:
    def body(tile: Registers, where: _Arrays, x: Ref, *outputs: Ref) -> None:
        def step(i: Index, j: Index, found: _Arrays) -> _Arrays:
            best, *winners = found
            value = tile.load(x, *_tap(window, where, i, j), fill=-jnp.inf)
            tap = jnp.int16(i * window[1].taps + j)
            return jnp.maximum(best, value), *(jnp.where(value > best, tap, w) for w in winners)

        start = tile.full(-jnp.inf, x.dtype), *[tile.full(0, jnp.int16)] * finds_winners
        found = _repeat(window[0].taps, window[1].taps, step, start)
        for ref, value in zip(outputs, found, strict=True):
            tile.store(ref, *where, value=value)

    y = _result(x, window)
    out_type = y, *[y.update(dtype=jnp.int16)] * finds_winners
    return tuple(
        elementwise.launch(body, target, name="max_pool", out_type=out_type, over=y, vectors=1)(x)
    )


@functools.partial(jax.jit, static_argnames=("window", "target"))
def maximum_gradient(
    winners: jax.Array, d_y: jax.Array, *, window: Window, target: Target
) -> _Arrays:
    def share(tile: Registers, where: _Arrays, tap: jax.Array, d_y: Ref, winners: Ref) -> jax.Array:
        won = tile.load(winners, *where) == tile.per_vector(tap.astype(jnp.int16))
        return jnp.where(won, tile.load(d_y, *where), 0).astype(jnp.float32)

    return _gradient("max_pool_backward", share, window, target, d_y, winners)


@functools.partial(jax.jit, static_argnames=("window", "count_padding", "target"))
def average(x: jax.Array, *, window: Window, count_padding: bool, target: Target) -> jax.Array:
    def body(tile: Registers, where: _Arrays, x: Ref, out: Ref) -> None:
        def step(i: Index, j: Index, total: jax.Array) -> jax.Array:
            return total + tile.load(x, *_tap(window, where, i, j)).astype(jnp.float32)

        total = _repeat(window[0].taps, window[1].taps, step, tile.full(0))
        tile.store(out, *where, value=total * _weight(tile, window, where, count_padding))

    y = _result(x, window)
    return elementwise.launch(body, target, name="avg_pool", out_type=y, over=y, vectors=1)(x)


def average_and_save(x: jax.Array, **options: Any) -> tuple[jax.Array, None]:
    return average(x, **options), None


@functools.partial(jax.jit, static_argnames=("window", "count_padding", "target"))
def average_gradient(
    _: None, d_y: jax.Array, *, window: Window, count_padding: bool, target: Target
) -> _Arrays:
    def share(tile: Registers, where: _Arrays, _: jax.Array, d_y: Ref) -> jax.Array:
        weight = _weight(tile, window, where, count_padding)
        return tile.load(d_y, *where).astype(jnp.float32) * weight

    return _gradient("avg_pool_backward", share, window, target, d_y)


def _gradient(
    name: str, share: Callable[..., jax.Array], window: Window, target: Target, *inputs: jax.Array
) -> _Arrays:
    """Sums `share(tile, output's indices, tap, *refs)` over the windows that cover each pixel."""

    def body(tile: Registers, where: _Arrays, refs: tuple[Ref, ...], d_x: Ref) -> None:
        def covering(slide: Slide, position: jax.Array, back: Index) -> _Arrays:
            """Returns an output, or -1 if its window ends too soon, and this pixel's tap."""
            padded = position + slide.before
            output = lax.div(padded, tile.starts.full(slide.stride, jnp.int32)) - back
            tap = padded - output * slide.stride
            return jnp.where(tap < slide.taps, output, -1), tap

        def step(i: Index, j: Index, total: jax.Array) -> jax.Array:
            image, y, x, channel = where
            y, tap_y = covering(window[0], y, i)
            x, tap_x = covering(window[1], x, j)
            return total + share(
                tile, (image, y, x, channel), tap_y * window[1].taps + tap_x, *refs
            )

        down, across = (cdiv(slide.taps, slide.stride) for slide in window)
        tile.store(d_x, *where, value=_repeat(down, across, step, tile.full(0)))

    batch, _, _, channels = inputs[0].shape
    dtype = inputs[0].dtype
    d_x = jax.ShapeDtypeStruct((batch, window[0].size, window[1].size, channels), dtype)
    return (elementwise.launch(body, target, name=name, out_type=d_x, over=d_x, vectors=2)(inputs),)


def _result(x: jax.Array, window: Window) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((len(x), *(s.outputs for s in window), x.shape[-1]), x.dtype)


def _tap(window: Window, where: _Arrays, i: Index, j: Index) -> _Arrays:
    down, across = window
    image, y, x, channel = where
    return (
        image,
        y * down.stride + (i - down.before),
        x * across.stride + (j - across.before),
        channel,
    )


def _weight(tile: Registers, window: Window, where: _Arrays, count_padding: bool) -> Any:
    count = counted(window[0], where[1], count_padding) * counted(
        window[1], where[2], count_padding
    )
    return 1 / count if count_padding else tile.per_vector(1 / count.astype(jnp.float32))


def _repeat[T](rows: int, columns: int, step: Callable[[Index, Index, T], T], carry: T) -> T:
    """Calls `step` for each tap. Small windows are unrolled, so their loads overlap."""
    if rows * columns > _MOST_UNROLLED:
        return lax.fori_loop(
            0, rows * columns, lambda n, carry: step(div(n, columns), mod(n, columns), carry), carry
        )
    for n in range(rows * columns):
        carry = step(*divmod(n, columns), carry)
    return carry
