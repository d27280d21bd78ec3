"""Keeps the masks of constrained requests up to date, off the thread that launches steps."""

from concurrent.futures import Executor, Future
from typing import TYPE_CHECKING

import numpy as np

from infer.engine.device.runner import Results

if TYPE_CHECKING:
    from infer.engine.grammar import Constraint

type Constraints = dict[int, Constraint]  # By row of logits.


class Masks:
    """A mask needs the last token, so a helper makes it while the next forward pass runs.

    Only the draw that follows that pass waits for it.
    """

    def __init__(self, helper: Executor) -> None:
        self._helper = helper
        self._update: Future[None] | None = None

    def stacked(self, constraints: Constraints, rows: int) -> np.ndarray:
        """Waits for the latest masks, and returns one for each row."""
        from infer.engine import grammar  # It is loaded only if some output is constrained.

        if self._update:
            self._update.result()
        return grammar.stacked_masks(constraints, rows)

    def follow(self, constraints: Constraints, fetched: Future[Results]) -> Future[Results]:
        """Returns the same results, which arrive once the constraints have taken their tokens."""
        from infer.engine import grammar

        def take() -> Results:
            [tokens] = fetched.result().tokens.tolist()
            for row, constraint in constraints.items():
                constraint.take(max(tokens[row], 0))
            return fetched.result()

        taken = self._helper.submit(take)
        self._update = self._helper.submit(grammar.update_masks, constraints.values())
        return taken
