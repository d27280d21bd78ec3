"""From starting `python -m infer.generate` to its first token, with Llama-3.2-1B's shapes."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import random_llama
from benchmarks.harness.isolation import in_fresh_process
from benchmarks.harness.result import Result

CASES = "start Llama-3.2-1B, cold", "start Llama-3.2-1B, compilation cached"


def run(name: str) -> Result:
    ours, xla = (times[CASES.index(name)] for times in _measurements())
    return Result(name, "s", ours, {"XLA": xla}, xla / ours)


@functools.cache
def _measurements() -> list[list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        model = in_fresh_process(random_llama.write, random_llama.LLAMA_1B, Path(folder) / "model")
        return [[_seconds(model, each) for _ in CASES] for each in ("pallas", "xla")]


def _seconds(model: Path, implementation: str) -> float:
    flags = {
        "model": model,
        "prompt": "1 2 3",
        "max_new_tokens": 2,
        "implementation": implementation,
    }
    command = [sys.executable, "-m", "infer.generate", *(f"--{k}={v}" for k, v in flags.items())]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(model.parent / implementation)}
    start = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.communicate()
    if process.returncode:
        raise OSError(f"infer.generate ended with status {process.returncode}")
    return seconds
