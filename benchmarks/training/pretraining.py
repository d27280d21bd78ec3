"""The trainer's own step, beside the same step under `torch.compile`."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import pallas_kernels as pk
from benchmarks.harness.isolation import in_fresh_process
from benchmarks.harness.result import Result
from benchmarks.random_llama import numbered_words
from configs.parse import parse
from pallas_kernels.presets import MODELS
from pallas_kernels.testing import check_parity
from train.language.corpus import Corpus
from train.language.task import next_token_task
from train.nanogpt import Command
from train.trainer.step import Trainer
from train.trainer.task import Task

FP8 = "train Llama-3.2-1B, fp8"
_WARM_UPS = 10
_ROUNDS = 5
_STEPS = 10


@dataclasses.dataclass(frozen=True)
class Job:
    flags: str
    vocabulary: int

    @property
    def command(self) -> Command:
        return parse(Command, "nanogpt", self.flags.split())

    @property
    def tokens(self) -> int:
        """The tokens in one step."""
        return self.command.batch_size * self.command.model.context


_GPT2 = MODELS["gpt2"]
_LLAMA = MODELS["llama-3.2-1b"]
_SIZES = "layers", "width", "mlp_width", "heads", "kv_heads"
JOBS = {
    "train GPT-2 124M": Job(
        "--config gpt2_124m --batch_size 32 --accumulation 1", _GPT2.vocabulary
    ),
    "train Llama-3.2-1B": Job(
        "--config llama_small --batch_size 4 --model.context 4096 "
        + " ".join(f"--model.{name} {getattr(_LLAMA, name)}" for name in _SIZES),
        _LLAMA.vocabulary,
    ),
}


def cases() -> Iterator[tuple[str, Callable[[], Result]]]:
    for name, job in JOBS.items():
        yield name, functools.partial(_speed, name, job)
        yield f"{name} memory", functools.partial(_memory, f"{name} memory", job)
    yield FP8, _fp8


def _speed(name: str, job: Job) -> Result:
    (ours, _), (peer, _) = _measurements(job)
    rate = f"{job.tokens / ours * 1000:.1f} ms a step"
    return Result(name, "tokens/s", ours, {"torch.compile": peer}, ours / peer, rate)


def _fp8() -> Result:
    job = JOBS[FP8.removesuffix(", fp8")]
    rounded = dataclasses.replace(job, flags=f"{job.flags} --model.fp8")
    (ours, _), (peer, _) = (in_fresh_process(_ours, each) for each in (rounded, job))
    return Result(FP8, "tokens/s", ours, {"bfloat16": peer}, ours / peer)


def _memory(name: str, job: Job) -> Result:
    (_, ours), (_, peer) = _measurements(job)
    return Result(name, "MiB", ours / 2**20, {"torch.compile": peer / 2**20}, peer / ours)


@functools.cache
def _measurements(job: Job) -> tuple[tuple[float, int], ...]:
    in_fresh_process(_check, job)
    return in_fresh_process(_ours, job), in_fresh_process(_torch, job)


def _task(command: Command, vocabulary: int) -> Task:
    tokens = np.random.default_rng(0).integers(vocabulary, size=2**22, dtype=np.uint32)
    tokenizer = numbered_words(vocabulary)
    return next_token_task(command, command.model, Corpus(tokens, tokens, tokenizer), command.lora)


def _check(job: Job) -> None:
    """Checks the gradients of two of the layers, for 4096 of the tokens."""
    model = dataclasses.replace(job.command.model, layers=2)
    task = _task(dataclasses.replace(job.command, model=model), job.vocabulary)
    weights = jax.tree.map(lambda weight: weight.astype(jax.numpy.bfloat16), task.weights)
    check_parity(
        jax.grad(lambda w, batch: task.loss(w, batch, None)[0]),
        weights,
        jax.tree.map(lambda rows: rows[: 4096 // model.context], task.training_batch(0)),
    )


def _ours(job: Job) -> tuple[float, int]:
    trainer = Trainer(job.command, _task(job.command, job.vocabulary))
    state = trainer.packed(trainer.first_state())

    def step(index: int) -> jax.Array:
        nonlocal state
        state, metrics = trainer.step(state, index)
        return metrics["loss"]

    with pk.use_implementation("pallas"):
        rate = job.tokens / _seconds_per_step(step)
    return rate, jax.devices()[0].memory_stats()["peak_bytes_in_use"]


def _torch(job: Job) -> tuple[float, int]:
    from benchmarks.peers import torch_training  # It needs an extra.

    rate = job.tokens / _seconds_per_step(torch_training.step(job.command, job.vocabulary))
    return rate, torch_training.peak_bytes()


def _seconds_per_step(step: Callable[[int], Any]) -> float:
    """Times steps by the wall clock. Reading a round's last loss waits for the GPU."""

    def seconds(steps: int) -> float:
        start = time.perf_counter()
        float([step(index) for index in range(steps)][-1])
        return time.perf_counter() - start

    seconds(_WARM_UPS)
    return statistics.median(seconds(_STEPS) for _ in range(_ROUNDS)) / _STEPS
