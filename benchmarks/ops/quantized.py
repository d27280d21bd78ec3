"""Quantized matmuls beside XLA's bfloat16 one, and beside PyTorch's int4 kernel."""

import dataclasses
import functools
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

K, N = 4096, 14336


@dataclasses.dataclass(frozen=True)
class Case:
    m: int
    bits: Any
    group_size: int | None
    both: bool = False  # The activations are quantized too, beforehand.

    @property
    def name(self) -> str:
        kind = self.bits if self.bits == "fp8" else f"int{self.bits}"
        return f"quant {kind if self.both else 'bf16'}×{kind} {self.m}×{K}×{N}"

    @property
    def has_tinygemm(self) -> bool:
        return self.bits == 4 and self.m <= 64

    def quantized(self, x: jax.Array, w: jax.Array) -> tuple[Any, pk.Quantized]:
        quantize = functools.partial(pk.quantize, bits=self.bits, group_size=self.group_size)
        return quantize(x, axis=-1) if self.both else x, quantize(w)

    def run(self) -> Result:
        keys = jax.random.split(jax.random.key(0, impl="rbg"))
        x, w = map(jax.random.normal, keys, [(self.m, K), (K, N)], [jnp.bfloat16] * 2)
        operands = self.quantized(x, w)
        check_parity(pk.quant_matmul, *operands)
        with pk.use_implementation("pallas"):
            ours, xla = kernel_microseconds([pk.quant_matmul, jnp.matmul], operands, (x, w))
        peers = {"XLA": xla}
        if self.has_tinygemm:
            peers["tinygemm"] = _tinygemm()[self.m]
        moved = total_bytes(operands) + 2 * self.m * N
        return timed(self.name, ours, peers, 2 * self.m * K * N, moved, self.m <= 64)


def cases() -> Iterator[Case]:
    yield from (Case(m, *SCHEMES["int4"]) for m in (1, 16, 64, 4096))
    yield from (Case(m, *SCHEMES[name]) for name in ("int8", "fp8") for m in (1, 16, 4096))
    yield from (Case(4096, *SCHEMES[name], both=True) for name in ("int8", "fp8", "int4"))


@functools.cache
def _tinygemm() -> dict[int, float]:
    return in_fresh_process(_time_tinygemm)


def _time_tinygemm() -> dict[int, float]:
    from benchmarks.peers import torch_kernels  # It needs an extra.

    chosen = (case for case in cases() if case.has_tinygemm)
    return {case.m: torch_kernels.int4(case.m, K, N, case.group_size or K) for case in chosen}
