"""Decoding with Llama-3.1-8B's shapes, from a bfloat16 folder that `Engine.load` quantizes."""

import dataclasses
import functools
import tempfile
from pathlib import Path

import jax

import pallas_kernels as pk
from benchmarks import random_llama
from benchmarks.harness.isolation import in_fresh_process
from benchmarks.harness.result import Result
from benchmarks.inference import generation
from benchmarks.random_llama import LLAMA_8B
from infer import Engine
from models.loading import load_with_folders

_SCHEMES = "int4", "int4+head", "int8", "fp8"
CASES = {f"generate_quant Llama-3.1-8B {scheme}": scheme for scheme in _SCHEMES}
_JOB = generation.Job(LLAMA_8B)


def run(name: str) -> Result:
    measured = _measurements()
    ours, peak = measured[CASES[name]]
    dense, dense_peak = measured[None]
    memory = f"{peak / 2**30:.2f} GiB, against {dense_peak / 2**30:.2f}"
    peers = {"bfloat16": dense} | (
        generation.torch_peer(_JOB, True) if CASES[name] == "int4" else {}
    )
    return Result(name, "tokens/s", ours, peers, ours / dense, memory)


@functools.cache
def _measurements() -> dict[str | None, tuple[float, int]]:
    with tempfile.TemporaryDirectory() as folder:
        write = functools.partial(in_fresh_process, random_llama.write)
        in_fresh_process(
            _check, write(dataclasses.replace(LLAMA_8B, layers=1), Path(folder) / "short")
        )
        whole = write(LLAMA_8B, Path(folder) / "whole")
        return {each: in_fresh_process(_measure, whole, each) for each in (*CASES.values(), None)}


def _check(folder: Path) -> None:
    for scheme in CASES.values():
        generation.check(load_with_folders(folder, "bfloat16", scheme)[0])


def _measure(folder: Path, scheme: str | None) -> tuple[float, int]:
    """Returns tokens a second, and the most bytes in use on the GPU, loading included."""
    engine = Engine.load(folder, "bfloat16", scheme, cache_tokens=_JOB.cache)
    with pk.use_implementation("pallas"):
        [rate] = generation.medians({"ours": lambda: _JOB.tokens_per_second(engine)}).values()
    return rate, jax.devices()[0].memory_stats()["peak_bytes_in_use"]
