"""Keeps what a callback writes into the ids that it is given, through any alias, as stock's loops do."""

from typing import NamedTuple

import torch


class LentIds:
    """The dense copy of the loop's ids that callbacks get. As in stock, all of one step's get the same tensor.

    A write through `.data` or NumPy leaves no mark on a tensor, so the copy's values are always taken back.
    """

    def __init__(self) -> None:
        self._source: torch.Tensor | None = None
        # Tokens that callbacks see where the ids have padding, or -1. See `TokenStep._run_on`.
        self.overlay: torch.Tensor | None = None

    def lend(self, ids: torch.Tensor) -> torch.Tensor:
        if ids is not self._source:
            self._source, self._copy = ids, ids.clone(memory_format=torch.contiguous_format)
            if self.overlay is not None:
                torch.where(self.overlay < 0, self._copy, self.overlay, out=self._copy)
        return self._copy

    def take_back(self, ids: torch.Tensor, *, compares: bool) -> bool:
        """Returns whether the ids may have changed. If it `compares` it is sure, but waits for the device."""
        if ids is not self._source or (compares and torch.equal(ids, self._copy)):
            return False
        ids.copy_(self._copy if self.overlay is None else self._copy.where(self.overlay < 0, ids))
        return True

    def expire(self) -> None:
        """The loop has changed its ids."""
        self._source = None


class BeamEdit(NamedTuple):
    """Rows of ids as a callback left them in one step. Hypotheses are traced from a trail, which holds no edits."""

    step: int
    ids: torch.Tensor
    parents: torch.Tensor  # the beam that each row is, or continues
    tokens: torch.Tensor | None  # for candidates, the token that continues it

    def apply(self, sequences: torch.Tensor, parents: torch.Tensor, tokens: torch.Tensor) -> None:
        """Rewrites the start of those `sequences` that took these `parents` and `tokens` in the step."""
        same = parents[:, None] == self.parents
        if self.tokens is not None:
            same &= tokens[:, None] == self.tokens
        starts = sequences[:, : self.ids.shape[1]]
        starts.copy_(self.ids[same.byte().argmax(1)].where(same.any(1, keepdim=True), starts))
