"""The loss on the kernels, and its custom VJP.

Recomputing the logits in the backward pass would cost a fourth matmul. So the forward pass
takes a chunk of rows at a time all the way to its gradients, and the backward pass scales them.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gpu.mosaic import PANEL
from pallas_kernels.loss.kernel import Tiled, softmax_by_tile
from pallas_kernels.loss.reference import capped
from pallas_kernels.loss.rescale import rescaled
from pallas_kernels.loss.tiles import FEW_CHUNKS, choose_chunk_rows
from pallas_kernels.matmul.vjp import Factor, product
from pallas_kernels.shapes import cdiv, pad_to_multiple
from pallas_kernels.target import Target

_MARGIN = 24  # A row whose label's logit is further below its maximum takes a pass of its own.


@functools.partial(jax.jit, static_argnames=("transpose_w", "softcap", "target"))
def total_loss(
    x: jax.Array,
    w: jax.Array,
    labels: jax.Array,
    share: jax.Array,
    *,
    transpose_w: bool,
    softcap: float | None,
    target: Target,
) -> jax.Array:
    """As `reference.total_loss`."""
    vocabulary = w.shape[0 if transpose_w else 1]
    tiled = softmax_by_tile(x, w, labels, vocabulary, transpose_w, softcap, target)
    return share * _losses(tiled, labels)[0].sum()


@functools.partial(jax.jit, static_argnames=("transpose_w", "softcap", "target"))
def forward(
    x: jax.Array,
    w: jax.Array,
    labels: jax.Array,
    share: jax.Array,
    *,
    transpose_w: bool,
    softcap: float | None,
    target: Target,
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    rows, vocabulary = len(x), w.shape[0 if transpose_w else 1]
    chunk_rows = choose_chunk_rows(rows, vocabulary)
    padded = pad_to_multiple(w, *((PANEL, 1) if transpose_w else (1, PANEL)))
    # A few sums in bfloat16 lose little. float16 could overflow, as nothing is scaled yet.
    narrow = cdiv(rows, chunk_rows) <= FEW_CHUNKS and w.dtype == jnp.bfloat16
    d_w: Any = None if narrow else jnp.zeros((1, *padded.shape), jnp.float32)
    d_xs: list[jax.Array] = []
    total = jnp.float32(0)
    for start in range(0, rows, chunk_rows):
        chunk, chunk_labels = x[start : start + chunk_rows], labels[start : start + chunk_rows]
        # XLA must finish with one chunk before it starts the next, or it would hold both.
        chunk, total, d_xs, d_w = lax.optimization_barrier((chunk, total, d_xs, d_w))
        loss, d_x, d_w = _chunk(
            chunk, padded, chunk_labels, d_w, vocabulary, transpose_w, softcap, target
        )
        total, d_xs = total + loss, [*d_xs, d_x]
    return share * total, (jnp.concatenate(d_xs), d_w[0, : w.shape[0], : w.shape[1]], share)


def backward(saved: tuple[jax.Array, ...], cotangent: jax.Array, **_: Any) -> tuple[Any, ...]:
    d_x, d_w, share = saved
    return *((d * (share * cotangent)).astype(d_x.dtype) for d in (d_x, d_w)), None, None


@functools.partial(jax.jit, static_argnames=("vocabulary", "transpose_w", "softcap", "target"))
def _chunk(
    x: jax.Array,
    w: jax.Array,
    labels: jax.Array,
    d_w: jax.Array | None,
    vocabulary: int,
    transpose_w: bool,
    softcap: float | None,
    target: Target,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The rows' summed loss, its gradient for them, and `d_w` plus its gradient for `w`."""
    floors = _floors(x, w, labels, transpose_w, softcap)
    tiled = softmax_by_tile(x, w, labels, vocabulary, transpose_w, softcap, target, floors)
    losses, log_totals = _losses(tiled, labels)
    matrix, factors = _logit_gradients(tiled, labels, losses, log_totals, floors, softcap, target)
    d_logits, scaled = Factor(matrix[None]), Factor((x * factors).astype(x.dtype)[None])
    d_x = product(d_logits, Factor(w[None], transpose_w).T, target, dtype=jnp.float32)[0] * factors
    d_w = product(scaled.T, d_logits, target, transpose_w, plus=d_w)
    return losses.sum(), d_x.astype(x.dtype), d_w


def _losses(tiled: Tiled, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row's loss and log-sum-exp: 0 and infinity for an ignored row."""
    row_max = tiled.maxima.max(axis=0)
    above_peak = jnp.log((tiled.totals * jnp.exp(tiled.maxima - row_max)).sum(axis=0))
    losses = row_max - tiled.picked.sum(axis=0) + above_peak
    return jnp.where(labels < 0, 0, losses), jnp.where(labels < 0, jnp.inf, row_max + above_peak)


def _floors(
    x: jax.Array, w: jax.Array, labels: jax.Array, transpose_w: bool, softcap: float | None
) -> jax.Array:
    """A little above each label's logit, and so above nearly every row's maximum."""
    # Only bfloat16 has the range for exponentials that are far below 1.
    if x.dtype != jnp.bfloat16:
        return jnp.full(len(x), -jnp.inf, jnp.float32)
    rows = jnp.take(w if transpose_w else w.T, labels, axis=0, mode="clip")
    return capped((x.astype(jnp.float32) * rows).sum(axis=1), softcap) + _MARGIN


def _logit_gradients(
    tiled: Tiled,
    labels: jax.Array,
    losses: jax.Array,
    log_totals: jax.Array,
    floors: jax.Array,
    softcap: float | None,
    target: Target,
) -> tuple[jax.Array, jax.Array]:
    """Probabilities less 1 at the label, as a matrix and a factor for each of its rows.

    Where all of a row's tiles have their maximum clamped to the floor, its exponentials need no
    rescaling.
    """
    assert tiled.exponentials is not None
    uneven, factors = tiled.maxima.max(axis=0) > floors, jnp.exp(tiled.maxima - log_totals)
    matrix = rescaled(tiled.exponentials, factors, uneven, tiled.width, target)
    row_factors, gradient = jnp.where(uneven, 1, factors[0]), jnp.expm1(-losses)
    if softcap is not None:
        gradient *= 1 - (tiled.picked.sum(axis=0) / softcap) ** 2
    # The label's entry is the largest, so the row's factor makes up for its rounding.
    at_label = lax.reduce_precision(gradient / row_factors, 8, jnp.finfo(matrix.dtype).nmant)
    row_factors = jnp.where(~uneven & (at_label < 0), gradient / at_label, row_factors)
    matrix = matrix.at[jnp.arange(len(labels)), labels].set(
        at_label.astype(matrix.dtype), mode="drop", unique_indices=True, wrap_negative_indices=False
    )
    return matrix, row_factors[:, None]
