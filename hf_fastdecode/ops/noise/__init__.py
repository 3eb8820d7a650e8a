"""The noise of a draw. `argmax(p / q)` with exponential `q` is the Gumbel-max trick, and is how PyTorch samples."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True, eq=False)
class Placement:
    """Maps the running rows to stock's noise, which is drawn for the whole padded batch at every step.

    The first row to reach a step claims that step's numbers from the generator, and later rows reuse the claim. So the
    generator ends where stock's would. Speculative decoding claims more steps than it needs, and gives the rest back.
    """

    total: int  # rows in the call
    rows: np.ndarray
    first_steps: np.ndarray | torch.Tensor  # each row's own step at the draw's step 0. The draws move a tensor on.
    idle: np.ndarray  # for all rows of the call, whether they draw no more. The caller keeps it up to date.
    claims: dict[int, Any]  # by step, for the whole call
    kept: dict[int, Any] = field(default_factory=dict)  # by the draw's step, noise that follows such a tensor

    def by_step(self, step: int) -> tuple[list[int], np.ndarray]:
        """The distinct own steps of the rows that still draw, and for each row the index of its own, or else -1."""
        drawing, indices = ~self.idle[self.rows], np.full(len(self.rows), -1)
        firsts = self.first_steps if isinstance(self.first_steps, np.ndarray) else self.first_steps.cpu().numpy()
        steps, indices[drawing] = np.unique(firsts[drawing] + step, return_inverse=True)
        return steps.tolist(), indices
