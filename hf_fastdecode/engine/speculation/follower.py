"""Keeps a forward's KV cache in step with rows whose lengths the host learns late."""

import numpy as np
import torch

from ...ops.drafts import Window
from ...runner.replay import ReplayedForward
from .batch import PacedBatch
from .draft_length import MOST_TOKENS


class Follower:
    """The cache counts the tokens that are known to stay. The rest lie in its room, where wrong ones are replaced."""

    def __init__(self, forward: ReplayedForward, rows: int) -> None:
        self.forward = forward
        self.cached = np.zeros(rows, np.int64)  # generated tokens, for each row of the call

    def advance_to(self, counts: np.ndarray) -> None:
        running = self.forward.running
        gains = np.maximum(counts[running] - self.cached[running], 0)
        self.cached[running] += gains
        self.forward.kv.advance(gains)

    def step(self, window: Window) -> torch.Tensor:
        return self.forward.step_paced(window, self.cached[self.forward.running])

    def catch_up(self, batch: PacedBatch, counts: np.ndarray) -> None:
        """Feeds the running rows, which are the batch's group, their own ids until so many are cached."""
        running = self.forward.running
        width = next((each for each in (8, 4, 2) if each * len(running) <= MOST_TOKENS), 1)
        while (self.cached[running] < counts[running]).any():
            self.forward.kv.make_room(width)
            self.step(batch.window_at(self.cached[running], width))
            self.advance_to(np.minimum(self.cached + width, counts))
