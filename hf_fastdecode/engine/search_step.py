"""One step of beam search or beam sampling: from logits to the next beams."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..beams.state import SearchState
from ..hf import loops
from ..ops.beams.reference import candidates_at, extend, lower_chosen, of_group
from ..ops.devices import upload
from ..ops.sampling.reference import draw_tokens
from ..ops.stage import Stage
from ..ops.state import CLOSED, SATISFIED, Candidates
from .edits import BeamEdit
from .request import Request
from .top_logprobs import Top


class SearchStep:
    """From logits to the next beams, whose sequences it keeps in `ids`.

    Where it can, it selects straight from the logits. Where scores must be written out (they were asked for, are to be
    filtered or drawn from, or an unknown processor needs them) it selects from those.
    """

    def __init__(self, request: Request, search: SearchState) -> None:
        self.plan, self.draw, self.record, self.search = request.plan, request.draw, request.record, search
        self._request, self.criteria = request, request.stopping.others
        self.plan.counts_edits = True
        self.ids = request.prompts.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
        self._limits = None if request.limits is None else request.most_tokens()
        self.edits: list[BeamEdit] = []
        self.dtype = torch.float32  # of stock's running scores, which a processor can widen
        self._selector: Any = None
        self._from_logits = True
        self._writes_scores, self._top = request.writes_scores, request.top
        self.tops: list[Top] = []  # for each step, by the row that is continued

    def _takes(self, stage: Stage) -> bool:
        return not self._writes_scores and self.draw.greedy is True and not stage.filters

    def _select(self, scoring: Any, from_logits: bool) -> Any:
        if self._selector is None or self._selector.scoring is not scoring or self._from_logits != from_logits:
            beam_groups = self.search.beam_groups if from_logits else replace(self.search.beam_groups, chosen=None)
            processed = self.draw.logprobs == "processed"
            self._selector = self.plan.backend.ops.Selector(
                scoring, beam_groups, log_softmax=from_logits, processed=processed
            )
            self._from_logits = from_logits
        return self._selector

    def _draw(self, scores: torch.Tensor) -> Candidates:
        beam_groups = self.search.beam_groups
        assert beam_groups.running is not None
        totals = (scores + beam_groups.running[:, None]).reshape(beam_groups.items, -1)
        columns, failed = draw_tokens(totals, self.draw, self.search.steps, beam_groups.count)
        if any(rows := failed.tolist()):
            raise self._request.unsampleable(rows.index(True), self.search.steps, "the beams of row")
        if loops.sorts_drawn_beams():
            columns = columns.gather(1, totals.gather(1, columns).sort(descending=True).indices)
        return candidates_at(columns, totals.float(), scores.float(), beam_groups, 0)

    def _note_top(self, top: Top, group: int = 0) -> None:
        if not group:
            return self.tops.append(Top(top.ids.clone(), top.logprobs.clone()))
        for kept, new in zip(self.tops[-1], top, strict=True):
            of_group(kept, self.search.beam_groups, group).copy_(of_group(new, self.search.beam_groups, group))

    def _from_scores(self, logits: torch.Tensor, group: int) -> Candidates:
        beam_groups, record = self.search.beam_groups, self.record
        raw = logits.log_softmax(-1, dtype=torch.float32)
        if beam_groups.chosen is not None:
            scores = lower_chosen(raw, beam_groups, group)
        else:
            scores = raw.clone() if self.draw.logprobs == "raw" else raw
        edits, ids = self.plan.edits, self.ids if self.search.steps or loops.keeps_first_edit() else self.ids.clone()
        scores, scoring = self.plan.run(scores, ids, self._takes, owned=True)
        self.dtype = torch.promote_types(self.dtype, scores.dtype)
        if record.scores is not None and not group:
            record.scores += (scores.clone(),)
        elif record.scores is not None:
            of_group(record.scores[-1], beam_groups, group).copy_(of_group(scores, beam_groups, group))
        if self._top is not None and self._top.processed:
            self._note_top(self._top(scores, log_softmax=False), group)
        if self.draw.greedy is True:
            select = self._select(scoring, from_logits=False)
            select.begin(scores, ids)
            found = select(group)
        else:
            found = self._draw(scores)
        if self.plan.edits != edits and ids is self.ids:
            self.edits.append(BeamEdit(self.search.steps, ids, torch.arange(len(ids), device=ids.device), None))
        elif self.plan.edits != edits:
            self.plan.forget()
        return found._replace(logprobs=raw[found.parents, found.tokens]) if self.draw.logprobs == "raw" else found

    def _stop(self, tokens: torch.Tensor, parents: torch.Tensor) -> torch.Tensor:
        candidates, edits = extend(self.ids, tokens, parents), self.plan.edits
        if not self._request.stopping.calls_back:
            return self.criteria(candidates, self.record.scores)
        stopped = self.plan.call_back(self.criteria, candidates, self.record.scores)
        if self.plan.edits != edits:
            self.edits.append(BeamEdit(self.search.steps, candidates, parents, tokens))
        return stopped.bool()

    def _advance(self, select: Any) -> None:
        """A search that reaches its own limit stops all its candidates, and closes."""
        search, stop = self.search, self._stop if self.criteria else None
        if self._request.stopping.is_cut_short():
            limits = np.full(search.rows, search.limits.steps) if self._limits is None else self._limits
            self._limits = self._request.lowered(limits, search.steps + 1)
        if self._limits is None or not (ending := self._limits == search.steps + 1).any():
            self.ids = search.advance(select, stop, self.ids)
            return
        rows = upload(ending, self.ids.device)

        def stop_at_limit(tokens: torch.Tensor, parents: torch.Tensor) -> torch.Tensor:
            return rows[parents] if stop is None else rows[parents] | stop(tokens, parents)

        self.ids = search.advance(select, stop_at_limit, self.ids)
        search.status.bitwise_or_(rows[:: search.beam_groups.width] * (CLOSED | SATISFIED))

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        """Returns each new beam's parent row."""
        if not self.search.steps:
            self.plan.fit(logits, self.ids)
            self.search.allocate(logits.shape[1], logits.device, self.plan.backend, with_ids=True)
            self.plan.backend = self.search.backend
        if self.record.logits is not None:
            self.record.logits += (logits.to(torch.float32, copy=True),)
        if self._top is not None and not self._top.processed:
            self._note_top(self._top(logits))
        stage = self.plan.only_stage
        scoring = self.plan.last_pass(logits, self.ids) if stage is not None and self._takes(stage) else None
        if scoring is None:
            select: Any = lambda group: self._from_scores(logits, group)  # noqa: E731
        else:
            select = self._select(scoring, from_logits=True)
            select.begin(logits, self.ids)
        earlier = len(self.edits)
        self._advance(select)
        parents = self.search.parents
        for edit in self.edits[earlier:]:
            edit.apply(self.ids, parents, self.search.tokens)
        self.plan.reorder(parents, self.search.beam_groups.width)
        self.plan.lent.expire()
        self.plan.send(self.ids)
        return parents
