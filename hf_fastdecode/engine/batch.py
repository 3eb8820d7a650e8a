"""The call's sequences on the device, and the *group* of its rows that draws tokens.

At first the group is all rows, and its ids are stock's rectangle. When rows leave or arrive, the group's tokens are put
away in the call's sequences, and a new group is taken from those. Its rows may stand at different steps, so their ids
are aligned on the right.
"""

from typing import Any

import numpy as np
import torch

from ..ops.devices import id_tensor, upload
from ..ops.noise import Placement
from ..ops.stage import ABSENT
from ..ops.state import Draw
from .request import Request, Result
from .rows import moved_right
from .token_step import Ends, TokenStep


class Batch:
    def __init__(self, request: Request) -> None:
        self._request, self._device = request, request.prompts.device
        rows, self._start = request.prompts.shape
        stopping = request.stopping
        end_ids = id_tensor([stopping.end_ids], self._device) if stopping.end_ids else None
        self.ends = Ends(end_ids, request.pad, stopping.pads_finished, has_limits=request.limits is not None)
        # These two are for each row of the call, and the scheduler keeps them up to date.
        self.steps = np.zeros(rows, np.int64)  # tokens drawn
        self.idle = np.zeros(rows, bool)  # whether it is padded from here on

        self.rows = np.arange(rows)  # of the group
        self.step, self._top = self._step_for(request.prompts, request.draw), request.top_table()
        self._first_steps = self.steps.copy()  # of the group's rows, when it was formed
        self._is_whole = True
        self._sequences = request.prompts.long()
        self._logprobs = request.prompts.new_zeros(rows, 0, dtype=torch.float32)
        self._flags = self.step.flags
        self._claims: dict[int, Any] = {}

    def _step_for(self, ids: torch.Tensor, draw: Draw) -> TokenStep:
        request = self._request
        return TokenStep(request.plan, ids, draw, request.record, self.ends, writes_scores=request.writes_scores)

    def _note_top(self, logits: torch.Tensor, scores: torch.Tensor) -> None:
        assert self._top is not None
        step, steps = self.step, self._first_steps + self.step.steps
        self._top.make_room(int(steps.max()) + 1)
        places = upload(np.stack([self.rows, steps]), self._device).unbind()
        self._top.note(logits, scores, places, step.finished | step.at_limit)

    def draw(self, logits: torch.Tensor) -> torch.Tensor:
        """The group's next tokens."""
        return self.step(logits, None if self._top is None else self._note_top)

    def _put_away(self) -> None:
        step, pad = self.step, torch.nn.functional.pad
        if not step.steps:
            return
        if self._is_whole:
            self._sequences, self._flags = step.ids, step.flags
            self._logprobs = self._logprobs if (logprobs := step.logprobs) is None else logprobs
            return
        capacity = self._sequences.shape[1] - self._start
        if (missing := int(self._first_steps.max()) + step.steps - capacity) > 0:
            more = (0, max(missing, capacity, 256))
            self._sequences = pad(self._sequences, more, value=self.ends.pad or 0)
            self._logprobs = pad(self._logprobs, more) if step.draw.logprobs else self._logprobs
        places = upload(np.column_stack([self.rows, self._first_steps[:, None] + np.arange(step.steps)]), self._device)
        rows, columns = places[:, :1], places[:, 1:]
        self._sequences[:, self._start :][rows, columns] = step.ids[:, -step.steps :]
        self._flags[:, rows[:, 0]] = step.flags
        if (logprobs := step.logprobs) is not None:
            self._logprobs[rows, columns] = logprobs

    def regroup(self, rows: np.ndarray) -> None:
        if np.array_equal(rows, self.rows):
            return
        self._put_away()
        steps, on_device, plan = self.steps[rows], upload(rows, self._device), self._request.plan
        lags, ids = steps.max() - steps, self._sequences[:, : self._start + steps.max()][on_device]
        if lags.any():
            ids = moved_right(ids, lags, ABSENT)
        plan.select(rows, lags, self._device)
        draw = self._request.draw_for(Placement(len(self.steps), rows, steps, self.idle, self._claims), on_device)
        self.step = self._step_for(ids, draw)
        torch.index_select(self._flags, 1, on_device, out=self.step.flags)
        self.rows, self._first_steps, self._is_whole = rows, steps, False

    def generated(self, row: int) -> bytes:
        """The tokens of a row that is not in the group. It waits for the device if there are any."""
        steps = self.steps[row]
        return self._sequences[row, self._start : self._start + steps].cpu().numpy().tobytes() if steps else b""

    def result(self) -> Result:
        self._put_away()
        steps = int(self.steps.max())
        sequences = self._sequences[:, : self._start + steps].clone(memory_format=torch.contiguous_format)
        logprobs = self._logprobs[:, :steps].contiguous() if self.step.draw.logprobs else None
        return Result(sequences, logprobs, {}, None if self._top is None else self._top.first(steps))
