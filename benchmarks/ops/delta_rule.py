"""The gated delta rule at Qwen3.5-9B's sizes: prompts beside its peers, and decoding beside a copy.

The peers are jax-linear-attention and flash-linear-attention if they are installed, and else XLA.
"""

import functools
import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk
from benchmarks.harness.isolation import in_fresh_process
from benchmarks.harness.result import Result
from benchmarks.ops.dense import Case, timed, total_bytes
from pallas_kernels.testing import check_parity, with_gradients
from pallas_kernels.timing import kernel_microseconds

_PROMPTS = (1, 8192), (1, 32768), (8, 4096)
_KEY_HEADS = 16
_HEADS = 32
_SIZE = 128
_STEPS = 16


def cases() -> Iterator[Case]:
    for batch, seq in _PROMPTS:
        yield from prompts(batch, seq)
    yield decoding(64)


class _PromptCase(Case):
    def operands(self) -> list[jax.Array]:
        *others, first, second = super().operands()
        return [*others, *_gates(first, second)]

    def run(self) -> Result:
        operands = self.operands()
        check_parity(_rule, *operands[-5:])  # Forward only: the gates' gradients miss the rule.
        with pk.use_implementation("pallas"):
            ours, *others = kernel_microseconds([self.ours, *self.peers.values()], operands)
        peers = dict(zip(self.peers, others, strict=True))
        if self.ours is _rule and importlib.util.find_spec("fla"):
            peers["flash-linear-attention"] = in_fresh_process(_time_fla, self.shapes)
        return timed(self.name, ours, peers, self.flops, total_bytes(operands), False)


def prompts(batch: int, seq: int) -> Iterator[Case]:
    """Yields the forward pass, and that with all gradients."""
    keys = batch, seq, _KEY_HEADS, _SIZE
    values = batch, seq, _HEADS, _SIZE
    shapes: list[tuple[int, ...]] = [keys, keys, values, values[:3], values[:3]]
    peers: dict[str, Any] = {"XLA": functools.partial(_rule, implementation="xla")}
    if importlib.util.find_spec("jla"):
        peers = {"jax-linear-attention": _jax_linear_attention}
    name = f"delta rule {batch}×{seq}×{_HEADS}/{_KEY_HEADS}×{_SIZE}"
    flops = 6 * batch * seq * _HEADS * _SIZE**2  # Those of the rule token by token.
    yield _PromptCase(name, shapes, _rule, peers, flops)
    ours = with_gradients(_rule)
    peers = {key: with_gradients(peer) for key, peer in peers.items()}
    yield _PromptCase(f"{name}, with backward", [values, *shapes], ours, peers, 3 * flops)


def _rule(*operands: jax.Array, **options: Any) -> jax.Array:
    return pk.gated_delta_rule(*operands, normalize_qk=True, **options)


def _jax_linear_attention(q: Any, k: Any, v: Any, log_decay: Any, beta: Any) -> jax.Array:
    """Runs jax-linear-attention's rule, with q and k repeated for each value head."""
    q, k = (x.repeat(_HEADS // _KEY_HEADS, axis=2) for x in (q, k))
    attend = importlib.import_module("jla.ops").linear_attention
    return attend("gated_deltanet", q, k, v, g=log_decay, beta=beta, use_qk_l2norm=True)[0]


def _time_fla(shapes: list[tuple[int, ...]]) -> float:
    from benchmarks.peers import torch_kernels  # It needs an extra.

    return torch_kernels.delta_rule(*shapes)


class _DecodingCase(Case):
    def operands(self) -> list[jax.Array]:
        *qkv, first, second, states = super().operands()
        return [*qkv, *_gates(first, second), states.astype(jnp.float32)]


def decoding(rows: int) -> Case:
    """Returns a case of several decoding steps, beside as many copies of the states.

    The timer donates nothing, so XLA first copies the states. The steps share that one copy.
    """
    slots = np.random.default_rng(0).permutation(rows)

    def steps(*operands: Any) -> Any:
        layout = jax.lax.optimization_barrier(pk.StateRows(slots, slots))
        q, k, v, log_decay, beta, states = operands
        for _ in range(_STEPS):
            out, states = pk.cached_gated_delta_rule(
                q, k, v, log_decay, beta, states, layout, normalize_qk=True
            )
        return out, states

    def copies(*operands: jax.Array) -> jax.Array:
        states = operands[-1]
        for _ in range(1 + _STEPS):
            states = jax.lax.optimization_barrier(-states)
        return states

    keys = rows, _KEY_HEADS, _SIZE
    values = rows, _HEADS, _SIZE
    shapes: list[tuple[int, ...]] = [keys, keys, values, values[:2], values[:2], (*values, _SIZE)]
    moved = 2 * (1 + _STEPS) * rows * _HEADS * _SIZE**2 * 4
    name = f"delta decode of {rows} rows, {_STEPS} steps"
    return _DecodingCase(name, shapes, steps, {"copies": copies}, bytes_moved=moved)


def _gates(first: jax.Array, second: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Makes log-decays and betas of normal numbers."""
    first, second = (jax.nn.sigmoid(x.astype(jnp.float32)) for x in (first, second))
    return -first / 8, second
