"""What any kind of data gives a language model to train on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from models.towers.tower import Patches


class BatchPictures(NamedTuple):
    """A batch's pictures, as the calls of the tower that each row needs."""

    patches: Patches  # Each array starts with the axes [rows, calls]. A call may be all padding.
    sources: Any  # [rows, context]: a token's index among the results of its row's calls, or -1.
    offsets: Any  # [rows, context, 3], as in `PictureTokens`.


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
