"""Attention with a soft cap, ALiBi, a bias or a mask, beside FlexAttention and cuDNN."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from benchmarks.harness.isolation import in_fresh_process
from benchmarks.harness.result import Result
from benchmarks.ops.dense import timed, total_bytes
from benchmarks.peers.xla_llama import cudnn_attention
from pallas_kernels.testing import check_parity
from pallas_kernels.timing import kernel_microseconds

BATCH = 4
SEQ = 4096
HEADS = 32
KV_HEADS = 8
HEAD_DIM = 128
SOFTCAP = 50.0
PREFIX = 1024
KINDS = "soft cap", "ALiBi", "bias", "prefix-LM"


@dataclasses.dataclass(frozen=True)
class Case:
    """One kind of causal attention. With a prefix-LM mask, every query also sees `PREFIX` keys."""

    kind: str
    backward: bool

    @property
    def name(self) -> str:
        return f"scores {self.kind}" + ", with backward" * self.backward

    @property
    def flops(self) -> int:
        pairs = SEQ**2 + PREFIX**2 * (self.kind == "prefix-LM")
        return (7 if self.backward else 2) * BATCH * HEADS * HEAD_DIM * pairs

    def operands(self, batch: int = BATCH) -> tuple[Any, ...]:
        """Returns the cotangent, the operands with no gradient, and those with one."""
        q = batch, SEQ, HEADS, HEAD_DIM
        kv = batch, SEQ, KV_HEADS, HEAD_DIM
        shapes = [q, q, kv, kv, *[(1, HEADS, SEQ, SEQ)] * (self.kind == "bias")]
        keys = jax.random.split(jax.random.key(0, impl="rbg"), len(shapes))
        cotangent, *arrays = (
            jax.random.normal(key, shape, jnp.bfloat16)
            for key, shape in zip(keys, shapes, strict=True)
        )
        fixed = {}
        if self.kind == "ALiBi":
            fixed["alibi_slopes"] = 2 ** (-8 * jnp.arange(1.0, HEADS + 1) / HEADS)
        if self.kind == "prefix-LM":
            fixed["mask"] = jnp.tri(SEQ, dtype=bool).at[:, :PREFIX].set(True)[None, None]
        return cotangent, fixed, arrays

    def call(self, attend: Callable[..., Any], cotangent: Any, fixed: Any, arrays: Any) -> Any:
        options = {"softcap": SOFTCAP} if self.kind == "soft cap" else {}

        def forward(q: jax.Array, k: jax.Array, v: jax.Array, bias: Any = None) -> jax.Array:
            return attend(q, k, v, self.kind != "prefix-LM", bias=bias, **fixed, **options)

        if not self.backward:
            return forward(*arrays)
        result, pull_back = jax.vjp(forward, *arrays)
        return result, pull_back(cotangent)

    def run(self) -> Result:
        peers = {"FlexAttention": in_fresh_process(_flex, self.kind, self.backward)}
        functions = [functools.partial(self.call, each) for each in (pk.flash_attention, _cudnn)]
        check_parity(functions[0], *self.operands(batch=2))  # The reference holds every score.
        has_cudnn = self.kind in ("bias", "prefix-LM")
        operands = self.operands()
        with pk.use_implementation("pallas"):
            ours, *cudnn = kernel_microseconds(functions[: 1 + has_cudnn], operands)
        peers |= zip(["cuDNN"], cudnn, strict=False)
        fastest_first = dict(sorted(peers.items(), key=lambda peer: peer[1]))
        moved = total_bytes(operands[1:], jax.eval_shape(functions[0], *operands))
        return timed(self.name, ours, fastest_first, self.flops, moved, False)


def cases() -> list[Case]:
    return [Case(kind, backward) for kind in KINDS for backward in (False, True)]


def _cudnn(q: jax.Array, k: jax.Array, v: jax.Array, causal: bool, **options: Any) -> jax.Array:
    return cudnn_attention(q, k, v, is_causal=causal, **options)


def _flex(kind: str, backward: bool) -> float:
    from benchmarks.peers import torch_kernels  # It needs an extra.

    shapes = (BATCH, SEQ, HEADS, HEAD_DIM), (BATCH, SEQ, KV_HEADS, HEAD_DIM)
    return torch_kernels.flex(kind, backward, *shapes, SOFTCAP, PREFIX)
