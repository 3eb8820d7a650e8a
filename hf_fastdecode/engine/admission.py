"""Lets rows start in order while their pages fit. If pages run out, the newest waits again."""

import collections
import math
from collections.abc import Callable

import numpy as np
import torch

from ..ops.devices import free_memory
from ..runner.eager import Forward
from ..runner.paged import PagedForward
from .request import Request

MEMORY_SHARE = 0.9  # of what is free when the call begins


class Admission:
    """Rows go `together` in runs of so many, as a search's beams must."""

    def __init__(self, forward: PagedForward, request: Request, budget: float, together: int) -> None:
        self.forward, self._request, self._budget, self._together = forward, request, budget, together
        self.waiting = collections.deque(range(0, len(request.prompts), together))  # the first row of each run
        self._most_running = 0
        self.width = 1  # the most tokens of a row in a step

    def _set_limit(self, rows: int) -> None:
        """Pages may take what the steps leave. A lone run may take all, however many free pages are of other kinds."""
        forward, most = self.forward, max(self._most_running, rows)
        working = (
            forward.working_bytes(most * self.width) + most * forward.sizes.vocab * self._request.plan.bytes_per_score
        )
        forward.kv.limit = self._budget - working if rows > self._together else self._budget + forward.kv.free_bytes

    def _refuse(self, row: int, rows: int, error: Exception | None) -> None:
        """A run has found no room among so many rows, its own included."""
        if rows == self._together:
            raise torch.OutOfMemoryError(f"Row {row} does not fit in memory even alone. {error}") from None
        self._request.note(
            f"Rows waited for memory, because the batch did not fit in {self._budget / 2**20:,.0f} MiB, "
            f"which is {MEMORY_SHARE:.0%} of what was free."
        )

    def _try(self, row: int, rows: int, generated: bytes) -> bool:
        """Admits a run if each running row could still get another page."""
        forward, is_alone = self.forward, rows == self._together
        self._set_limit(rows)
        if rows > self._most_running and forward.kv.nbytes > forward.kv.limit:  # free pages are no room for logits
            self._refuse(row, rows, None)
            return False
        try:
            forward.admit(row, generated, spare=0 if is_alone else rows)
        except torch.OutOfMemoryError as error:
            self._refuse(row, rows, error)
            return False
        for beam in range(row + 1, row + self._together):
            forward.admit(beam)
        self._most_running = max(self._most_running, rows)
        return True

    def admit(self, idle: np.ndarray, generated: Callable[[int], bytes] = lambda row: b"") -> bool:
        """Returns whether any rows are to be prefilled. One that has run before begins with its `generated` ids."""
        before = rows = len(self.forward.running)
        if not rows:
            self.forward.free_pages()
            self._most_running = 0
        while self.waiting:
            if not idle[row := self.waiting[0]]:
                if not self._try(row, rows + self._together, generated(row)):
                    break
                rows += self._together
            self.waiting.popleft()
        return rows > before

    def make_room(self, idle: np.ndarray, tokens: int = 1) -> bool:
        """For more tokens in each running row. Returns whether some had to go for that, the `idle` ones first."""
        forward, before = self.forward, len(self.forward.running)
        while True:
            rows = forward.running
            leaving = idle[rows]
            self._set_limit(len(rows))
            try:
                forward.kv.make_room(tokens)
                return len(rows) < before
            except torch.OutOfMemoryError as error:
                if not leaving.any():
                    self._refuse(int(rows[0]), len(rows), error)
                    self.waiting.appendleft(int(rows[-self._together]))
                    leaving[-self._together :] = True
            forward.keep(~leaving)


def admission_for(forward: Forward, request: Request, together: int = 1) -> Admission | None:
    """None where all rows must start at once: somebody could tell if they did not, or memory has no known limit."""
    if not isinstance(forward, PagedForward) or forward.needs_all_rows or len(request.prompts) == together:
        return None
    stops_unpadded = request.stopping.others and not request.stopping.pads_finished
    if request.shows_ended_rows or request.streamer is not None or stops_unpadded:
        return None
    if not request.noise_can_wait(forward.sizes.vocab):
        return None
    budget = MEMORY_SHARE * free_memory(request.prompts.device)
    return Admission(forward, request, budget, together) if budget < math.inf else None
