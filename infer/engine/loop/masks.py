"""Keeps the masks of constrained requests up to date, off the thread that launches steps."""

from typing import TYPE_CHECKING

import numpy as np

from infer.engine.device.runner import Results
from infer.engine.loop.fetcher import Fetcher, Pending

if TYPE_CHECKING:
    from infer.engine.grammar import Constraint

type Constraints = dict[int, Constraint]  # By row of logits.


class Masks:
    """A mask needs the last token, so the fetcher makes it while the next forward pass runs.

    Only the draw that follows that pass waits for it.
    """

    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._update: Pending[None] | None = None

    def stacked(self, constraints: Constraints, rows: int) -> np.ndarray:
        """Waits for the latest masks, and returns one for each row."""
        from infer.engine import grammar  # It is loaded only if some output is constrained.

        if self._update:
            self._update.result()
        return grammar.stacked_masks(constraints, rows)

    def follow(self, constraints: Constraints, fetched: Pending[Results]) -> Pending[Results]:
        """Returns the same results, which arrive once the constraints have taken their tokens."""
        from infer.engine import grammar

        def take() -> Results:
            tokens = fetched.result().tokens.tolist()
            for row, constraint in constraints.items():
                constraint.take(max(tokens[row], 0))
            return fetched.result()

        taken = self._fetcher.submit(take)
        self._update = self._fetcher.submit(lambda: grammar.update_masks(constraints.values()))
        return taken
