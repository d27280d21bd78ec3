"""The large GEMMs and RMSNorm again, with Triton as the first peer."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.harness.result import Result
from benchmarks.ops import dense as kernels


def cases() -> dict[str, Callable[[], Result]]:
    gemms = (c for c in kernels.cases() if c.name.startswith("matmul") and not c.bytes_moved)
    norms = (case for case in kernels.cases() if case.name.startswith("rms_norm"))
    return {f"triton {case.name}": functools.partial(_run, case) for case in (*gemms, *norms)}


def _run(case: kernels.Case) -> Result:
    from benchmarks.peers import triton_kernels  # It needs an extra.

    peer: Any = triton_kernels.matmul if case.flops else triton_kernels.rms_norm
    operands = case.operands()
    given = jax.jit(peer)(*operands)
    expected = jax.jit(case.ours)(*operands)
    if not jnp.allclose(given, expected, rtol=0.02, atol=0.02):
        raise AssertionError(f"Triton's {case.name} is wrong")
    peers = {"Triton": peer, "XLA": case.peers["XLA"]}
    return dataclasses.replace(case, name=f"triton {case.name}", peers=peers).run()
