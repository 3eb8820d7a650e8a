"""Beam search and beam sampling. Searches that do not fit in memory together run in batches, one after another."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from ..beams.state import SearchState, is_done
from ..ops.devices import upload
from ..ops.state import CLOSED, SATISFIED
from ..runner.eager import Forward
from ..runner.paged import PagedForward
from .admission import Admission, admission_for
from .hypotheses import Hypotheses
from .progress import progress_bar
from .readback import Readback
from .request import Request, Result
from .search_step import SearchStep


def _closed(status: list[int], search: SearchState) -> np.ndarray:
    """For each prompt, whether further steps would add no hypothesis."""
    return (np.reshape(status, (search.items, -1)) & (CLOSED | SATISFIED) != 0).all(1)


class _Loop:
    def __init__(self, forward: Forward, request: Request, search: SearchState) -> None:
        self._forward, self._request, self._beams = forward, request, search.settings.beams
        # A closed search's beams show in what a criterion is given, and in how long the generator is drawn from.
        self._may_leave = request.draw.greedy is True and not request.calls_back
        self.admission: Admission | None = None
        if self._may_leave and isinstance(forward, PagedForward) and search.stays_done(forward.sizes.vocab):
            self.admission = admission_for(forward, request, self._beams)
        self.idle = np.zeros(len(request.prompts), bool)  # the rows of searches that have closed
        self.show: Callable[[int, int], None] | None = None
        self._tokens = 0

    def _next_logits(self, ids: torch.Tensor) -> torch.Tensor:
        if self.admission is not None:
            self.admission.make_room(self.idle)
        return self._forward.step(ids)

    def _drop_closed(self, closed: np.ndarray) -> None:
        """Takes a mask of the running rows."""
        if closed.any() and self._request.shows_ended_rows:
            self._request.note_ended_rows()
        elif closed.any():
            self._forward.keep(~closed)

    def _note(self, status: list[int], search: SearchState, rows: np.ndarray, *, done: bool) -> None:
        forward = self._forward
        self._tokens += len(forward.running)
        may_drop = forward.can_drop_rows and self._may_leave and any(status) and search.stays_done(search.vocab)
        if done or may_drop or self.show is not None:
            closed = _closed(status, search)[rows.searchsorted(forward.running) // self._beams] | done
            self.idle[forward.running] = closed
            if may_drop and not done:
                self._drop_closed(closed)
            if self.show is not None:
                self.show(int(self.idle.sum()) // self._beams, self._tokens)

    def run(self, step: SearchStep, prefill: Callable[[], torch.Tensor], rows: np.ndarray) -> None:
        """Searches on these rows of the call."""
        forward, search, logits = self._forward, step.search, prefill()
        while True:
            forward.commit()
            parents = step(logits)
            del logits
            self._request.stopping.warn_of_length(step.ids)
            last = search.steps == search.limits.steps
            forward.reorder(search.last_parents() if last else parents)

            ahead = not self._request.calls_back and not last and forward.can_run_ahead()
            if ahead:
                statuses = Readback(search.status)
                logits = self._next_logits(step.ids)
            status = (statuses.wait() if ahead else search.status).tolist()
            done = last or is_done(status)
            self._note(status, search, rows, done=done)
            if done or not len(forward.running):
                return
            if not ahead:
                logits = self._next_logits(step.ids)


def _for_rows(request: Request, rows: np.ndarray) -> Request:
    device = request.prompts.device
    request.plan.select(rows, np.zeros_like(rows), device)
    limits = None if request.limits is None else request.limits[rows]
    return replace(request, prompts=request.prompts[upload(rows, device)], limits=limits)


def beam_search(forward: Forward, request: Request, search: SearchState, found: Hypotheses) -> Result:
    loop, beams, everyone = _Loop(forward, request, search), search.settings.beams, np.arange(search.rows)
    with progress_bar(search.items) if request.progress_bar else contextlib.nullcontext() as loop.show:
        if (admission := loop.admission) is None:
            step = SearchStep(request, search)
            loop.run(step, lambda: forward.prefill(request.prompts), everyone)
            forward.finish()
            found.add(step, request.prompts, everyone)
        while admission is not None and admission.admit(loop.idle):
            rows = np.array(admission.forward.admitted)
            is_whole = len(rows) == search.rows
            part = request if is_whole else _for_rows(request, rows)
            step = SearchStep(part, search if is_whole else search.of_prompts(rows[::beams] // beams))
            loop.run(step, admission.forward.prefill_admitted, rows)
            found.add(step, part.prompts, rows)
            forward.keep(np.zeros(len(forward.running), bool))
    return found.result()
