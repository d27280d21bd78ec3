"""Qwen3-30B-A3B's shapes with random weights: decoding at batch 1, and the mixed workload."""

import dataclasses
import functools
import os
from collections.abc import Callable

import jax.numpy as jnp

import pallas_kernels as pk
from benchmarks import random_llama
from benchmarks.harness.isolation import in_fresh_process
from benchmarks.harness.result import Result
from benchmarks.inference import generation
from benchmarks.random_llama import QWEN3_30B
from benchmarks.serving import offline
from infer import Engine
from models.nn.experts import stacks
from models.nn.linear import linears
from models.quantization.scheme import Scheme
from models.text.base import LanguageModel

_JOB = generation.Job(QWEN3_30B)
_NAME = "experts Qwen3-30B-A3B"


def cases() -> dict[str, Callable[[], Result]]:
    rates = functools.cache(functools.partial(in_fresh_process, measure))

    def dense(name: str) -> Result:
        return Result(name, "tokens/s", rates(False), {}, None)

    def packed(name: str) -> Result:
        ours = rates(True)
        peer = rates(False)
        return Result(name, "tokens/s", ours, {"bfloat16": peer}, ours / peer)

    def mixed(name: str) -> Result:
        timings = offline.beside_vllm(offline.Suite(QWEN3_30B, ("mixed",)))
        return offline.time_result(lambda: timings, ["mixed"], name)

    runs = {_NAME: dense, f"{_NAME} int4": packed, f"{_NAME}, mixed workload": mixed}
    return {name: functools.partial(run, name) for name, run in runs.items()}


def build(layers: int, int4: bool) -> LanguageModel:
    model = random_llama.build(dataclasses.replace(QWEN3_30B, layers=layers))
    if int4:
        for name, layer in (linears(model) | stacks(model)).items():
            Scheme("int4", 128).apply(name, layer, layer.matrix, jnp.bfloat16)
    return model


def measure(int4: bool) -> float:
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.95"  # The weights are 72% of an H100.
    generation.check(build(1, int4), _JOB)
    engine = Engine(
        build(QWEN3_30B.layers, int4), random_llama.numbered_words(QWEN3_30B.vocabulary)
    )
    with pk.use_implementation("pallas"):
        return generation.medians({"one": lambda: _JOB.tokens_per_second(engine)})["one"]
