"""Decides which rows the sampling loop's next forward runs. It reads flags and never a clock, so a call repeats."""

import numpy as np
import torch

from ..ops.devices import upload
from ..runner.eager import Forward
from .admission import Admission, admission_for
from .batch import Batch
from .request import Request

PERIOD = 4  # steps at least from one departure of finished rows to the next, since each costs the host a new group


class Departures:
    def __init__(self, forward: Forward) -> None:
        self._forward, self._since = forward, PERIOD

    def count_step(self) -> None:
        self._since += 1

    def hasten(self) -> None:
        self._since = PERIOD

    def drop(self, idle: np.ndarray) -> bool:
        """Takes a mask of the call's rows. Returns whether any have left."""
        idle = idle[self._forward.running]
        if not idle.any() or (self._since < PERIOD and not idle.all()):
            return False
        self._forward.keep(~idle)
        self._since = 0
        return True


class Scheduler:
    def __init__(self, forward: Forward, batch: Batch, request: Request) -> None:
        self._forward, self._batch, self._request = forward, batch, request
        self._limits, self._admission = request.most_tokens(), admission_for(forward, request)
        self.ended = np.zeros(len(self._limits), bool)  # rows that the call need not go on for
        self._departures = Departures(forward)

    @property
    def is_done(self) -> bool:
        return bool(self.ended.all())

    def first_logits(self) -> torch.Tensor:
        if self._admission is None:
            return self._forward.prefill(self._request.prompts)
        self._admission.admit(self._batch.idle)
        logits = self._admission.forward.prefill_admitted()
        self._batch.regroup(self._forward.running)
        return logits

    def count_draw(self) -> None:
        """After each draw. The host knows at once which rows have reached their limit."""
        batch = self._batch
        batch.steps[batch.rows] += ~batch.idle[batch.rows]
        if self._request.stopping.is_cut_short():
            self._limits = self._request.lowered(self._limits, int(batch.steps.max()))
        at_limit = batch.steps >= self._limits
        self._departures.count_step()
        if (at_limit & ~batch.idle).any():
            batch.idle |= at_limit
            self.ended |= at_limit
            self._departures.hasten()
            if batch.ends.has_limits:
                batch.step.at_limit.copy_(upload(at_limit[batch.rows], batch.step.at_limit.device))

    def note_finished(self, rows: np.ndarray) -> None:
        self.ended[rows] = True
        self._batch.idle[rows] |= self._batch.ends.pads_finished

    def _drop_idle_rows(self) -> bool:
        if not self._forward.can_drop_rows:
            return False
        if not self._request.shows_ended_rows:
            return self._departures.drop(self._batch.idle)
        if self._batch.idle[self._forward.running].any():
            self._request.note_ended_rows()
        return False

    def _step_and_prefill(self, admission: Admission) -> torch.Tensor:
        """The running rows' logits, and then those of the rows that have been admitted."""
        forward, batch = admission.forward, self._batch
        newest, decoding = batch.step.ids[:, -1:], np.flatnonzero(np.isin(batch.rows, forward.running))
        logits = [forward.step(newest[upload(decoding, newest.device)]).clone()] if len(decoding) else []
        logits.append(forward.prefill_admitted())
        batch.regroup(forward.running)
        return torch.cat(logits)

    def next_logits(self) -> torch.Tensor:
        """For the batch's group, which it may change."""
        forward, batch, admission = self._forward, self._batch, self._admission
        has_dropped = self._drop_idle_rows()
        was_short = admission is not None and admission.make_room(batch.idle)
        has_room = (has_dropped and not was_short) or not len(forward.running)
        if admission is not None and has_room and admission.admit(batch.idle, batch.generated):
            return self._step_and_prefill(admission)
        # A streamer is shown the whole rectangle, so there only the forward drops rows.
        if (has_dropped or was_short) and not forward.needs_all_rows and self._request.streamer is None:
            batch.regroup(forward.running)
        if batch.ends.pads_finished and not self._request.shows_ended_rows:
            forward.ended = batch.step.finished
        return forward.step(batch.step.ids)
