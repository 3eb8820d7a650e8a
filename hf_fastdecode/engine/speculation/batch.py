"""The call's sequences on the device, each with a length of its own, and the *group* of them that draws.

The ids are stock's rectangle with room to spare. Nothing here waits for the device.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ...ops.devices import id_tensor, upload
from ...ops.drafts import Running, Span, Window
from ...ops.noise import Placement
from ...ops.scoring import last_ids
from ...ops.state import Draw, Progress
from ..readback import Readback
from ..request import Request, Result
from ..token_step import draw_takes, logprobs_of

WIDEST = 16  # tokens of a row in a step. Two steps are in flight, and the KV cache makes room a page at a time.
_SPARE = 3 * WIDEST  # columns past the longest row that the host knows of


class _Rows(NamedTuple):
    """Tensors whose last dimension but one is the row."""

    ids: torch.Tensor
    logprobs: torch.Tensor  # by column of the ids, if they are asked for
    counts: torch.Tensor  # (3, row, 1): length, limit, and drafts so far
    flags: torch.Tensor  # (3, row, 1): finished, failed, and whether it draws no more in this step


class Report(NamedTuple):
    """Of one step's draws, on its way to the host."""

    rows: np.ndarray
    width: int
    counts: Readback
    flags: Readback
    stops: Readback | None  # (row, token): whether a stop string ends there
    tokens: Readback | None  # for a streamer: the generated ones from `first_token` on
    first_token: int


class PacedBatch:
    def __init__(self, request: Request) -> None:
        self._request, prompts = request, request.prompts
        total, self.start = prompts.shape
        # These three are for each row of the call, as far as the host has heard. The loop keeps them up to date.
        self.steps, self.limits = np.zeros(total, np.int64), request.most_tokens()
        self.idle = np.zeros(total, bool)
        self.last = int(self.limits.max()) - 2  # the furthest step that plain decoding would feed to the model

        counts = np.stack([self.steps + self.start, np.minimum(self.limits, 2**62) + self.start, self.steps])
        logprobs = prompts.new_zeros(total, self.start if request.draw.logprobs else 0, dtype=torch.float32)
        flags = prompts.new_zeros(3, total, 1, dtype=torch.bool)
        self._all = self._group = _Rows(prompts.long(), logprobs, upload(counts[..., None], prompts.device), flags)
        self.rows = np.zeros(0, np.int64)
        ends = request.stopping.end_ids
        self._end_ids = id_tensor([ends], prompts.device) if ends else None
        self._claims: dict[int, Any] = {}
        self._sampler: Any = None

    def _put_away(self) -> None:
        if self._group is not self._all:
            for whole, part in zip(self._all, self._group, strict=True):
                whole.index_copy_(-2, self._indices, part)

    def regroup(self, rows: np.ndarray) -> None:
        """Call it before each step. It also makes room in the ids."""
        longest = int(self.steps.max())
        missing = self.start + longest + _SPARE - self._all.ids.shape[1]
        if missing <= 0 and np.array_equal(rows, self.rows):
            return
        self._put_away()
        if missing > 0:
            more, pad = (0, max(missing, longest, 256)), torch.nn.functional.pad
            logprobs = pad(self._all.logprobs, more) if self._request.draw.logprobs else self._all.logprobs
            self._all = self._all._replace(ids=pad(self._all.ids, more, value=-1).contiguous(), logprobs=logprobs)
        device = self._all.ids.device
        self.rows, self._indices, self._group = rows, upload(rows, device), self._all
        if not np.array_equal(rows, np.arange(len(self.steps))):
            self._group = _Rows(*(each.index_select(-2, self._indices) for each in self._all))
        self.ids, (self.lengths, limits, drafted) = self._group.ids, self._group.counts[..., 0]
        self._running = Running(limits, drafted, *self._group.flags[..., 0])
        self._outputs = self.ids[:, 0], self._group.logprobs[:, 0] if self._request.draw.logprobs else None
        self._request.plan.select(rows, 0 * rows, device, self.lengths)

    def draw_at(self, lengths: torch.Tensor) -> Draw:
        """For the group at these lengths, and `-start` as the step."""
        placement = Placement(len(self.steps), self.rows, lengths, self.idle, self._claims)
        return self._request.draw_for(placement, self._indices)

    def window(self, lengths: torch.Tensor, back: int, width: int) -> Window:
        drafts = self._request.plan.backend.ops.drafts
        return drafts.window(self.ids, lengths, Span(self.start, back, width, self.last))

    def open_step(self, width: int) -> Window:
        """Each row's newest token and its drafts."""
        drafts = self._request.plan.backend.ops.drafts
        return drafts.window(self.ids, self.lengths, Span(self.start, 1, width, self.last), self._running)

    def _draw(self, logits: torch.Tensor) -> None:
        """One token for each row that has met no wrong draft in this step."""
        plan, draw, (tokens, logprobs) = self._request.plan, self._request.draw, self._outputs
        scores, scoring = plan.run(logits, self.ids, lambda stage: draw_takes(draw, stage), owned=False)
        apart = draw.logprobs == "raw" and scores is not logits
        if self._sampler is None or self._sampler.scoring is not scoring:
            (limits, _, finished, failed, skip), own = self._running, self.draw_at(self.lengths)
            progress = Progress(skip, finished, failed, self.lengths, limits, end_ids=self._end_ids)
            self._sampler = plan.backend.ops.Sampler(scoring, replace(own, logprobs=None) if apart else own, progress)
        columns = self.lengths[:, None].clone() if apart else None
        self._sampler(scores, self.ids, -self.start, tokens, None if apart else logprobs)
        if columns is not None:
            self._group.logprobs.scatter_(1, columns, logprobs_of(logits, self.ids.gather(1, columns)[:, 0])[:, None])

    def draw(self, logits: torch.Tensor) -> Report:
        """From (row, token, id). It draws token after token, each with the history that plain decoding would have."""
        stopping, width, stops, tokens = self._request.stopping, logits.shape[1], None, None
        ends = self.lengths[:, None] + torch.arange(1, width + 1, device=logits.device) if stopping.others else None
        for each in logits.unbind(1):
            self._draw(each)
        if ends is not None:
            endings = last_ids(self.ids, ends, stopping.longest_string).flatten(0, 1)
            stops = Readback(stopping.check_strings(endings).view(-1, width))
        first = int(self.steps[self.rows[0]])
        if self._request.streamer is not None:
            tokens = Readback(self.ids.narrow(1, self.start + first, 2 * WIDEST))
        return Report(self.rows, width, Readback(self._group.counts), Readback(self._group.flags), stops, tokens, first)

    def halt(self, rows: np.ndarray) -> None:
        """Takes rows back to their `steps` for good. The device may have drawn on, since only the host knew."""
        places = np.flatnonzero(np.isin(self.rows, rows))
        both = upload(np.stack([places, self.start + self.steps[self.rows[places]]]), self.ids.device)
        self._group.counts[:2, both[0], 0] = both[1]

    def generated(self, row: int) -> bytes:
        """The tokens of a row that is not in the group. It waits for the device if there are any."""
        if not (steps := self.steps[row]):
            return b""
        self._put_away()
        return self._all.ids[row, self.start : self.start + steps].cpu().numpy().tobytes()

    def give_back(self) -> None:
        """The noise that was claimed for steps which the call has not made."""
        if self._sampler is not None:
            self._sampler.give_back(int(self.steps.max()))

    def finish(self, scored: np.ndarray) -> Result:
        """Makes all rows the group, and pads each after its `steps`. Log-probs are 0 after a row's `scored` ones."""
        self.regroup(np.arange(len(self.steps)))
        device, steps = self.ids.device, int(self.steps.max())
        generated = np.s_[:, self.start : self.start + steps]
        is_past = torch.arange(steps, device=device) >= upload(np.stack([self.steps, scored])[..., None], device)
        self.ids[generated].masked_fill_(is_past[0], self._request.pad or 0)
        logprobs = self._all.logprobs[generated].masked_fill(is_past[1], 0.0) if self._request.draw.logprobs else None
        return Result(self.ids[:, : self.start + steps].clone(memory_format=torch.contiguous_format), logprobs, {})
