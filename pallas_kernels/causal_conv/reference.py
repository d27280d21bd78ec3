"""The causal convolution in plain XLA, on `x[tokens, channels]` with its sequences end to end."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.activation.reference import ACTIVATIONS, Activation
from pallas_kernels.state_rows import read_slots, write_slots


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


@functools.partial(jax.jit, static_argnames="activation")
def convolve(
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    positions: jax.Array,
    history: History | None,
    *,
    activation: Activation | None,
) -> jax.Array:
    """`positions[tokens]` counts the tokens of its own sequence that come before each."""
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
    return (ACTIVATIONS[activation](total) if activation else total).astype(x.dtype)
