"""Peak host memory while a real checkpoint loads on the CPU. Linux only."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp

import models
from benchmarks.harness.isolation import in_fresh_process
from benchmarks.harness.result import Result

CASES = {
    "load SmolLM2-360M bfloat16": ("HuggingFaceTB/SmolLM2-360M-Instruct", "bfloat16"),
    "load SmolLM2-360M float32": ("HuggingFaceTB/SmolLM2-360M-Instruct", "float32"),
    "load GPT-2 bfloat16": ("openai-community/gpt2", "bfloat16"),  # Stored in float32.
}


def run(name: str) -> Result:
    peak, weights = in_fresh_process(_measure, *CASES[name])
    return Result(name, "MiB", peak, {"the weights": weights}, weights / peak)


def _measure(source: str, dtype: str) -> tuple[float, float]:
    jax.config.update("jax_platforms", "cpu")
    jnp.ones(1).block_until_ready()
    runtime = _mebibytes("VmRSS")
    model = models.load(source, dtype)
    return _mebibytes("VmHWM") - runtime, sum(x.nbytes for x in jax.tree.leaves(model)) / 2**20


def _mebibytes(field: str) -> float:
    [kibibytes] = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) / 1024
