"""Says which tokens of a step continue which stored states, for the recurrent ops."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.shapes import checked_integers


class StateRows(NamedTuple):
    """The rows of a step, whose tokens lie end to end, perhaps with padding after them.

    Each field is integers `[rows]`. A slot is an index into the array of states, and a negative
    one means none. A slot that one row writes must not be read or written by another row.

    Attributes:
      sources: the slot that each row starts from. With none, it starts from zeros.
      targets: the slot that gets the state after its last token. It may be the source.
      lengths: the tokens of each row. One with none writes nothing. None means one token for each
        row, and saves the launches for prompts.
      snapshots: a further slot, which gets the state after `snapshot_lengths` of the row's tokens,
        from 1 to all of them. It may be the source, but not the target. It needs `lengths`.
    """

    sources: Any
    targets: Any
    lengths: Any = None
    snapshots: Any = None
    snapshot_lengths: Any = None


def checked_rows(op: str, rows: StateRows, tokens: int, slots: int) -> StateRows:
    """Returns the rows in int32, with -1 for each slot that does not exist or is not used."""
    if not isinstance(rows, StateRows):
        raise TypeError(f"{op}: rows must be a StateRows, not {type(rows).__name__}")
    if (rows.snapshots is None) != (rows.snapshot_lengths is None):
        raise ValueError(f"{op}: snapshots and snapshot_lengths go together")
    if rows.lengths is None and rows.snapshots is not None:
        raise ValueError(f"{op}: snapshots need lengths")
    shape = (tokens if rows.lengths is None else jnp.asarray(rows.lengths).size,)
    given = {name: x for name, x in rows._asdict().items() if x is not None}
    rows = StateRows(**{name: checked_integers(op, name, x, shape) for name, x in given.items()})

    def usable(slot: jax.Array, is_used: Any = True) -> jax.Array:
        return jnp.where((slot >= 0) & (slot < slots) & is_used, slot, -1)

    if rows.lengths is None:
        return StateRows(usable(rows.sources), usable(rows.targets))
    ends = jnp.minimum(jnp.maximum(rows.lengths, 0).cumsum(dtype=jnp.int32), tokens)
    lengths = jnp.diff(ends, prepend=jnp.int32(0))
    snapshots = jnp.full_like(lengths, -1)
    cuts = jnp.zeros_like(lengths)
    if rows.snapshots is not None:
        snapshots = usable(rows.snapshots, lengths > 0)
        cuts = jnp.where(snapshots < 0, 0, jnp.clip(rows.snapshot_lengths, 1, lengths))
    sources, targets = (usable(slot, lengths > 0) for slot in (rows.sources, rows.targets))
    return StateRows(sources, targets, lengths, snapshots, cuts)


def first_tokens(rows: StateRows) -> jax.Array:
    if rows.lengths is None:
        return jnp.arange(len(rows.sources), dtype=jnp.int32)
    return rows.lengths.cumsum(dtype=jnp.int32) - rows.lengths


def read_slots(states: jax.Array, slots: jax.Array) -> jax.Array:
    """Returns `states[slots]`, with zeros for a slot out of bounds, such as a negative one."""
    return states.at[slots].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def write_slots(states: jax.Array, slots: jax.Array, values: jax.Array) -> jax.Array:
    return states.at[slots].set(values, mode="drop", wrap_negative_indices=False)
