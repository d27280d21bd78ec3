"""Tiny training runs, in this process or in one of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from train import nanogpt

on_cpu = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="needs the CPU's simulated devices or exact sums"
)
ROOT = Path(__file__).parent.parent.parent
TEXT = "".join(f"{i} and {i % 7} make {i + i % 7}.\n" for i in range(400))
TINY = {
    "model.layers": 1,
    "model.width": 32,
    "model.heads": 2,
    "model.context": 16,
    "batch_size": 8,
    "steps": 6,
    "dtype": "float32",
    "implementation": "xla",
    "validation_batches": 2,
    "sample_tokens": 0,
    "optimizer.warmup_steps": 2,
    "optimizer.learning_rate": 0.01,
}


def flags(folder, options=None):
    text = folder.parent / "text.txt"
    if not text.exists():
        text.write_text(TEXT)
    settings = {"out_dir": folder, "data.path": text} | TINY | (options or {})
    return [f"--{name}={value}" for name, value in settings.items()]


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def losses(folder):
    return [row["loss"] for row in rows(folder)]


def run(folder, options=None):
    nanogpt.main(flags(folder, options))
    return losses(folder)


def start(folder, options=None, devices=1, command=("-m", "train.nanogpt")):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    environment |= {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "JAX_ENABLE_COMPILATION_CACHE": "0"}
    arguments = [sys.executable, *command, *flags(folder, options)]
    return subprocess.Popen(arguments, cwd=ROOT, env=environment, stderr=subprocess.PIPE, text=True)


def finish(process, status=0):
    errors = process.communicate(timeout=200)[1]
    assert process.returncode == status, errors
    return errors
