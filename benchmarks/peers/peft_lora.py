"""The peer for chats: transformers with PEFT, in bfloat16, on padded batches of similar lengths."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from train.nanogpt import Command
from train.trainer.task import IGNORED

type Batch = dict[str, torch.Tensor]


def grouped_by_length(sequences: Sequence[tuple[np.ndarray, np.ndarray]], size: int) -> list[Batch]:
    """Returns batches of sorted sequences, which pad less than those of the Trainer's sampler.

    Padding follows the real tokens, so no mask is needed, and SDPA keeps its fastest kernel.
    """

    def padded(rows: list[np.ndarray], fill: int) -> torch.Tensor:
        return pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], True, fill)

    return [
        {
            "input_ids": padded([ids for ids, _ in some], 0),
            "labels": padded([np.where(trained, ids, IGNORED) for ids, trained in some], IGNORED),
        }
        for some in itertools.batched(sorted(sequences, key=lambda each: len(each[0])), size)
    ]


def step(command: Command, device: str = "cuda") -> Callable[[Batch], torch.Tensor]:
    lora = command.lora
    base: Any = transformers.AutoModelForCausalLM.from_pretrained(
        command.model.pretrained, dtype=torch.bfloat16
    )
    if "linear_attention" in getattr(base.config, "layer_types", ()):
        base.gradient_checkpointing_enable()  # Its delta rule in PyTorch would not fit otherwise.
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.settled_alpha,
        lora_dropout=lora.dropout,
        target_modules="all-linear",
    )
    model = peft.get_peft_model(base.to(device), config).train()
    factors = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(factors, command.optimizer.learning_rate, fused=True)

    def update(batch: Batch) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16):
            loss = model(**{key: x.to(device) for key, x in batch.items()}, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(factors, command.optimizer.clip)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return update
