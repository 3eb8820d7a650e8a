"""Each step's likeliest tokens. The beam step's selection finds them, as the candidates of searches of one beam."""

from typing import Any, NamedTuple

import torch

from ..ops.penalties import no_ids
from ..ops.stage import NOTHING
from ..ops.state import BeamGroups
from .plan import Plan


class Top(NamedTuple):
    """Best first along the last axis."""

    ids: torch.Tensor
    logprobs: torch.Tensor

    def blanked(self, ended: torch.Tensor, pad: int | None) -> "Top":
        return Top(self.ids.masked_fill(ended[..., None], pad or 0), self.logprobs.masked_fill(ended[..., None], 0.0))


class TopFinder:
    def __init__(self, plan: Plan, count: int, *, processed: bool) -> None:
        self._plan, self.count, self.processed = plan, count, processed
        self._select: Any = None

    def __call__(self, scores: torch.Tensor, *, log_softmax: bool = True) -> Top:
        """The result is valid until the next call."""
        (rows, vocab), ops = scores.shape, self._plan.backend.ops
        if vocab < self.count:
            raise ValueError(f"`top_logprobs` must be at most the vocabulary's size, {vocab}, but is {self.count}.")
        if self._select is None or self._select.scoring.rows != rows:
            scoring, self._ids = ops.Scoring(NOTHING, rows, vocab, scores.device), no_ids(rows, scores.device)
            self._select = ops.Selector(
                scoring, BeamGroups(rows, 1, self.count), log_softmax=log_softmax, processed=True
            )
        self._select.begin(scores, self._ids)
        found = self._select(0)
        return Top(found.tokens, found.logprobs)


class TopTable:
    """For each row of a call and each of its own steps."""

    def __init__(self, finder: TopFinder, prompts: torch.Tensor, pad: int | None) -> None:
        self.finder, self._pad = finder, pad or 0
        ids = prompts.new_empty(len(prompts), 0, finder.count, dtype=torch.int64)
        self._table = Top(ids, ids.float())

    def make_room(self, steps: int) -> None:
        if (missing := steps - (have := self._table.ids.shape[1])) > 0:
            more, pad = (0, 0, 0, max(missing, have, 64)), torch.nn.functional.pad
            self._table = Top(pad(self._table.ids, more, value=self._pad), pad(self._table.logprobs, more))

    def note(
        self, logits: torch.Tensor, scores: torch.Tensor, places: tuple[torch.Tensor, ...], ended: torch.Tensor
    ) -> None:
        """`places` are the rows and their steps."""
        if len(logits) != len(ended) and not self.finder.processed:
            raise ValueError('`top_logprobs` needs one row of logits per sequence, or `output_logprobs="processed"`.')
        found = self.finder(scores if self.finder.processed else logits).blanked(ended, self._pad)
        for whole, part in zip(self._table, found, strict=True):
            whole.index_put_(places, part)

    def first(self, steps: int) -> Top:
        self.make_room(steps)
        return Top(*(each[:, :steps].contiguous() for each in self._table))
