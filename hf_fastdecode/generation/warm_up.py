"""Calls that compile and capture what a real one would, and then stop. They run none of the caller's callbacks."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import MaxLengthCriteria, StoppingCriteriaList

from ..beams.state import SearchState
from ..engine.plan import Plan
from ..engine.ragged_step import RaggedStep
from ..engine.request import Record, Request
from ..engine.rows import merge_key, stage_for
from ..engine.search_step import SearchStep
from ..engine.speculation import Speculation
from ..engine.token_step import ROOM, Ends, Tokens, TokenStep
from ..fallbacks import Unsupported
from ..kernels.ahead import Urgency, request_kernels
from ..ops.devices import upload
from ..ops.noise import Placement
from ..ops.stage import Stage
from ..processors.pure import Rowwise
from ..runner import warming
from ..runner.eager import Forward
from ..runner.replay import ReplayedForward
from ..runner.route import Kind
from ..runner.setup import Setup
from .decoding import Decoding
from .dry_run import Intercepted
from .keywords import vocabulary_of

_TOKENS, _TOKENS_WITH_DRAFTS = 4, 80


def _unchanged(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    return scores


def _stand_in(processor: Any) -> Any:
    return Rowwise(_unchanged) if isinstance(processor, Rowwise) else _unchanged


def _allow_all(ids: torch.Tensor, words: int) -> torch.Tensor:
    return torch.full((len(ids), words), -1, dtype=torch.int32, device="cpu")


class _Blank(Forward):
    """Stands in for the eager forward, which has nothing to warm up, and whose hooks are the caller's code."""

    def step(self, ids: torch.Tensor) -> torch.Tensor:
        return ids.new_zeros(len(ids), vocabulary_of(self.model) or 1, dtype=self.model.dtype)

    prefill = step

    def reorder(self, parents: torch.Tensor, slots: np.ndarray) -> None:
        pass


class ShortCall(Intercepted):
    """The call itself, for a few tokens and with no end ids."""

    def decode(self, *args: Any, **arguments: Any) -> Any:
        ids, processors = arguments["input_ids"], arguments["logits_processor"]
        unfused = Plan(processors, len(ids), self._backend(ids.device)).unfused
        limits = [each.max_length for each in arguments["stopping_criteria"] if type(each) is MaxLengthCriteria]
        most = ids.shape[1] + (_TOKENS_WITH_DRAFTS if self.keywords.speculate else _TOKENS)
        self._passed = []
        arguments |= {
            "logits_processor": [
                _stand_in(each) if any(each is own for own in unfused) else each for each in processors
            ],
            "stopping_criteria": StoppingCriteriaList([MaxLengthCriteria(min([most, *limits]))]),
        }
        return super().decode(*args, **arguments)

    def _open_forward(self, config: Any, inputs: dict[str, Any], ids: torch.Tensor, setup: Setup) -> Forward:
        forward = super()._open_forward(config, inputs, ids, setup._replace(may_guess=False, runs_hooks=False))
        return forward if forward.kind is not Kind.EAGER else _Blank(self.model, config, inputs, sampling=False)

    def _speculation(self, *args: Any) -> Speculation | None:
        if (speculation := super()._speculation(*args)) is not None:
            speculation.length.try_each()
        return speculation

    def _run_fused(self, decoding: Decoding, request: Request, inputs: dict[str, Any], setup: Setup) -> Any:
        super()._run_fused(decoding, replace(request, streamer=None, progress_bar=False), inputs, setup)
        self._end()


def _for_rows(request: Request, stage: Stage, rows: np.ndarray) -> Request:
    plan = Plan.of_stage(stage, len(rows), request.plan.backend)
    return replace(request, plan=plan, prompts=request.prompts[upload(rows, request.prompts.device)].long())


def _draw(request: Request, stage: Stage, rows: np.ndarray, logits: torch.Tensor, *, is_ragged: bool) -> None:
    (total, length), part = request.prompts.shape, _for_rows(request, stage, rows)
    draw = request.draw_for(Placement(total, rows, 0 * rows, np.zeros(total, bool), {}))
    tokens = Tokens(part.prompts, torch.zeros_like(part.prompts, dtype=torch.float32) if draw.logprobs else None)
    tokens, logits = tokens.resized(length + ROOM, 0), logits.repeat(len(rows), 1)
    if not is_ragged:
        TokenStep(part.plan, tokens, length, draw, Record(), Ends(), writes_scores=request.writes_scores)(logits)
        return
    step = RaggedStep(part, np.arange(len(rows)), tokens, None, lambda lengths: draw)
    step.counts[0], step.counts[1] = length, length + _TOKENS
    step.open_plainly()
    step(logits[:, None], 0, None)


def _later_draws(request: Request, whole: Stage, logits: torch.Tensor) -> Iterator[Callable[[], None]]:
    """Those of smaller batches, and of rows that start late or that share a step with other calls.

    Each kernel changes at one batch size at most, so the smallest and the largest batch cover all between.
    """
    total, is_alone = len(request.prompts), request.visibility.runs_code or request.visibility.ended_rows
    merges = not is_alone and merge_key(whole) is not None
    for size in {1, max(total, warming.SHARING_ROWS * merges)}:
        stage = stage_for(whole, rows := np.arange(size) % total, total)
        if size <= total:
            yield functools.partial(_draw, request, stage, rows, logits, is_ragged=False)
        if not is_alone:
            yield functools.partial(_draw, request, stage, rows, logits, is_ragged=True)
        if merges:  # with settings that differ among the calls
            by_row = replace(stage, temperature=torch.ones(size, dtype=torch.float64, device="cpu"))
            yield functools.partial(_draw, request, by_row, rows, logits, is_ragged=True)


def _search(request: Request, whole: Stage, search: SearchState, prompts: int, logits: torch.Tensor) -> None:
    search = search.of_prompts(np.arange(prompts))
    rows = np.arange(search.rows)
    part = _for_rows(request, stage_for(whole, rows, len(request.prompts)), rows)
    SearchStep(replace(part, limits=None), search)(logits.repeat(len(rows), 1))


def _later_searches(
    request: Request, whole: Stage, search: SearchState, logits: torch.Tensor
) -> Iterator[Callable[[], None]]:
    for prompts in {1, search.items} if request.draw.greedy is True else ():
        yield functools.partial(_search, request, whole, search, prompts, logits)


class OtherSizes(ShortCall):
    """What such a call needs with other prompts, with fewer rows, or beside other threads' calls."""

    def _run_fused(self, decoding: Decoding, request: Request, inputs: dict[str, Any], setup: Setup) -> Any:
        ids, logits = request.prompts, None
        forward = self._open_forward(decoding.config, inputs, ids, setup)
        # The short call reports whatever is `Unsupported`.
        with contextlib.closing(forward), contextlib.suppress(Unsupported), contextlib.ExitStack() as stack:
            if forward.kind is Kind.PAGED and setup.has_draft_head():
                self._speculation(forward, request, setup, stack)  # so that the prefills below run the head too
            if isinstance(forward, ReplayedForward):
                logits = warming.capture_graphs(forward, ids, decodes=setup.steps > 0)
            else:
                logits = _Blank(self.model, decoding.config, inputs, sampling=False).step(ids[:1])
        if logits is not None and request.plan.backend.name == "triton" and (stage := request.plan.only_stage):
            stage = replace(stage, grammar=stage.grammar and _allow_all)
            if setup.beams:
                steps = list(_later_searches(request, stage, decoding.search_for(request)[0], logits))
            else:
                steps = list(_later_draws(request, stage, logits))
            for step in steps if ids.is_cuda else ():
                request_kernels(step, Urgency.NEEDED)
            for step in steps:
                step()
        self._end()
