"""The kernels of the causal convolution and of its gradients. Operands are as in `reference.py`.

A thread keeps a few channels, and takes a strip of consecutive tokens. So it reads its weights
once, and each input once for all of the strip's tokens that need it.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.activation.formulas import activate, slope
from pallas_kernels.activation.reference import Activation
from pallas_kernels.causal_conv.reference import History, Writes, in_two_passes
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import THREADS, Index, Ref, grid_index, unravel
from pallas_kernels.gpu.registers import Registers, widest_vector
from pallas_kernels.shapes import cdiv, pad_to_multiple
from pallas_kernels.state_rows import StateRows
from pallas_kernels.target import Target

MAX_TAPS = 8
_STRIP = 8
_BLOCKS_PER_SM = 8  # Thread blocks for each SM in the pass that sums the weights' gradients.


class _Channels(NamedTuple):
    """A thread block's channels."""

    tile: Registers
    column: jax.Array

    @classmethod
    def of(cls, tile: Registers, part: jax.Array) -> "_Channels":
        return cls(tile, part * tile.shape[1] + tile.starts.iota(1) * tile.vector)

    def load(self, ref: Ref, *row: Index) -> jax.Array:
        return self.tile.load(ref, *row, self.column).astype(jnp.float32)

    def store(self, ref: Ref, *row: Index, value: jax.Array) -> None:
        self.tile.store(ref, *row, self.column, value=value)

    def store_runs(self, refs: Sequence[Ref], token: Index, value: jax.Array) -> None:
        """Stores to arrays that each have a run of the channels, in order."""
        start = 0
        for ref in refs:
            self.tile.store(ref, token, self.column - start, value=value)
            start += ref.shape[1]

    def windows(
        self, x: Ref, positions: Ref, history: Any, first: jax.Array, taps: int, step: int = 1
    ) -> Iterator[tuple[jax.Array, list[jax.Array]]]:
        """Yields each token of the strip, with the input of each tap.

        With a `step` of -1, the taps look ahead, and `positions` count the tokens that follow.
        """
        offsets = {i - step * lag for i in range(_STRIP) for lag in range(taps)}
        rows = {i: self.tile.load(x, first + i, self.column) for i in sorted(offsets)}
        for i in range(_STRIP):
            position = positions[first + i]
            inputs = []
            for tap, lag in enumerate(reversed(range(taps))):
                earlier = self.tile.full(0)
                if history and lag:  # It is out of bounds unless the token needs it.
                    earlier = self.load(history.states, history.slots[first + i], tap + position)
                own = rows[i - step * lag].astype(jnp.float32)
                is_own = self.tile.full(position, jnp.int32) >= lag
                inputs.append(jnp.where(is_own, own, earlier) if lag else own)
            yield first + i, inputs


def _tile(x: jax.Array, target: Target, splits: Sequence[int] = ()) -> Registers:
    return Registers(THREADS, 1, widest_vector(math.gcd(x.shape[1], *splits), 4), target)


def _run_types(x: jax.Array, splits: Sequence[int]) -> tuple[jax.ShapeDtypeStruct, ...]:
    edges = itertools.pairwise([0, *splits, x.shape[1]])
    return tuple(jax.ShapeDtypeStruct((len(x), end - start), x.dtype) for start, end in edges)


def _weighted(inputs: Sequence[jax.Array], weights: Sequence[jax.Array], bias: Any) -> jax.Array:
    return sum((x * w for x, w in zip(inputs, weights, strict=True)), bias)


@functools.partial(jax.jit, static_argnames=("activation", "splits", "target", "step"))
def convolve(
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    positions: jax.Array,
    history: History | None,
    *,
    activation: Activation | None,
    target: Target,
    splits: tuple[int, ...] = (),
    step: int = 1,
) -> tuple[jax.Array, ...]:
    taps = len(w)
    tile = _tile(x, target, splits)
    sizes = cdiv(len(x), _STRIP), cdiv(x.shape[1], tile.shape[1])

    def body(x: Ref, w: Ref, bias: Ref, positions: Ref, history: Any, *runs: Ref) -> None:
        strip, part = unravel(grid_index("block"), sizes)
        own = _Channels.of(tile, part)
        weights = [own.load(w, tap) for tap in range(taps)]
        start = tile.full(0) if bias is None else own.load(bias)
        for token, inputs in own.windows(x, positions, history, strip * _STRIP, taps, step):
            y = _weighted(inputs, weights, start)
            own.store_runs(runs, token, activate(activation, y) if activation else y)

    out_type = _run_types(x, splits)
    grid = {"block": sizes[0] * sizes[1]}
    kernel = mosaic.launch(body, target, name="causal_conv1d", out_type=out_type, grid=grid)
    history = history and History(history.states, pad_to_multiple(history.slots, _STRIP))
    return tuple(kernel(x, w, bias, pad_to_multiple(positions, _STRIP), history))


def cached(
    x: jax.Array, w: jax.Array, bias: Any, states: jax.Array, rows: StateRows, **options: Any
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    if rows.lengths is None and states.size:
        return _decode(x, w, bias, states, rows, **options)
    remember = functools.partial(_remember, target=options["target"])
    return in_two_passes(functools.partial(convolve, **options), remember, x, w, bias, states, rows)


@functools.partial(jax.jit, static_argnames=("activation", "splits", "target"))
def _decode(
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    states: jax.Array,
    rows: StateRows,
    *,
    activation: Activation | None,
    splits: tuple[int, ...],
    target: Target,
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """Convolves one token of each row, and updates the row's state, in one launch."""
    taps = len(w)
    tile = dataclasses.replace(_tile(x, target, splits), ordered=True)
    sizes = len(x), cdiv(x.shape[1], tile.shape[1])

    def body(states: Ref, x: Ref, w: Ref, bias: Ref, rows: StateRows, *runs: Ref) -> None:
        row, part = unravel(grid_index("block"), sizes)
        own = _Channels.of(tile, part)
        source, final = rows.sources[row], rows.targets[row]
        weights = [own.load(w, tap) for tap in range(taps)]
        start = tile.full(0) if bias is None else own.load(bias)
        inputs = [*(own.load(states, source, i) for i in range(taps - 1)), own.load(x, row)]
        y = _weighted(inputs, weights, start)
        own.store_runs(runs, row, activate(activation, y) if activation else y)
        for i, value in enumerate(inputs[1:]):
            own.store(states, final, i, value=value)

    grid = {"block": sizes[0] * sizes[1]}
    name = "causal_conv1d_decode"
    kernel = mosaic.launch(
        body, target, name=name, out_type=_run_types(x, splits), grid=grid, in_place=1
    )
    *runs, states = kernel(states, x, w, bias, rows)
    return tuple(runs), states


@functools.partial(jax.jit, static_argnames="target")
def _remember(x: jax.Array, states: jax.Array, writes: Writes, *, target: Target) -> jax.Array:
    """Computes `reference.remember` in place. A thread reads all of its inputs before it writes."""
    kept = states.shape[1]
    tile = dataclasses.replace(_tile(x, target), ordered=True)
    sizes = len(writes.sources), cdiv(x.shape[1], tile.shape[1])

    def body(states: Ref, x: Ref, writes: Writes) -> None:
        row, part = unravel(grid_index("block"), sizes)
        own = _Channels.of(tile, part)
        slots = [ref[row] for ref in writes.slots]

        def input_at(index: jax.Array) -> jax.Array:
            """Returns an input by its index among the stored ones, followed by the row's tokens.

            One of the two loads is out of bounds, and gives zeros.
            """
            token = jnp.where(index < kept, -1, writes.firsts[row] + index - kept)
            return own.load(states, writes.sources[row], index) + own.load(x, token)

        @pl.when(functools.reduce(jnp.maximum, slots) >= 0)
        def _() -> None:
            inputs = [[input_at(ref[row] + i) for i in range(kept)] for ref in writes.counts]
            for slot, values in zip(slots, inputs, strict=True):
                for i, value in enumerate(values):
                    own.store(states, slot, i, value=value)

    grid = {"block": sizes[0] * sizes[1]}
    name = "causal_conv1d_states"
    kernel = mosaic.launch(body, target, name=name, out_type=(), grid=grid, in_place=1)
    return kernel(states, x, writes)[0]


def convolve_and_save(*operands: Any, **options: Any) -> tuple[Any, Any]:
    return convolve(*operands, **options), operands


@functools.partial(jax.jit, static_argnames=("activation", "target"))
def gradients(
    saved: Any, cotangents: Sequence[jax.Array], *, activation: Activation | None, target: Target
) -> Any:
    """One pass goes back through the activation, and sums the weights' gradients.

    The gradient of x is then the same convolution, looking ahead.
    """
    x, w, bias, positions, _ = saved
    taps = len(w)
    tile = _tile(x, target)
    strips = cdiv(len(x), _STRIP)
    parts = cdiv(x.shape[1], tile.shape[1])
    turns = cdiv(strips, cdiv(_BLOCKS_PER_SM * target.sms, parts))
    workers = cdiv(strips, turns)

    def body(x: Ref, w: Ref, bias: Ref, positions: Ref, d_y: Ref, d_sum: Ref, sums: Ref) -> None:
        worker, part = unravel(grid_index("block"), (workers, parts))
        own = _Channels.of(tile, part)
        weights = [own.load(w, tap) for tap in range(taps)]
        start = tile.full(0) if bias is None else own.load(bias)

        def add(turn: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            first = (worker * turns + turn) * _STRIP
            for token, inputs in own.windows(x, positions, None, first, taps):
                d = own.load(d_y, token)
                if activation:
                    d *= slope(activation, _weighted(inputs, weights, start))
                own.store(d_sum, token, value=d)
                terms = [*(d * each for each in inputs), d]
                totals = [total + term for total, term in zip(totals, terms, strict=True)]
            return totals

        for i, total in enumerate(lax.fori_loop(0, turns, add, [tile.full(0)] * (taps + 1))):
            own.store(sums, worker, i, value=total)

    out_type = (
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        jax.ShapeDtypeStruct((workers, taps + 1, x.shape[1]), jnp.float32),
    )
    grid = {"block": workers * parts}
    name = "causal_conv1d_backward"
    kernel = mosaic.launch(body, target, name=name, out_type=out_type, grid=grid)
    d_sum, sums = kernel(x, w, bias, pad_to_multiple(positions, turns * _STRIP), *cotangents)
    sums = sums.sum(axis=0)
    d_bias = None if bias is None else sums[taps].astype(bias.dtype)

    # A token is read by the one `lag` after it if that one's position is at least `lag`.
    later = jnp.pad(positions, (0, taps))
    readers = sum((later[lag : lag + len(x)] >= lag for lag in range(1, taps)), 0 * positions)
    [d_x] = convolve(d_sum, w, None, readers, None, activation=None, target=target, step=-1)
    return d_x, sums[:taps].astype(w.dtype), d_bias, None, None
