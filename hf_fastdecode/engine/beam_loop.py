"""Beam search and beam sampling."""

import contextlib

import numpy as np
import torch

from ..beams.state import SearchState, is_done
from ..model.eager import Forward
from ..ops.state import CLOSED, SATISFIED
from .beam_step import BeamStep
from .progress import progress_bar
from .readback import Readback
from .request import Request, Result


def _drop_closed(forward: Forward, closed: np.ndarray, request: Request) -> None:
    """`closed` has an entry for each row of the call."""
    leaving = closed[forward.running]
    if not forward.can_drop_rows or not leaving.any():
        return
    if request.shows_ended_rows:
        request.note_ended_rows()
    else:
        forward.keep(~leaving)


def _hypotheses(step: BeamStep, prompts: torch.Tensor, count: int, fill: int) -> Result:
    search = step.search
    steps, real, scores = search.trace(count)
    # A hypothesis continues the prompt of the row that its first token came from.
    origins = torch.arange(search.items, device=prompts.device).repeat_interleave(count) * search.settings.beams
    if real.shape[1]:
        origins = steps.parents[:, 0].where(real[:, 0], origins)
    sequences = torch.cat([prompts[origins], steps.tokens.where(real, fill)], 1)
    beam_indices = steps.parents.where(real, -1)
    for edit in step.edits:
        if edit.step < real.shape[1]:
            edit.apply(sequences, beam_indices[:, edit.step], steps.tokens[:, edit.step])
    fields = {"sequences_scores": scores.to(step.dtype), "beam_indices": beam_indices.int()}
    return Result(sequences, steps.logprobs.where(real, 0.0) if step.draw.logprobs else None, dict(fields))


def beam_search(forward: Forward, request: Request, search: SearchState, count: int, fill: int) -> Result:
    """Returns each prompt's best `count` hypotheses, filled up with `fill`."""
    step, beams, tokens = BeamStep(request, search), search.settings.beams, 0
    # A closed search's beams show in what a criterion is given, and in how long the generator is drawn from.
    may_leave = request.draw.greedy is True and not request.stopping.calls_back

    with progress_bar(search.items) if request.progress_bar else contextlib.nullcontext() as show:
        logits = forward.prefill(request.prompts)
        while True:
            parents = step(logits)
            del logits
            request.stopping.warn_of_length(step.ids)
            last = search.steps == search.limits.steps
            forward.reorder(search.last_parents() if last else parents)
            statuses = Readback(search.status)

            ahead = not request.calls_back and not last and forward.can_run_ahead()
            if ahead:
                logits = forward.step(step.ids)
            status = statuses.wait().numpy()
            closed = (status & (CLOSED | SATISFIED) != 0).reshape(search.items, -1).all(1)
            tokens += len(forward.running)
            done = last or is_done(status.tolist()) or (len(forward.running) < search.rows and closed.all())
            if show is not None:
                show(search.items if done else int(closed.sum()), tokens)
            if done:
                break
            if may_leave and search.stays_done and not closed.all():
                _drop_closed(forward, closed.repeat(beams), request)
            if not ahead:
                logits = forward.step(step.ids)
    forward.finish(ran_ahead=ahead)
    return _hypotheses(step, request.prompts, count, fill)
