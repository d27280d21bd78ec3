"""Makes the masks of constrained requests, off the thread that launches steps.

A mask needs the last token, so the fetcher makes it while the next forward pass runs. Only the draw
that follows that pass waits for it.
"""

from typing import TYPE_CHECKING

import numpy as np

from infer.engine.device.runner import Results
from infer.engine.loop.fetcher import Fetcher, Pending

if TYPE_CHECKING:
    from infer.engine.grammar import Constraint

type Constraints = dict[int, Constraint]  # By row of logits.


def start(fetcher: Fetcher, constraints: Constraints, rows: int, words: int) -> Pending[np.ndarray]:
    """Returns a mask for each row, which is made once the step before has been fetched."""
    from infer.engine import grammar  # It is loaded only if some output is constrained.

    return fetcher.submit(lambda: grammar.masks(constraints, rows, words))


def follow(fetcher: Fetcher, constraints: Constraints, step: Pending[Results]) -> Pending[Results]:
    """Returns the step's results, which arrive once the constraints have taken their tokens."""

    def take() -> Results:
        tokens = step.result().tokens.tolist()
        for row, constraint in constraints.items():
            constraint.take(max(tokens[row], 0))
        return step.result()

    return fetcher.submit(take)
