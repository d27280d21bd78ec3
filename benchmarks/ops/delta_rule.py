"""The gated delta rule at Qwen3.5-9B's sizes: prompts beside XLA, and decoding beside a copy."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk
from benchmarks.ops.dense import Case
from pallas_kernels.testing import with_gradients

_KEY_HEADS = 16
_HEADS = 32
_SIZE = 128


def cases() -> Iterator[Case]:
    for batch, seq in (1, 8192), (1, 32768), (8, 4096):
        yield from prompts(batch, seq)
    yield decoding(64)


def prompts(batch: int, seq: int) -> Iterator[Case]:
    """Yields the forward pass, and that with the gradients of q, k and v."""
    keys = batch, seq, _KEY_HEADS, _SIZE
    values = batch, seq, _HEADS, _SIZE

    def rule(implementation: pk.Implementation) -> Any:
        options: dict[str, Any] = {"normalize_qk": True, "implementation": implementation}
        return lambda q, k, v: pk.gated_delta_rule(q, k, v, *_gates(v), **options)

    name = f"delta rule {batch}×{seq}×{_HEADS}/{_KEY_HEADS}×{_SIZE}"
    flops = 6 * batch * seq * _HEADS * _SIZE**2  # Those of the rule token by token.
    yield Case(name, [keys, keys, values], rule("auto"), {"XLA": rule("xla")}, flops)
    ours = with_gradients(rule("auto"))
    peers = {"XLA": with_gradients(rule("xla"))}
    yield Case(f"{name}, with backward", [values, keys, keys, values], ours, peers, 3 * flops)


class _DecodingCase(Case):
    def operands(self) -> list[jax.Array]:
        *others, states = super().operands()
        return [*others, states.astype(jnp.float32)]


def decoding(rows: int) -> Case:
    """The timer donates nothing, so XLA first copies the states, and the peer makes two copies."""
    slots = np.random.default_rng(0).permutation(rows)

    def step(q: jax.Array, k: jax.Array, v: jax.Array, states: jax.Array) -> Any:
        layout = jax.lax.optimization_barrier(pk.StateRows(slots, slots))
        return pk.cached_gated_delta_rule(q, k, v, *_gates(v), states, layout, normalize_qk=True)

    def copies(*operands: jax.Array) -> jax.Array:
        return -jax.lax.optimization_barrier(-operands[3])

    keys = rows, _KEY_HEADS, _SIZE
    shapes: list[tuple[int, ...]] = [
        keys,
        keys,
        (rows, _HEADS, _SIZE),
        (rows, _HEADS, _SIZE, _SIZE),
    ]
    moved = 4 * rows * _HEADS * _SIZE**2 * 4
    name = f"delta decode of {rows} rows, after a copy"
    return _DecodingCase(name, shapes, step, {"two copies": copies}, bytes_moved=moved)


def _gates(v: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns log-decays and betas, as data that XLA cannot work on while it compiles."""
    first, second = np.random.default_rng(0).random((2, *v.shape[:-1]), np.float32)
    return jax.lax.optimization_barrier((jnp.asarray(-first / 8), jnp.asarray(second)))
