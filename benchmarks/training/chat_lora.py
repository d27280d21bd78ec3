"""An epoch of LoRA on conversations of mixed lengths, beside transformers with PEFT."""

import dataclasses
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import pallas_kernels as pk
from benchmarks import random_llama
from benchmarks.harness.isolation import in_fresh_process
from benchmarks.harness.result import Result
from configs.parse import parse
from pallas_kernels.presets import Sizes
from train.language.chats.dataset import Chats
from train.language.task import next_token_task
from train.nanogpt import Command
from train.trainer.run_folder import RunFolder
from train.trainer.step import Trainer

CASES = {  # Each has a model's sizes, and the number of conversations.
    "chat LoRA on Llama-3.2-1B": (random_llama.LLAMA_1B, 256),
    "chat LoRA on Qwen3.5-9B": (random_llama.QWEN35_9B, 32),
}
_SHORTEST = 50
_LONGEST = 2000
_PEER_BATCH = 8  # Conversations. On average they have as many tokens as our rows.
_FLAGS = "--config chat --model.context 2048 --lora.rank 16 --lora.dropout 0.05 --data.validation 0"


def run(name: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        command = _written(*CASES[name], Path(folder))
        ours, peer = (in_fresh_process(each, command) for each in (_our_rate, _peft_rate))
    return Result(name, "tokens/s", ours, {"transformers with PEFT": peer}, ours / peer)


def _written(sizes: Sizes, conversations: int, folder: Path) -> Command:
    """Writes a checkpoint, and prompts whose completions are as long as they are."""
    base = random_llama.write(sizes, folder / "base")
    random = np.random.default_rng(0)
    with (path := folder / "chats.jsonl").open("w") as file:
        for length in random.integers(_SHORTEST, _LONGEST + 1, conversations):
            words = random.integers(sizes.vocabulary, size=(2, length // 2))
            prompt, completion = (" ".join(map(str, each)) + " " for each in words)
            print(json.dumps({"prompt": prompt, "completion": completion}), file=file)
    places = f"--model.pretrained={base}", f"--data.path={path}", f"--out_dir={folder}"
    return parse(Command, "nanogpt", [*_FLAGS.split(), *places])


def _our_rate(command: Command) -> float:
    chats = _chats(command)
    task = next_token_task(command, command.model, chats, command.lora)
    trainer = Trainer(command, task)
    state = trainer.packed(trainer.first_state())

    def step(index: int) -> Any:
        nonlocal state
        state, metrics = trainer.step(state, index)
        return metrics["loss"]

    with pk.use_implementation("pallas"):
        return len(chats.marked) / _seconds_of_an_epoch(step, int(task.steps_per_epoch))


def _peft_rate(command: Command) -> float:
    from benchmarks.peers import peft_lora  # It needs an extra.

    chats = _chats(command)
    batches = peft_lora.grouped_by_length(list(map(chats.sequence, chats.training)), _PEER_BATCH)
    step = peft_lora.step(command)
    return len(chats.marked) / _seconds_of_an_epoch(lambda i: step(batches[i]), len(batches))


def _chats(command: Command) -> Chats:
    data = dataclasses.replace(command.data, tokenizer=command.model.pretrained)
    return Chats.open(data, RunFolder(command.out_dir), command.model.context)


def _seconds_of_an_epoch(step: Callable[[int], Any], steps: int) -> float:
    """Times the second epoch by the wall clock. Reading its last loss waits for the GPU."""
    for _ in range(2):
        start = time.perf_counter()
        float([step(index) for index in range(steps)][-1])
    return time.perf_counter() - start
