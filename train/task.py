"""What the training loop needs to know about a model and its data."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

type Weights = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Task:
    weights: Weights  # The first ones, in float32 on the host.
    loss: Callable[[Weights, Any, jax.Array | None], jax.Array]  # The key is None in validation.
    training_batch: Callable[[int], Any]  # A pure function of the step, so a resume needs no state.
    validation_batch: Callable[[int], Any]
    export: Callable[[Mapping[str, np.ndarray], Path], None]
    identity: Mapping[str, Any]  # JSON values that a resumed run must share.
    tokens_per_step: int
    flops_per_step: float
    frozen: Weights = dataclasses.field(default_factory=dict)  # More for the loss, on the host.
