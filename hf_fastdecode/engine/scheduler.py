"""Decides which rows the next forward runs. It reads the rows' flags and never a clock, so a call repeats."""

import collections
import math

import numpy as np
import torch

from ..model.eager import Forward
from ..model.paged import PagedForward
from ..ops.devices import free_memory, upload
from .batch import Batch
from .request import Request

MEMORY_SHARE = 0.9  # of what is free when the call begins
PERIOD = 4  # steps at least from one departure of finished rows to the next, since each costs the host a new group


class Scheduler:
    """Rows start in order, while their pages fit. If pages run out the newest row waits again, and keeps its tokens."""

    def __init__(self, forward: Forward, batch: Batch, request: Request) -> None:
        self._forward, self._batch, self._request = forward, batch, request
        self._limits = request.most_tokens()
        self.ended = np.zeros(len(self._limits), bool)  # rows that the call need not go on for
        # A criterion or a streamer is shown the whole rectangle, so there only the forward drops rows.
        self._regroups = not request.calls_back and request.streamer is None
        self._waiting: collections.deque[int] = collections.deque()
        self._budget = math.inf  # in bytes. It is finite only if rows can wait.
        self._since_departure, self._most_running = PERIOD, 0

    @property
    def is_done(self) -> bool:
        return bool(self.ended.all())

    def _rows_can_wait(self) -> bool:
        """Whether nobody could tell that some have started late."""
        request, forward = self._request, self._forward
        if not isinstance(forward, PagedForward) or forward.needs_all_rows or request.shows_ended_rows:
            return False
        if not self._regroups or (request.stopping.others and not request.stopping.pads_finished):
            return False
        draw, device, rows = request.draw, request.prompts.device, len(request.prompts)
        if device.type != "cuda" or draw.greedy is True or draw.seeds is not None:
            return True
        from ..ops.noise.launcher import can_recompute  # which imports Triton

        return can_recompute(rows * forward.sizes.vocab, device)

    def first_logits(self) -> torch.Tensor:
        forward, prompts = self._forward, self._request.prompts
        if len(prompts) > 1 and self._rows_can_wait():
            self._budget = MEMORY_SHARE * free_memory(prompts.device)
        if not isinstance(forward, PagedForward) or self._budget == math.inf:
            return forward.prefill(prompts)
        self._waiting.extend(range(len(prompts)))
        self._admit(forward)
        logits = forward.prefill_admitted()
        self._batch.regroup(forward.running)
        return logits

    def count_draw(self) -> None:
        """After each draw. The host knows at once which rows have reached their limit."""
        batch = self._batch
        batch.steps[batch.rows] += ~batch.idle[batch.rows]
        at_limit = batch.steps >= self._limits
        self._since_departure += 1
        if (at_limit & ~batch.idle).any():
            batch.idle |= at_limit
            self.ended |= at_limit
            self._since_departure = PERIOD
            if batch.ends.has_limits:
                batch.step.at_limit.copy_(upload(at_limit[batch.rows], batch.step.at_limit.device))

    def note_finished(self, rows: np.ndarray) -> None:
        self.ended[rows] = True
        self._batch.idle[rows] |= self._batch.ends.pads_finished

    def _set_limit(self, forward: PagedForward, rows: int) -> None:
        """Pages may take what the steps leave. A lone row may take all, however many free pages are of other kinds."""
        most = max(self._most_running, rows)
        working = forward.working_bytes(most) + most * forward.sizes.vocab * self._request.plan.bytes_per_score
        forward.kv.limit = self._budget - working if rows > 1 else self._budget + forward.kv.free_bytes

    def _note_waiting(self) -> None:
        self._request.note(
            f"Rows waited for memory, because the batch did not fit in {self._budget / 2**20:,.0f} MiB, "
            f"which is {MEMORY_SHARE:.0%} of what was free."
        )

    def _admit(self, forward: PagedForward) -> bool:
        """Takes waiting rows while each running one could still get another page. Returns whether it took any."""
        before = rows = len(forward.running)
        while self._waiting:
            if not self._batch.idle[row := self._waiting[0]]:
                self._set_limit(forward, rows + 1)
                try:
                    forward.admit(row, self._batch.generated(row), spare=rows + 1 if rows else 0)
                except torch.OutOfMemoryError as error:
                    if not rows:
                        raise torch.OutOfMemoryError(f"Row {row} does not fit in memory even alone. {error}") from None
                    self._note_waiting()
                    break
                rows += 1
                self._most_running = max(self._most_running, rows)
            self._waiting.popleft()
        return rows > before

    def _make_room(self, forward: PagedForward) -> bool:
        """For one more token in each running row. Returns whether some had to go for that."""
        before = len(forward.running)
        while True:
            rows = forward.running
            try:
                self._set_limit(forward, len(rows))
                forward.kv.make_room()
                return len(rows) < before
            except torch.OutOfMemoryError as error:
                if len(rows) == 1:
                    raise torch.OutOfMemoryError(f"Row {rows[0]} does not fit in memory even alone. {error}") from None
            leaving = self._batch.idle[rows]
            if not leaving.any():
                self._note_waiting()
                self._waiting.appendleft(int(rows[-1]))
                leaving[-1] = True
            forward.keep(~leaving)

    def _drop_idle_rows(self) -> bool:
        forward = self._forward
        idle = self._batch.idle[forward.running]
        if not forward.can_drop_rows or not idle.any():
            return False
        if self._request.shows_ended_rows:
            self._request.note_ended_rows()
            return False
        if self._since_departure < PERIOD and not idle.all():
            return False
        forward.keep(~idle)
        self._since_departure = 0
        return True

    def _next_with_waiting(self, forward: PagedForward, *, has_room: bool) -> torch.Tensor:
        batch = self._batch
        was_short = self._make_room(forward)
        has_arrivals = has_room and not was_short and self._admit(forward)
        if not has_arrivals:
            batch.regroup(forward.running)
            return forward.step(batch.step.ids)
        before, decoding = batch.step.ids, np.flatnonzero(np.isin(batch.rows, forward.running))
        logits = [forward.step(before[:, -1:][upload(decoding, before.device)]).clone()] if len(decoding) else []
        logits.append(forward.prefill_admitted())
        batch.regroup(forward.running)
        return torch.cat(logits)

    def next_logits(self) -> torch.Tensor:
        """For the batch's group, which it may change."""
        forward, has_dropped = self._forward, self._drop_idle_rows()
        if isinstance(forward, PagedForward) and self._budget < math.inf:
            return self._next_with_waiting(forward, has_room=has_dropped)
        if has_dropped and self._regroups and not forward.needs_all_rows:
            self._batch.regroup(forward.running)
        return forward.step(self._batch.step.ids)
