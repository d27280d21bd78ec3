"""The trainer's own step for GPT-2 124M, beside the same step under `torch.compile`."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import pallas_kernels as pk
from benchmarks.isolation import in_fresh_process
from benchmarks.parity import check_parity
from benchmarks.result import Result
from configs.parse import parse
from infer.tokenizer import Tokenizer
from train.corpus import Corpus
from train.language import next_token_task
from train.nanogpt import Command
from train.step import Trainer
from train.task import Task

SPEED, MEMORY = "train GPT-2 124M", "train GPT-2 124M memory"
_FLAGS = ["--config", "gpt2_124m", "--batch_size", "32", "--accumulation", "1"]
_VOCABULARY = 50_257
_WARM_UPS, _ROUNDS, _STEPS = 10, 5, 10


def speed() -> Result:
    (ours, _), (peer, _) = _measurements()
    rate = f"{_command().batch_size * _command().model.context / ours * 1000:.1f} ms a step"
    return Result(SPEED, "tokens/s", ours, {"torch.compile": peer}, ours / peer, rate)


def memory() -> Result:
    (_, ours), (_, peer) = _measurements()
    return Result(MEMORY, "MiB", ours / 2**20, {"torch.compile": peer / 2**20}, peer / ours)


@functools.cache
def _measurements() -> tuple[tuple[float, int], ...]:
    in_fresh_process(_check)
    return in_fresh_process(_ours), in_fresh_process(_torch)


def _command() -> Command:
    return parse(Command, "nanogpt", _FLAGS)


def _task(command: Command) -> Task:
    tokens = np.random.default_rng(0).integers(_VOCABULARY, size=2**22, dtype=np.uint16)
    tokenizer = Tokenizer.of_characters(map(chr, range(_VOCABULARY)))
    return next_token_task(command, command.model, Corpus(tokens, tokens, tokenizer), command.lora)


def _check() -> None:
    """The gradients of two of the layers, for four of the sequences."""
    command = _command()
    task = _task(dataclasses.replace(command, model=dataclasses.replace(command.model, layers=2)))
    weights = jax.tree.map(lambda weight: weight.astype(jax.numpy.bfloat16), task.weights)
    check_parity(
        jax.grad(lambda w, batch: task.loss(w, batch, None)[0]),
        weights,
        task.training_batch(0)[:4],
    )


def _ours() -> tuple[float, int]:
    command = _command()
    trainer = Trainer(command, _task(command))
    state = trainer.first_state()

    def step(index: int) -> jax.Array:
        nonlocal state
        state, metrics = trainer.step(state, index)
        return metrics["loss"]

    with pk.use_implementation("pallas"):
        rate = _tokens_per_second(step)
    return rate, jax.devices()[0].memory_stats()["peak_bytes_in_use"]


def _torch() -> tuple[float, int]:
    from benchmarks import torch_gpt  # It needs an extra.

    command = _command()
    rate = _tokens_per_second(torch_gpt.training_step(command, _VOCABULARY))
    return rate, torch_gpt.peak_bytes()


def _tokens_per_second(step: Callable[[int], Any]) -> float:
    """By the wall clock. Reading a round's last loss waits for the GPU."""

    def seconds(steps: int) -> float:
        start = time.perf_counter()
        float([step(index) for index in range(steps)][-1])
        return time.perf_counter() - start

    seconds(_WARM_UPS)
    tokens = _STEPS * _command().batch_size * _command().model.context
    return tokens / statistics.median(seconds(_STEPS) for _ in range(_ROUNDS))
