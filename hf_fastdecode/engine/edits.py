"""Keeps what a processor or a stopping criterion writes into the ids that it is given, as stock's loops do."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


def lend(callback: Callable[[torch.Tensor, Any], Any], ids: torch.Tensor, scores: Any) -> tuple[Any, bool]:
    """Calls back with a dense copy of `ids`. Returns the result, and whether the ids were edited."""
    with torch.inference_mode(False):  # only an ordinary tensor counts its writes
        lent = ids.clone(memory_format=torch.contiguous_format)
    version = lent._version
    result = callback(lent, scores)
    edited = lent._version != version
    if edited:
        ids.copy_(lent)
    return result, edited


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
