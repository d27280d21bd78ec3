"""What any kind of data gives a language model to train on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from train.language.chats.pictures import BatchPictures


class Batch(NamedTuple):
    """One batch, whose arrays are each `[rows, context]`."""

    tokens: Any
    labels: Any
    segment_ids: Any = None
    pictures: BatchPictures | None = None

    @classmethod
    def of_windows(cls, windows: np.ndarray) -> "Batch":
        return cls(windows[:, :-1], windows[:, 1:])


class Batches(NamedTuple):
    training: Callable[[int], Any]  # It takes the step.
    validation: Callable[[int], Any]
    validation_count: int
    steps_per_epoch: float
    tokens_per_step: int  # The average, without padding.
