"""The portable tier, forced on whichever GPU this is."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import pallas_kernels as pk
from benchmarks.harness.isolation import in_fresh_process
from benchmarks.harness.result import Result
from benchmarks.ops import dense as kernels
from benchmarks.ops import gradients, quantized


def cases() -> dict[str, Callable[[], Result]]:
    gemms = [case for case in _named("matmul") if not case.bytes_moved] + _named(
        "matmul 1×4096×14336"
    )
    packed = [quantized.Case(m, 4, 128) for m in (1, 16, 4096)] + [quantized.Case(1, 8, None)]
    chosen: list[Any] = [*gemms, *_named("attention", "grad attention", "decode"), *packed]
    return {f"portable {case.name}": functools.partial(_run, case) for case in chosen}


def _named(*starts: str) -> list[kernels.Case]:
    every = *kernels.cases(), *gradients.cases()
    usual = [case for case in every if not case.name.endswith("×256")]
    return [case for start in starts for case in usual if case.name.startswith(start)]


def _run(case: kernels.Case | quantized.Case) -> Result:
    with pk.use_architecture("sm_80"):
        result = dataclasses.replace(case.run(), name=f"portable {case.name}")
    if "attention" not in case.name:
        return result
    peer = _flash_attention_2()[case.name]  # It has the same instructions, and cuDNN has Hopper's.
    peers = {"FlashAttention-2": peer, **result.peers}
    return dataclasses.replace(result, peers=peers, ratio=peer / result.ours)


@functools.cache
def _flash_attention_2() -> dict[str, float]:
    return in_fresh_process(_time_flash_attention_2)


def _time_flash_attention_2() -> dict[str, float]:
    from benchmarks.peers import torch_kernels  # It needs an extra.

    chosen = _named("attention", "grad attention")
    return {case.name: torch_kernels.attention(*case.shapes) for case in chosen}
