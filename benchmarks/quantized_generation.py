"""Decoding with Llama-3.1-8B's shapes, from a bfloat16 folder that `Engine.load` quantizes."""

import functools
import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx

import models
from benchmarks import generation
from benchmarks.isolation import in_fresh_process
from benchmarks.result import Result
from infer import Engine
from models import checkpoint
from models.layers import Init
from models.settings import Settings

CASES = {f"generate_quant Llama-3.1-8B {scheme}": scheme for scheme in ("int4", "int8", "fp8")}
_LAYERS = 32
_CONFIG = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "max_position_embeddings": 131_072,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rope_theta": 500_000.0,
    "tie_word_embeddings": False,
}


def run(name: str) -> Result:
    measured = _measurements()
    (ours, peak), (dense, dense_peak) = measured[CASES[name]], measured[None]
    memory = f"{peak / 2**30:.2f} GiB, against {dense_peak / 2**30:.2f}"
    return Result(name, "tokens/s", ours, {"bfloat16": dense}, ours / dense, memory)


@functools.cache
def _measurements() -> dict[str | None, tuple[float, int]]:
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(_check, _write(Path(folder) / "short", 1))
        whole = _write(Path(folder) / "whole", _LAYERS)
        return {each: in_fresh_process(_measure, whole, each) for each in (*CASES.values(), None)}


def _write(folder: Path, layers: int) -> Path:
    """Every tensor repeats the same million random numbers, which changes no timing."""
    config = _CONFIG | {"num_hidden_layers": layers}
    settings = Settings(config, "config")
    model = nnx.eval_shape(lambda: checkpoint.fresh(settings, Init(jnp.bfloat16, nnx.Rngs(0))))
    numbers = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(jnp.bfloat16)

    @functools.cache
    def tensor(shape: tuple[int, ...]) -> np.ndarray:
        return np.resize(numbers, shape) if len(shape) > 1 else np.ones(shape, jnp.bfloat16)

    folder.mkdir()
    tensors = {name: tensor(p.shape) for name, p in checkpoint.named_parameters(model).items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    generation.numbered_words(model.vocabulary).write(folder)
    return folder


def _check(folder: Path) -> None:
    for scheme in CASES.values():
        generation.check(models.load(folder, "bfloat16", scheme))


def _measure(folder: Path, scheme: str | None) -> tuple[float, int]:
    """Tokens a second, and the most bytes that were in use on the GPU, loading included."""
    rate = generation.tokens_per_second(Engine.load(folder, "bfloat16", scheme), "pallas")
    return rate, jax.devices()[0].memory_stats()["peak_bytes_in_use"]
