"""Beam search and beam sampling."""

from dataclasses import replace
from typing import Any

import torch

from .. import compat
from ..beams.state import Limits, SearchState, is_done
from ..ops.stage import Stage
from ..ops.state import Candidates, Draw
from ..ops.torch_backend.beams import candidates_at, extend, lower_chosen, of_group
from ..ops.torch_backend.sampling import draw_tokens
from .edits import BeamEdit
from .forward import Forward
from .keywords import Keywords
from .lookout import Lookout
from .outputs import Outputs
from .plan import Plan
from .randomness import check_sampled, make_draw
from .stopping import Stopping, whole_length


class BeamStep:
    """From logits to the next beams, whose sequences it keeps in `ids`.

    Where it can, it selects straight from the logits. Where scores must be written out (they were asked for, are to be
    filtered or drawn from, or an unknown processor needs them) it selects from those.
    """

    def __init__(
        self, plan: Plan, prompt: torch.Tensor, search: SearchState, draw: Draw, outputs: Outputs, criteria: Any
    ) -> None:
        self.plan, self.search, self.draw, self.outputs, self.criteria = plan, search, draw, outputs, criteria
        self.ids = prompt.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
        self.edits: list[BeamEdit] = []
        self.dtype = torch.float32  # of stock's running scores, which a processor can widen
        self._selector: Any = None
        self._from_logits = True

    def _takes(self, stage: Stage) -> bool:
        return self.outputs.scores is None and self.draw.greedy is True and not stage.filters

    def _select(self, scoring: Any, from_logits: bool) -> Any:
        if self._selector is None or self._selector.scoring is not scoring or self._from_logits != from_logits:
            contest = self.search.contest if from_logits else replace(self.search.contest, chosen=None)
            processed = self.draw.logprobs == "processed"
            self._selector = self.plan.backend.ops.Selector(
                scoring, contest, log_softmax=from_logits, processed=processed
            )
            self._from_logits = from_logits
        return self._selector

    def _draw(self, scores: torch.Tensor) -> Candidates:
        contest = self.search.contest
        assert contest.running is not None
        totals = (scores + contest.running[:, None]).reshape(contest.items, -1)
        columns, failed = draw_tokens(totals, self.draw, self.search.steps, contest.count)
        check_sampled(failed.tolist(), self.search.steps, "the beams of row")
        if compat.sorts_drawn_beams():
            columns = columns.gather(1, totals.gather(1, columns).sort(descending=True).indices)
        return candidates_at(columns, totals.float(), scores.float(), contest, 0)

    def _from_scores(self, logits: torch.Tensor, group: int) -> Candidates:
        contest, outputs = self.search.contest, self.outputs
        raw = logits.log_softmax(-1, dtype=torch.float32)
        if contest.chosen is not None:
            scores = lower_chosen(raw, contest, group)
        else:
            scores = raw.clone() if self.draw.logprobs == "raw" else raw
        edits, ids = self.plan.edits, self.ids if self.search.steps or compat.keeps_first_edit() else self.ids.clone()
        scores, scoring = self.plan.run(scores, ids, self._takes, owned=True)
        self.dtype = torch.promote_types(self.dtype, scores.dtype)
        if outputs.scores is not None and not group:
            outputs.scores += (scores.clone(),)
        elif outputs.scores is not None:
            of_group(outputs.scores[-1], contest, group).copy_(of_group(scores, contest, group))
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
        stopped = self.plan.call_back(self.criteria, candidates, self.outputs.scores)
        if self.plan.edits != edits:
            self.edits.append(BeamEdit(self.search.steps, candidates, parents, tokens))
        return stopped.bool()

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        """Returns each new beam's parent row."""
        if not self.search.steps:
            self.plan.fit(logits, self.ids)
            self.search.allocate(logits.shape[1], logits.device, self.plan.backend, with_ids=True)
            self.plan.backend = self.search.backend
        if self.outputs.logits is not None:
            self.outputs.logits += (logits.to(torch.float32, copy=True),)
        scoring = self.plan.tail(logits, self.ids, self._takes)
        if scoring is None:
            select: Any = lambda group: self._from_scores(logits, group)  # noqa: E731
        else:
            select = self._select(scoring, from_logits=True)
            select.begin(logits, self.ids)
        earlier = len(self.edits)
        self.ids = self.search.advance(select, self._stop if self.criteria else None, self.ids)
        parents = self.search.parents
        for edit in self.edits[earlier:]:
            edit.apply(self.ids, parents, self.search.tokens)
        self.plan.reorder(parents, self.search.contest.width)
        return parents


def beam_search(
    forward: Forward, plan: Plan, prompt: torch.Tensor, criteria: Any, config: Any, keywords: Keywords
) -> Any:
    pad, eos = compat.special_tokens(config)
    stopping, outputs = Stopping(criteria), Outputs(config)
    beams = int(config.num_beams)
    items, start = len(prompt) // beams, prompt.shape[1]
    end_ids = torch.tensor([stopping.end_ids], dtype=torch.int64, device="cpu")
    horizon = max(whole_length(config.max_length) - start, 1)
    limits = Limits(max(stopping.max_length - start, 1), horizon, end_ids, len(eos or ()))
    search = SearchState(keywords.scorer(config), items, limits)
    draw = make_draw(keywords, bool(config.do_sample), items, prompt.device)
    step = BeamStep(plan, prompt, search, draw, outputs, stopping.others)

    lookout = Lookout(lambda status, _: is_done(status))
    unobserved = draw.greedy is True and not stopping.others and not plan.unfused

    logits = forward.prefill(prompt)
    while True:
        parents = step(logits)
        del logits
        last = stopping.at_limit(step.ids)
        forward.reorder(search.last_parents() if last else parents)
        lookout.post(search.status)
        ahead = unobserved and search.stays_done and not last and forward.can_undo()
        if lookout.sees_end(now=not ahead) or last:
            break
        logits = forward.step(step.ids)
    forward.finish(lookout.overrun)
    outputs.undo(lookout.overrun)

    count = int(config.num_return_sequences)
    steps, real, scores = search.trace(count)
    # A hypothesis continues the prompt of the row that its first token came from.
    origins = torch.arange(items, device=prompt.device).repeat_interleave(count) * beams
    if real.shape[1]:
        origins = steps.parents[:, 0].where(real[:, 0], origins)
    fill = (pad or eos[0]) if eos else -1
    sequences = torch.cat([prompt[origins], steps.tokens.where(real, fill)], 1)
    beam_indices = steps.parents.where(real, -1)
    for edit in step.edits:
        if edit.step < real.shape[1]:
            edit.apply(sequences, beam_indices[:, edit.step], steps.tokens[:, edit.step])
    return outputs.build(
        forward,
        sequences,
        steps.logprobs.where(real, 0.0) if draw.logprobs else None,
        sequences_scores=scores.to(step.dtype) if config.output_scores else None,
        beam_indices=beam_indices.int(),
    )
