"""The causal convolution in plain XLA, on `x[tokens, channels]` with its sequences end to end."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.activation.reference import ACTIVATIONS, Activation
from pallas_kernels.state_rows import StateRows, first_tokens, read_slots, write_slots


class History(NamedTuple):
    """The inputs that came before each sequence's first token."""

    states: jax.Array  # [slots, taps - 1, channels], the oldest first.
    slots: jax.Array  # [tokens]. A negative one means zeros.


class Writes(NamedTuple):
    """Where each row's last inputs go. Each array is integers `[rows]`."""

    sources: Any
    firsts: Any  # Its first token.
    slots: list[Any]  # Its target, and any snapshot.
    counts: list[Any]  # For each of those, after how many of its tokens.


def cached(*operands: Any, **options: Any) -> tuple[tuple[jax.Array, ...], jax.Array]:
    return in_two_passes(functools.partial(convolve, **options), remember, *operands)


def in_two_passes(
    convolve: Callable[..., tuple[jax.Array, ...]],
    remember: Callable[..., jax.Array],
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    states: jax.Array,
    rows: StateRows,
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """Convolves a step's tokens, and then updates the states. The kernels share this."""
    firsts = first_tokens(rows)
    lengths = jnp.ones_like(firsts) if rows.lengths is None else rows.lengths
    row = tokens = jnp.arange(len(x), dtype=jnp.int32)
    if rows.lengths is not None:
        row = jnp.searchsorted(firsts + lengths, tokens, side="right", method="compare_all")
    # Each token of the padding is a sequence of its own.
    positions = jnp.where(row < len(firsts), tokens - read_slots(firsts, row), 0)
    has_history = states.size and firsts.size
    history = History(states, read_slots(rows.sources + 1, row) - 1) if has_history else None
    runs = convolve(x, w, bias, positions, history)
    if not (has_history and x.size):
        return runs, states
    writes = Writes(rows.sources, firsts, [rows.targets], [lengths])
    if rows.snapshots is not None:
        writes.slots.append(rows.snapshots)
        writes.counts.append(rows.snapshot_lengths)
    runs, states = jax.lax.optimization_barrier((runs, states))  # Or XLA would copy the states.
    return runs, remember(x, states, writes)


@jax.jit
def remember(x: jax.Array, states: jax.Array, writes: Writes) -> jax.Array:
    """Returns the states, with the inputs that the rows' next tokens will need."""
    kept = states.shape[1]
    before = read_slots(states, writes.sources)

    def after(counts: jax.Array) -> jax.Array:
        index = counts[:, None] + jnp.arange(kept)  # It counts the stored inputs too.
        old = jnp.take_along_axis(before, jnp.minimum(index, kept - 1)[..., None], axis=1)
        new = read_slots(x, writes.firsts[:, None] + index - kept)
        return jnp.where((index < kept)[..., None], old, new)

    # The barrier puts all reads first. Otherwise XLA would copy the states to write them.
    inputs, states = jax.lax.optimization_barrier((list(map(after, writes.counts)), states))
    for slots, values in zip(writes.slots, inputs, strict=True):
        states = write_slots(states, slots, values)
    return states


@functools.partial(jax.jit, static_argnames=("activation", "splits"))
def convolve(
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    positions: jax.Array,
    history: History | None,
    *,
    activation: Activation | None,
    splits: tuple[int, ...] = (),
) -> tuple[jax.Array, ...]:
    """Returns the runs of channels between `splits`.

    `positions[tokens]` counts the tokens of its own sequence that come before each.
    """
    wide = jnp.promote_types(x.dtype, jnp.float32)
    taps = len(w)
    padded = jnp.pad(x, ((taps - 1, 0), (0, 0))).astype(wide)
    total: Any = 0 if bias is None else bias.astype(wide)
    for tap in range(taps):
        lag = taps - 1 - tap
        earlier: Any = 0
        if history and lag:
            entries = history.states.reshape(-1, x.shape[1])
            index = history.slots * (taps - 1) + tap + positions
            earlier = read_slots(entries, jnp.where(history.slots < 0, -1, index))
        inputs = jnp.where(positions[:, None] >= lag, padded[tap : tap + len(x)], earlier)
        total += inputs * w[tap].astype(wide)
    out = (ACTIVATIONS[activation](total) if activation else total).astype(x.dtype)
    return tuple(jnp.split(out, splits, axis=1))
