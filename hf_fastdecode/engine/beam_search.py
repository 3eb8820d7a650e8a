"""Beam search and beam sampling. Searches that do not fit in memory together run in groups, one after another."""

from dataclasses import replace

import numpy as np
import torch

from ..beams.state import SearchState, is_done
from ..ops.devices import upload
from ..ops.readback import Readback
from ..ops.state import CLOSED, SATISFIED
from ..runner.eager import Forward
from .call import ActiveCall, Group, Part, StepOutput
from .hypotheses import Hypotheses
from .request import Request, Result
from .search_step import SearchStep


class BeamCall(ActiveCall):
    """A search that is preempted starts again, in the next group."""

    group: "BeamGroup | None"

    def __init__(self, request: Request, forward: Forward, search: SearchState, found: Hypotheses) -> None:
        self.search, self.found, self.beams = search, found, search.settings.beams
        # A closed search's beams show in what a criterion is given, and in how long the generator is drawn from.
        self.may_close_early = request.draw.greedy is True and not request.visibility.each_step
        is_unseen = self.may_close_early and not request.visibility.ended_rows and forward.can_queue_rows
        self._can_restart = is_unseen and search.stays_done(forward.vocab)
        super().__init__(request, forward, search.settings.beams if self._can_restart else search.rows)
        self.can_share &= self._can_restart

    @property
    def can_be_preempted(self) -> bool:  # type: ignore[override]
        return self._can_restart or self.group is None

    def may_admit(self) -> bool:
        return self.group is None or not self.group.is_running

    def preempted(self, rows: np.ndarray) -> None:
        if self.group is not None:
            self.group.alive[np.isin(self.group.parts[0].rows, rows)] = False

    def make_group(self, parts: list[Part], *, is_prefill: bool) -> Group:
        if self.group is not None and not is_prefill:
            return self.group
        if self.group is not None:
            self.group.close()
        return BeamGroup(self, parts[0].rows)

    def result(self) -> Result:
        if self.group is not None:
            self.forward.wait_for_other_ranks(self.group.ids)
            self.group.close()
        self.forward.finish(self.fed)
        return self.found.result()


class BeamGroup(Group):
    def __init__(self, call: BeamCall, rows: np.ndarray) -> None:
        super().__init__([Part(call, rows)])
        request, search, device, self._call = call.request, call.search, call.request.prompts.device, call
        if len(rows) < search.rows or call.found.has_any or request.plan.has_selected:
            request.plan.select(rows, device)
            limits = None if request.limits is None else request.limits[rows]
            request = replace(request, prompts=request.prompts[upload(rows, device)], limits=limits)
            search = search.of_prompts(rows[:: search.settings.beams] // search.settings.beams)
        self._prompts, self._step = request.prompts, SearchStep(request, search)
        self.alive = np.ones(len(rows), bool)  # the rows that have not been preempted

    @property
    def ids(self) -> torch.Tensor:  # type: ignore[override]
        return self._step.ids

    @property
    def is_running(self) -> bool:
        return bool((self.alive & ~self.table["idle"][self.slots]).any())

    def _end(self, rows: np.ndarray | bool) -> None:
        self.table["idle"][self.slots] |= self.alive & rows
        self._call.update()

    def prepare(self) -> None:
        if self._call.show is not None:
            self.table["steps"][self.slots] += self.alive & ~self.table["idle"][self.slots]
        if self._step.search.steps + 1 == self._step.search.limits.steps:
            self._end(True)

    def draw(self, logits: torch.Tensor, prepared: None) -> StepOutput:
        forward, search = self._call.forward, self._step.search
        forward.commit(search.steps)
        parents = self._step(logits)
        self._call.request.stopping.warn_of_length(self.ids)
        is_last = search.steps == search.limits.steps
        if not is_last or self._call.request.visibility.cache:
            forward.reorder(search.last_parents() if is_last else parents, self.slots)
        return StepOutput(self, Readback(search.status), self.alive, self.alive)

    def read(self, output: StepOutput) -> None:
        call, search, status = self._call, self._step.search, output.flags.wait().tolist()
        if is_done(status):
            self._end(True)
        elif any(status) and call.may_close_early and call.forward.can_run_ahead and search.stays_done(search.vocab):
            closed = (np.reshape(status, (search.items, -1)) & (CLOSED | SATISFIED) != 0).all(1)
            if closed.any() and call.request.visibility.ended_rows:
                call.request.note_ended_rows()
            elif closed.any():
                self._end(closed.repeat(search.settings.beams))
        if self.logits is not None and any(status) and not self.is_running:
            self.logits = None

    def close(self) -> None:
        if self._step.search.steps:
            self._call.found.add(self._step, self._prompts, self.parts[0].rows)
        super().close()
