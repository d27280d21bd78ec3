"""Packed batches of preferences.

A batch's row has two sides of `context` tokens. One packs the chosen answers of some pairs, each
after its prompt, and the other packs their rejected answers in the same order.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from train.language.batch import Batches
from train.language.chats.dataset import Chats, rows_of_batch
from train.language.chats.packing import pack
from train.trainer.settings import Run


class PairBatch(NamedTuple):
    tokens: Any  # [rows, 2, context], as are the next two.
    labels: Any
    segment_ids: Any  # A row's pairs count from 1, and padding is 0.
    pairs: Any  # [rows, most pairs]: the index of each pair, or -1.
    reference: Any = None  # [rows, 2, most pairs]: the reference's log-probability of each answer.


def pair_batches(chats: Chats, run: Run, context: int) -> Batches:
    """Packs sequences in which number 2i is pair i's chosen answer, and 2i + 1 its rejected."""
    size = run.batch_size
    lengths = (np.diff(chats.starts) - 1).reshape(-1, 2)
    parts = chats.training[::2] // 2, chats.validation[::2] // 2
    training, validation = (
        [part[row] for row in pack(lengths[part].max(axis=1), context)] for part in parts
    )
    most = max(map(len, training + validation))

    def batch(rows: list[np.ndarray], seed: int, index: int) -> PairBatch:
        own = rows_of_batch(rows, size, seed, index)
        sides = [chats.packed([2 * row + side for row in own], size, context) for side in (0, 1)]
        pairs = np.full((size, most), -1, np.int32)
        for i, row in enumerate(own):
            pairs[i, : len(row)] = row
        tokens, labels, segment_ids = (np.stack([x[i] for x in sides], 1) for i in range(3))
        return PairBatch(tokens, labels, segment_ids, pairs)

    steps = math.ceil(len(training) / size)
    return Batches(
        lambda step: batch(training, run.seed, step),
        lambda index: batch(validation, 0, index),
        min(math.ceil(len(validation) / size), run.validation_batches),
        steps,
        round(lengths[parts[0]].sum() / steps),
    )
