"""The noise of a draw. `argmax(p / q)` with exponential `q` is the Gumbel-max trick, and is how PyTorch samples."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Placement:
    """Where the rows of a draw stand in stock's draws, which cover all the rows of a call, one step after another.

    Each step's numbers are claimed from the generator when the first row reaches it, and the claim is kept for the rows
    that come later. So the generator ends where stock's would.
    """

    total: int  # rows in the call
    rows: np.ndarray
    first_steps: np.ndarray  # each row's own step at the draw's step 0
    idle: np.ndarray  # for all rows of the call, whether they draw no more. The caller keeps it up to date.
    claims: dict[int, Any]  # by step, for the whole call

    def by_step(self, step: int) -> tuple[list[int], np.ndarray]:
        """The distinct own steps of the rows that still draw, and for each row the index of its own, or else -1."""
        drawing, indices = ~self.idle[self.rows], np.full(len(self.rows), -1)
        steps, indices[drawing] = np.unique(self.first_steps[drawing] + step, return_inverse=True)
        return steps.tolist(), indices
