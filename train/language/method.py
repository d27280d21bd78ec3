"""The settings of the methods that follow supervised tuning."""

import dataclasses
import math

from train.trainer.settings import check_range

METHODS = "sft", "dpo", "grpo"


@dataclasses.dataclass(frozen=True)
class Dpo:
    """The settings of DPO.

    Args:
      beta: How strongly the model is held to the reference.
      reference: The model or the adapter to compare with. By default model.pretrained.
    """

    beta: float = 0.1
    reference: str = ""

    def check(self) -> None:
        check_range(self, "dpo.", 1e-9, math.inf, "beta")


@dataclasses.dataclass(frozen=True)
class Grpo:
    """The settings of GRPO.

    Args:
      answers: Drawn for each prompt. A step has batch_size answers in all.
      max_new_tokens: The most tokens in an answer.
      cache_tokens: The size of the engine's KV cache. By default a whole step's, up to 131072.
    """

    answers: int = 8
    max_new_tokens: int = 256
    cache_tokens: int | None = None

    def check(self, batch_size: int, context: int) -> None:
        check_range(self, "grpo.", 2, 1025, "answers")
        check_range(self, "grpo.", 1, context, "max_new_tokens")
        check_range(self, "grpo.", context, 2**27, "cache_tokens")
        if batch_size % self.answers:
            raise ValueError(
                f"batch_size {batch_size} must be a multiple of grpo.answers {self.answers}"
            )
