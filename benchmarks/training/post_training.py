"""DPO and GRPO beside TRL; and QLoRA's time to its first step, and its memory for a long row."""

import dataclasses
import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

import pallas_kernels as pk
from benchmarks import random_llama
from benchmarks.harness.isolation import in_fresh_process
from benchmarks.harness.result import Result
from benchmarks.random_llama import LLAMA_1B, LLAMA_8B
from configs.parse import parse
from pallas_kernels.presets import Sizes
from train.nanogpt import Command
from train.trainer.run_folder import RunFolder
from train.trainer.step import Trainer

type Lengths = Mapping[str, tuple[int, int]]  # The least and the most tokens in each column.

_COMMON = {"data.validation": 0, "optimizer.learning_rate": 1e-6, "sample_tokens": 0}
_PEER_PAIRS = 8  # In a step. On average they have about as many tokens as ours.
_GRPO_STEPS = 2, 5  # Those that are not timed, and all.
_CARD_GIB = 80e9 / 2**30


@dataclasses.dataclass(frozen=True)
class Job:
    """A training command on a random model and on rows of random tokens."""

    sizes: Sizes
    config: str
    flags: dict[str, Any]
    rows: int
    lengths: Lengths

    def write(self, folder: Path) -> list[str]:
        """Writes the model and the data, and returns the command's arguments."""
        base = random_llama.write(self.sizes, folder / "base")
        end = {"eos_token": str(self.sizes.vocabulary - 1)}  # TRL needs one.
        tokenizer = random_llama.numbered_words(self.sizes.vocabulary)
        dataclasses.replace(tokenizer, template_tokens=end).write(base)
        random = np.random.default_rng(0)

        def text(least: int, most: int) -> str:
            words = random.integers(
                self.sizes.vocabulary - 1, size=random.integers(least, most + 1)
            )
            return "".join(f"{word} " for word in words)

        with (path := folder / "rows.jsonl").open("w") as file:
            for _ in range(self.rows):
                print(json.dumps({key: text(*x) for key, x in self.lengths.items()}), file=file)
        places = {"model.pretrained": base, "data.path": path, "out_dir": folder / "run"}
        flags = {"config": self.config, **_COMMON, **self.flags, **places}
        return [f"--{name}={value}" for name, value in flags.items()]


_SHORT = 50, 500
_DPO_SIZES = {"model.context": 1024, "batch_size": 4, "epochs": 2}
DPO = Job(LLAMA_1B, "dpo", _DPO_SIZES, 256, dict.fromkeys(("prompt", "chosen", "rejected"), _SHORT))
_GRPO_SIZES = {"batch_size": 512, "accumulation": 16, "model.context": 512}
_GRPO_SIZES |= {"grpo.answers": 8, "grpo.max_new_tokens": 256}
GRPO = Job(LLAMA_1B, "grpo", _GRPO_SIZES | {"reward": "pattern:^1"}, 512, {"prompt": (50, 150)})
FIRST_STEP = Job(LLAMA_8B, "qlora", {}, 256, {"prompt": _SHORT, "completion": _SHORT})
_LONG = {"model.context": 65_536, "batch_size": 1, "remat": True}
LONG_ROW = Job(
    LLAMA_8B, "qlora", _LONG, 1, dict.fromkeys(("prompt", "completion"), (32_768, 32_768))
)


def cases() -> dict[str, Callable[[], Result]]:
    runs = {
        "dpo Llama-3.2-1B, an epoch": (DPO, _dpo),
        "grpo Llama-3.2-1B, a step": (GRPO, _grpo),
        "qlora Llama-3.1-8B, to the first step, compilation cached": (FIRST_STEP, _first_step),
        "qlora Llama-3.1-8B, a row of 65,536 tokens": (LONG_ROW, _long_row),
    }

    def run(name: str, job: Job, measure: Callable[[str, list[str]], Result]) -> Result:
        with tempfile.TemporaryDirectory() as folder:
            return measure(name, in_fresh_process(job.write, Path(folder)))

    return {name: functools.partial(run, name, *details) for name, details in runs.items()}


def seconds_of_steps(arguments: list[str], steps: tuple[int, int] | None = None) -> float:
    """Times the steps from `steps[0]` up to `steps[1]`, or else the second epoch."""
    command = parse(Command, "nanogpt", arguments)
    with pk.use_implementation("pallas"), tempfile.TemporaryDirectory() as scratch:
        task = command.task(command.open_data(RunFolder(scratch)))
        trainer = Trainer(command, task)
        state = trainer.packed(trainer.first_state())
        first, end = steps or (int(task.steps_per_epoch), 2 * int(task.steps_per_epoch))
        for step in range(end):
            if step == first:
                jax.block_until_ready(state)
                start = time.perf_counter()
            state, metrics = trainer.advance(state, step, 1)
        assert np.isfinite(np.asarray(metrics["loss"])).all()
        return time.perf_counter() - start


def seconds_to_the_first_step(arguments: list[str], cache: str) -> float:
    """Starts the command, and ends it once its first line of metrics is there."""
    metrics = Path(parse(Command, "nanogpt", arguments).out_dir) / "metrics.jsonl"
    metrics.unlink(missing_ok=True)
    command = [sys.executable, "-m", "train.nanogpt", *arguments, "--overwrite=true"]
    start = time.perf_counter()
    with subprocess.Popen(
        command, env=os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
    ) as process:
        while not (metrics.exists() and metrics.stat().st_size):
            if process.poll() is not None:
                raise OSError(f"train.nanogpt ended with status {process.returncode}")
            time.sleep(0.05)
        seconds = time.perf_counter() - start
        process.kill()
    return seconds


def _dpo(name: str, arguments: list[str]) -> Result:
    ours = in_fresh_process(seconds_of_steps, arguments)
    peer = in_fresh_process(_trl, "dpo_seconds", arguments, _PEER_PAIRS)
    return Result(name, "s", ours, {"TRL": peer}, peer / ours)


def _grpo(name: str, arguments: list[str]) -> Result:
    first, end = _GRPO_STEPS
    ours = in_fresh_process(seconds_of_steps, arguments, _GRPO_STEPS) / (end - first)
    peer = in_fresh_process(_trl, "grpo_seconds", arguments, _GRPO_SIZES, _GRPO_STEPS)
    label = "TRL with vLLM" if importlib.util.find_spec("vllm") else "TRL without vLLM"
    return Result(name, "s", ours, {label: peer}, peer / ours)


def _trl(function: str, arguments: list[str], *others: Any) -> float:
    from benchmarks.peers import trl_trainers  # It needs an extra.

    command = parse(Command, "nanogpt", arguments)
    places = command.model.pretrained, command.data.path, command.out_dir
    return getattr(trl_trainers, function)(*places, *others)


def _first_step(name: str, arguments: list[str]) -> Result:
    with tempfile.TemporaryDirectory() as cache:
        cold, cached = (seconds_to_the_first_step(arguments, cache) for _ in range(2))
    return Result(name, "s", cached, {"cold": cold}, cold / cached)


def _long_row(name: str, arguments: list[str]) -> Result:
    peak, seconds = in_fresh_process(_peak_and_seconds, arguments)
    return Result(
        name, "GiB", peak, {"80 GB": _CARD_GIB}, _CARD_GIB / peak, f"{seconds:.1f} s a step"
    )


def _peak_and_seconds(arguments: list[str]) -> tuple[float, float]:
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.95"
    seconds = seconds_of_steps(arguments, (1, 2))
    return jax.devices()[0].memory_stats()["peak_bytes_in_use"] / 2**30, seconds
