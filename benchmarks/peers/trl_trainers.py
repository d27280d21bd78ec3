"""The peer for DPO and GRPO: TRL, tuning float32 weights in bfloat16, with no recomputation."""

import importlib.util
import random
import time
from typing import Any

import datasets
import torch
import transformers
import trl


class _Clock(transformers.TrainerCallback):
    """Notes when each step and each epoch has finished on the GPU."""

    def __init__(self) -> None:
        self.steps: list[float] = []
        self.epochs: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.steps.append(self._now())

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.epochs.append(self._now())

    def _now(self) -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()


def dpo_seconds(base: str, file: str, out_dir: str, pairs_in_a_step: int) -> float:
    """Returns the time of a second epoch. The reference is scored before the first, as ours is."""
    settings = trl.DPOConfig(
        **_common(out_dir),
        per_device_train_batch_size=pairs_in_a_step,
        num_train_epochs=2,
        precompute_ref_log_probs=True,
    )
    first, second = _timed(trl.DPOTrainer, base, file, settings).epochs
    return second - first


def grpo_seconds(
    base: str, file: str, out_dir: str, sizes: dict[str, int], steps: tuple[int, int]
) -> float:
    """Returns the mean time of a step, after `steps[0]` of `steps[1]`.

    vLLM draws the answers on the same GPU, if it is installed.
    """
    settings = trl.GRPOConfig(
        **_common(out_dir),
        per_device_train_batch_size=sizes["batch_size"] // sizes["accumulation"],
        gradient_accumulation_steps=sizes["accumulation"],
        num_generations=sizes["grpo.answers"],
        max_completion_length=sizes["grpo.max_new_tokens"],
        max_steps=steps[1],
        use_vllm=bool(importlib.util.find_spec("vllm")),
        vllm_max_model_length=sizes["model.context"],
    )

    def reward(completions: list[Any], **_: Any) -> list[float]:
        return [random.random() for _ in completions]

    ends = _timed(trl.GRPOTrainer, base, file, settings, reward_funcs=reward).steps
    return (ends[-1] - ends[steps[0] - 1]) / (steps[1] - steps[0])


def _common(out_dir: str) -> dict[str, Any]:
    return {
        "output_dir": out_dir,
        "use_cpu": not torch.cuda.is_available(),
        "bf16": torch.cuda.is_available(),
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _timed(kind: Any, base: str, file: str, settings: Any, **others: Any) -> _Clock:
    rows = datasets.Dataset.from_json(file, cache_dir=settings.output_dir)
    clock = _Clock()
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    trainer = kind(model, args=settings, train_dataset=rows, callbacks=[clock], **others)
    trainer.remove_callback(transformers.PrinterCallback)  # Standard output holds the table.
    trainer.train()
    return clock
