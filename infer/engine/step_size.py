"""Chooses the size of a step with prompts, from a model of what steps cost.

Decoding leaves the tensor cores waiting for the weights, so a small chunk of a prompt is nearly
free beside it. But small chunks hold back the prompts' own decoding, and their first tokens. Each
size is judged by the time that all known work would take if the prompts went in steps of that size.
"""

import bisect
from typing import NamedTuple

import numpy as np

from infer.engine.limits import Limits


class Load(NamedTuple):
    """The work that the engine knows of."""

    decoding: list[int]  # The new tokens that each decoding row has yet to make.
    prompts: list[tuple[int, int]]  # In order: each one's tokens to compute, and its new tokens.
    cache_bytes: int  # What a step's attention reads.
    has_queue: bool  # Whether further requests are waiting for a slot.
    wave: int  # How many requests arrived together with the latest one.


def choose(limits: Limits, load: Load) -> int:
    """Returns the most tokens of the next step."""
    rows = len(load.decoding)
    sizes = [size for size in limits.tokens if size > rows]
    if len(sizes) < 2 or not load.prompts:
        return limits.tokens[-1]
    cost = limits.cost
    decoding_step = cost.seconds(rows)
    horizon = max(load.decoding, default=0)
    lengths, new_tokens = np.array(load.prompts).T
    ends = lengths.cumsum()
    # Prompts can join decoding rows only in as many steps as all decoding takes at a full batch.
    full_steps = (sum(load.decoding) + new_tokens.sum()) / limits.rows

    def seconds_lost(size: int) -> float:
        """Returns the time that the prompts add to the decoding that is under way."""
        room = size - rows
        starts = -(-ends // room)  # The step in which each prompt gives its first token.
        steps = int(starts[-1])
        last = sizes[bisect.bisect_left(sizes, rows + ends[-1] - (steps - 1) * room)]
        prefill = (steps - 1) * cost.seconds(size) + cost.seconds(last)
        if load.has_queue:  # A slot that waits for its prompt holds up the queue behind it.
            more_steps = max(starts.sum() / limits.rows, steps - full_steps)
        else:
            more_steps = max((starts + new_tokens).max() - horizon, 0)
        # Somebody waits for a lone request's first token, but for a batch only its end matters.
        waiting = (prefill + steps * cost.reading(load.cache_bytes)) / load.wave
        return prefill + (more_steps - steps) * decoding_step + waiting

    return min(sizes, key=seconds_lost)
