"""Quantized matmuls beside XLA's bfloat16 one, and beside PyTorch's int4 kernel."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from benchmarks.harness.isolation import in_fresh_process
from benchmarks.harness.result import Result
from benchmarks.ops.dense import timed, total_bytes
from pallas_kernels.presets import SCHEMES
from pallas_kernels.testing import check_parity
from pallas_kernels.timing import kernel_microseconds

K = 4096
N = 14336
_OF_LLAMA = (K, N), (N, K), (K, K)
# The widths and MLPs of Qwen2.5-7B, Gemma-3-4B, Phi-4-mini and Qwen3-32B.
_MLPS = (3584, 18944), (2560, 10240), (3072, 8192), (5120, 25600)
_OF_REAL_MODELS = *_OF_LLAMA[1:], *(shape for up in _MLPS for shape in (up, up[::-1]))


@dataclasses.dataclass(frozen=True)
class Case:
    m: int
    bits: Any
    group_size: int | None
    both: bool = False  # The activations are quantized too, beforehand.
    k: int = K
    n: int = N

    @property
    def name(self) -> str:
        kind = self.bits if self.bits == "fp8" else f"int{self.bits}"
        name = f"quant {kind if self.both else 'bf16'}×{kind} {self.m}×{self.k}×{self.n}"
        if self.group_size == SCHEMES[kind][1]:
            return name
        return f"{name}, groups of {self.group_size}" if self.group_size else f"{name}, no groups"

    @property
    def has_tinygemm(self) -> bool:
        return self.bits == 4 and self.m <= 64 and (self.k, self.n) == (K, N)

    def quantized(self, x: jax.Array, w: jax.Array) -> tuple[Any, pk.Quantized]:
        quantize = functools.partial(pk.quantize, bits=self.bits, group_size=self.group_size)
        return quantize(x, axis=-1) if self.both else x, quantize(w)

    def run(self) -> Result:
        keys = jax.random.split(jax.random.key(0, impl="rbg"))
        x, w = map(
            jax.random.normal, keys, [(self.m, self.k), (self.k, self.n)], [jnp.bfloat16] * 2
        )
        operands = self.quantized(x, w)
        check_parity(pk.quant_matmul, *operands)
        with pk.use_implementation("pallas"):
            ours, xla = kernel_microseconds([pk.quant_matmul, jnp.matmul], operands, (x, w))
        peers = {"XLA": xla}
        if self.has_tinygemm:
            peers["tinygemm"] = _tinygemm()[self.m]
        moved = total_bytes(operands) + 2 * self.m * self.n
        return timed(self.name, ours, peers, 2 * self.m * self.k * self.n, moved, self.m <= 64)


def cases() -> Iterator[Case]:
    yield from (Case(m, *SCHEMES["int4"]) for m in (1, 16, 64, 4096))
    yield from (Case(m, *SCHEMES[name]) for name in ("int8", "fp8") for m in (1, 16, 4096))
    yield from (Case(4096, *SCHEMES[name], both=True) for name in ("int8", "fp8", "int4"))
    yield Case(4096, 4, None, both=True)
    yield Case(4096, "fp8", 128, both=True)
    for (k, n), m in itertools.product(_OF_REAL_MODELS, (5, 16)):
        yield Case(m, *SCHEMES["int4"], k=k, n=n)
    for name, m, (k, n) in itertools.product(("int4", "int8"), (128, 256, 512), _OF_LLAMA):
        yield Case(m, *SCHEMES[name], k=k, n=n)


@functools.cache
def _tinygemm() -> dict[int, float]:
    return in_fresh_process(_time_tinygemm)


def _time_tinygemm() -> dict[int, float]:
    from benchmarks.peers import torch_kernels  # It needs an extra.

    chosen = (case for case in cases() if case.has_tinygemm)
    return {case.m: torch_kernels.int4(case.m, K, N, case.group_size or K) for case in chosen}
