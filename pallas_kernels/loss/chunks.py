"""The loss on the kernels, and its custom VJPs.

Recomputing the logits in the backward pass costs a fourth matmul. So for a total, the forward pass
takes a chunk of rows at a time all the way to its gradients, and the backward pass scales them.
That cannot serve a cotangent for each row, or label smoothing, whose gradient needs each row's
log-sum-exp beforehand. There the backward pass goes through the chunks. So it does for a
vocabulary that is split over devices, none of which knows the log-sum-exp alone.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gpu.mosaic import PANEL
from pallas_kernels.loss.kernel import Tiled, softmax_by_tile
from pallas_kernels.loss.reference import ELSEWHERE, Options, capped
from pallas_kernels.loss.rescale import rescaled
from pallas_kernels.loss.tiles import FEW_CHUNKS, choose_chunk_rows
from pallas_kernels.matmul.vjp import Factor, product
from pallas_kernels.shapes import cdiv, pad_to_multiple
from pallas_kernels.target import Target

_MARGIN = 24  # A row whose label's logit is further below its maximum takes a pass of its own.
_LEAST_GAIN = 2**-12

_jit = functools.partial(jax.jit, static_argnames=("options", "target"))


class _Known(NamedTuple):
    """What a backward pass knows of each row."""

    lse: jax.Array
    weights: jax.Array  # The cotangents, scaled to at most 1.


def losses(x: jax.Array, w: jax.Array, labels: jax.Array, **static: Any) -> jax.Array:
    """Computes `reference.losses`."""
    return losses_forward(x, w, labels, **static)[0]


@_jit
def losses_forward(
    x: jax.Array, w: jax.Array, labels: jax.Array, *, options: Options, target: Target
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    vocabulary = options.vocabulary(w)
    labels = options.own_labels(labels, w)
    tiled = softmax_by_tile(x, w, labels, vocabulary, options, target)
    entropies, lse = _merged(tiled, options)
    if tiled.logit_sums is not None:
        mean = tiled.logit_sums.sum(axis=0) / (vocabulary * options.shares)
        entropies += options.smoothing * options.total(tiled.picked.sum(axis=0) - mean)
    return _with_z_loss(entropies, lse, labels, options), (x, w, labels, lse)


@_jit
def losses_backward(
    saved: tuple[jax.Array, ...], cotangents: jax.Array, *, options: Options, target: Target
) -> tuple[Any, ...]:
    x, w, labels, lse = saved
    # `shard_map` gives each device an equal part of the cotangent of a result that all have.
    cotangents = jnp.where(labels < 0, 0, cotangents) * options.shares
    # Small ones would underflow in float16. A power of two rounds nothing.
    scale = jnp.ldexp(jnp.float32(1), jnp.frexp(jnp.abs(cotangents).max())[1])
    _, d_x, d_w = _gradients(x, w, labels, _Known(lse, cotangents / scale), options, target)
    return *_scaled(d_x, d_w, scale), None


def total_loss(
    x: jax.Array, w: jax.Array, labels: jax.Array, share: jax.Array, **static: Any
) -> jax.Array:
    """Computes `reference.total_loss`."""
    return share * losses(x, w, labels, **static).sum()


@_jit
def total_forward(
    x: jax.Array,
    w: jax.Array,
    labels: jax.Array,
    share: jax.Array,
    *,
    options: Options,
    target: Target,
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    total, d_x, d_w = _gradients(x, w, labels, None, options, target)
    return share * total, (d_x, d_w, share)


def total_backward(saved: tuple[jax.Array, ...], cotangent: jax.Array, **_: Any) -> tuple[Any, ...]:
    d_x, d_w, share = saved
    return *_scaled(d_x, d_w, share * cotangent), None, None


def _scaled(d_x: jax.Array, d_w: jax.Array, scale: jax.Array) -> list[jax.Array]:
    return [(d * scale).astype(d_x.dtype) for d in (d_x, d_w)]


def _gradients(
    x: jax.Array,
    w: jax.Array,
    labels: jax.Array,
    known: _Known | None,
    options: Options,
    target: Target,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the summed loss without smoothing, and the gradients for `x` and `w`."""
    rows = len(x)
    vocabulary = options.vocabulary(w)
    chunk_rows = choose_chunk_rows(rows, vocabulary)
    padded = pad_to_multiple(w, *((PANEL, 1) if options.transpose_w else (1, PANEL)))
    # A few sums in bfloat16 lose little. float16 could overflow, as nothing is scaled yet.
    narrow = cdiv(rows, chunk_rows) <= FEW_CHUNKS and w.dtype == jnp.bfloat16
    d_w: Any = None if narrow else jnp.zeros((1, *padded.shape), jnp.float32)
    d_xs: list[jax.Array] = []
    total = jnp.float32(0)
    for start in range(0, rows, chunk_rows):
        part = slice(start, start + chunk_rows)
        chunk, own_labels, own = jax.tree.map(lambda a, part=part: a[part], (x, labels, known))
        # XLA must finish with one chunk before it starts the next, or it would hold both.
        chunk, total, d_xs, d_w = lax.optimization_barrier((chunk, total, d_xs, d_w))
        loss, d_x, d_w = _chunk(chunk, padded, own_labels, own, d_w, vocabulary, options, target)
        total += loss
        d_xs.append(d_x)
    return total, jnp.concatenate(d_xs), d_w[0, : w.shape[0], : w.shape[1]]


@functools.partial(jax.jit, static_argnames=("vocabulary", "options", "target"))
def _chunk(
    x: jax.Array,
    w: jax.Array,
    labels: jax.Array,
    known: _Known | None,
    d_w: jax.Array | None,
    vocabulary: int,
    options: Options,
    target: Target,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the rows' summed loss, its gradient for them, and `d_w` plus its gradient for `w`."""
    floors = known.lse if known else _floors(x, w, labels, options)
    offsets = None
    if options.smoothing:
        offsets = options.smoothing / (vocabulary * options.shares) / _gains(floors, options)
    tiled = softmax_by_tile(x, w, labels, vocabulary, options, target, floors, offsets)
    matrix, factors = _logit_gradients(tiled, labels, floors, vocabulary, options, target)
    factors = (factors * known.weights if known else factors)[:, None]
    d_logits = Factor(matrix[None])
    scaled = Factor((x * factors).astype(x.dtype)[None])
    weights = Factor(w[None], options.transpose_w)
    d_x = product(d_logits, weights.T, target, dtype=jnp.float32)[0] * factors
    d_w = product(scaled.T, d_logits, target, options.transpose_w, plus=d_w)
    return _with_z_loss(*_merged(tiled), labels, options).sum(), d_x.astype(x.dtype), d_w


def _merged(tiled: Tiled, across: Options | None = None) -> tuple[jax.Array, jax.Array]:
    """Returns each row's plain cross-entropy and log-sum-exp, of this device or `across` all."""
    row_max = tiled.maxima.max(axis=0)
    row_max = across.peak(row_max) if across else row_max
    parts = (tiled.totals * jnp.exp(tiled.maxima - row_max)).sum(axis=0), tiled.picked.sum(axis=0)
    total, picked = across.total(parts) if across else parts
    above_peak = jnp.log(total)
    return row_max - picked + above_peak, row_max + above_peak


def _with_z_loss(
    entropies: jax.Array, lse: jax.Array, labels: jax.Array, options: Options
) -> jax.Array:
    """Adds the z-loss to each row's cross-entropy. An ignored row gets 0."""
    full = entropies + options.z_loss * lse**2 if options.z_loss else entropies
    return jnp.where(labels < 0, 0, full)


def _gains(lse: jax.Array, options: Options) -> jax.Array:
    """Returns the factor of each row's probabilities in its gradient, which is never 0."""
    if not options.z_loss:
        return jnp.ones_like(lse)
    gains = 1 + 2 * options.z_loss * lse
    return jnp.where(jnp.abs(gains) < _LEAST_GAIN, _LEAST_GAIN, gains)


def _floors(x: jax.Array, w: jax.Array, labels: jax.Array, options: Options) -> jax.Array:
    """Returns a value a little above each label's logit, and so above most rows' maxima."""
    # Only bfloat16 has the range for exponentials that are far below 1.
    if x.dtype != jnp.bfloat16:
        return jnp.full(len(x), -jnp.inf, jnp.float32)
    rows = jnp.take(w if options.transpose_w else w.T, labels, axis=0, mode="clip")
    return capped((x.astype(jnp.float32) * rows).sum(axis=1), options.softcap) + _MARGIN


def _logit_gradients(
    tiled: Tiled,
    labels: jax.Array,
    floors: jax.Array,
    vocabulary: int,
    options: Options,
    target: Target,
) -> tuple[jax.Array, jax.Array]:
    """Returns `gain * probabilities - targets`, as a matrix and a factor for each of its rows.

    Where all of a row's tiles have their maximum clamped to the floor, its exponentials need no
    rescaling.
    """
    assert tiled.exponentials is not None
    entropies, lse = _merged(tiled)
    if options.split:  # The floors are the log-sum-exps over all devices.
        lse = floors
        entropies = jnp.where(labels == ELSEWHERE, 1, lse - tiled.picked.sum(axis=0))
    # An offset was divided by the gain at the floor, so that very gain must multiply it.
    gains = _gains(floors if options.smoothing else lse, options)
    factors = jnp.where(labels < 0, 0, gains * jnp.exp(tiled.maxima - lse))
    # Not by comparing with the floors: XLA may compute those twice, and round them differently.
    uneven = (tiled.maxima != tiled.maxima[:1]).any(axis=0) | jnp.isinf(floors)
    matrix = rescaled(tiled.exponentials, factors, uneven, tiled.width, target)
    row_factors = jnp.where(uneven, 1, factors[0])
    smoothed_away = options.smoothing * (1 - 1 / (vocabulary * options.shares))
    gradient = gains * jnp.expm1(-entropies) + (gains - 1 + smoothed_away)
    if options.softcap is not None:
        gradient *= 1 - (tiled.picked.sum(axis=0) / options.softcap) ** 2
    # The label's entry is the largest, so the row's factor makes up for its rounding.
    at_label = lax.reduce_precision(gradient / row_factors, 8, jnp.finfo(matrix.dtype).nmant)
    adjusts = ~uneven & (labels >= 0) & (labels != ELSEWHERE) & (at_label != 0)
    row_factors = jnp.where(adjusts, gradient / at_label, row_factors)
    matrix = matrix.at[jnp.arange(len(labels)), labels].set(
        at_label.astype(matrix.dtype), mode="drop", unique_indices=True, wrap_negative_indices=False
    )
    return matrix, row_factors
