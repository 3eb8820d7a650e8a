"""Where drafts come from. A wrong one costs time and never a token, so nothing here needs to be exact."""

from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch

from ...ops.devices import upload
from ...ops.drafts import Bound
from ...ops.state import Progress
from ...runner.replay import ReplayedForward
from ..request import Request
from .batch import PacedBatch
from .follower import Follower


class Drafter(Protocol):
    cost: float  # of one draft, as a share of a plain step
    spare: int  # drafts that it writes beyond those that are checked. They show how it would do, at no cost.

    def write(self, batch: PacedBatch, count: int, in_flight: int) -> bool:
        """Puts drafts after each row of the group, which may be `in_flight` tokens longer than the host knows.

        Returns whether it could.
        """


class NgramDrafter:
    cost, spare = 0.0, 1

    def __init__(self, request: Request, sources: torch.Tensor | None) -> None:
        """`sources` are the encoder's ids, with a row for each prompt."""
        self._plan, self._sources = request.plan, sources
        self._lengths: torch.Tensor | None = None  # of the group
        self._selected: torch.Tensor | None = None
        self._bound: dict[int, Bound] = {}  # by the number of drafts

    def write(self, batch: PacedBatch, count: int, in_flight: int) -> bool:
        if batch.lengths is not self._lengths:
            self._lengths, self._bound = batch.lengths, {}
            if (sources := self._sources) is not None:
                prompts = upload(batch.rows // (len(batch.steps) // len(sources)), batch.ids.device)
                self._selected = sources.to(batch.ids)[prompts].contiguous()
        if count not in self._bound:
            look_up = self._plan.backend.ops.drafts.look_up
            self._bound[count] = look_up(batch.ids, batch.lengths, self._selected, count + self.spare)
        self._bound[count]()
        return True


class ModelDrafter:
    """Draws each draft from a smaller model's logits, with the call's last stage and that token's own noise."""

    spare = 0

    def __init__(self, request: Request, forward: ReplayedForward, cost: float) -> None:
        """The forward has been prefilled, with all rows of the call."""
        self._request, self.cost, self._follower = request, cost, Follower(forward, len(request.prompts))
        self._has_stepped = self._has_rested = self._has_given_up = False
        self._followed: Any = None  # the call's bound stage
        self._sampler: Any = None

    def _draw(self, batch: PacedBatch, logits: torch.Tensor, *, is_first: bool) -> None:
        """On the kernels its penalties read the call's own history, which holds no drafts."""
        ops, theirs = self._request.plan.backend.ops, self._request.plan.last_pass(logits, batch.ids)
        if theirs is not self._followed:
            self._followed, self._lengths = theirs, batch.lengths.clone()
            shared = {"history": theirs.history, "phrases": theirs.bias and theirs.bias.phrases}
            scoring = ops.Scoring(
                theirs.stage, theirs.rows, theirs.vocab, logits.device, **shared, lengths=self._lengths
            )
            draw = replace(batch.draw_at(self._lengths), logprobs=None)
            self._sampler = ops.Sampler(scoring, draw, Progress(lengths=self._lengths))
        elif is_first:
            self._lengths.copy_(batch.lengths)
        self._sampler(logits, batch.ids, -batch.start, batch.ids[:, 0], None)

    def _make_room(self, batch: PacedBatch, tokens: int) -> bool:
        follower, forward = self._follower, self._follower.forward
        if not np.array_equal(forward.running, batch.rows):
            forward.keep(np.isin(forward.running, batch.rows))
            if not np.array_equal(forward.running, batch.rows):
                return False
        try:
            if self._has_rested:
                follower.catch_up(batch, batch.steps - 1)
            follower.advance_to(batch.steps - 2)
            forward.kv.make_room(tokens)
        except torch.OutOfMemoryError:
            return False
        return True

    def write(self, batch: PacedBatch, count: int, in_flight: int) -> bool:
        # A row that kept all its drafts has two tokens that this model has not seen. At first each has just one.
        back, self._has_stepped = 1 + self._has_stepped, True
        if count and not self._has_given_up and not self._make_room(batch, in_flight + count + 1):
            self._has_given_up = True
            self._request.note("The draft model stopped drafting, because the batch did not fit in memory.")
        self._has_rested = not count
        if self._has_given_up or not count:
            return False
        logits = self._follower.step(batch.window(batch.lengths, back, back))
        self._draw(batch, logits[:, -1], is_first=True)
        for _ in range(count - 1):
            self._draw(batch, self._follower.step(batch.window(self._lengths, 1, 1))[:, 0], is_first=False)
        return True
