"""From the arguments of stock's loops to the engine's, and from its result to stock's output."""

from typing import Any

import numpy as np
import torch
import transformers as hf

from ..beams.state import Limits, SearchState
from ..engine import sharing
from ..engine.beam_search import BeamCall
from ..engine.hypotheses import Hypotheses
from ..engine.plan import Plan
from ..engine.request import Record, Request
from ..engine.sampling import SamplingCall
from ..engine.speculation import Speculation
from ..engine.stopping import Stopping, whole_length
from ..engine.top_logprobs import TopFinder
from ..fallbacks import Code, Fallback
from ..hf import as_shipped, cache_api, loops
from ..model.details import asks_of
from ..model.inspection import has_hooks
from ..ops.devices import to_device
from ..ops.scoring import seed_streams
from ..ops.state import Draw
from ..processors.twins import label_of
from ..runner.eager import Forward
from ..runner.visibility import Visibility
from .keywords import Keywords
from .outputs import build_output

# They only print or queue text, so they can be fed while the next forward runs.
_PLAIN_STREAMERS = (hf.TextStreamer, hf.TextIteratorStreamer, hf.AsyncTextIteratorStreamer)
_ROWWISE = "`rowwise` lets them leave, if it treats each row on its own"


def _is_plain(streamer: Any) -> bool:
    return streamer is None or as_shipped.is_as_shipped(streamer, *_PLAIN_STREAMERS)


def _draw(keywords: Keywords, do_sample: bool, rows: int, device: torch.device, *, is_constrained: bool) -> Draw:
    """For `rows` draws a step, shared out evenly among the prompts."""
    greedy: bool | torch.Tensor = not do_sample
    if keywords.greedy is not None:
        greedy = keywords.greedy.repeat_interleave(rows // len(keywords.greedy))
    seed, generator, seeds = keywords.seed, None, None
    if isinstance(seed, torch.Tensor):
        seeds = to_device(seed_streams(seed, rows, device), device, torch.int64).contiguous()
    elif seed is not None:
        generator = torch.Generator(device).manual_seed(seed)
    return Draw(greedy, generator, seeds, logprobs=keywords.output_logprobs, needs_a_score=is_constrained)


class Decoding:
    """One call on the fused loop."""

    most_calls = 1

    def __init__(self, config: Any, keywords: Keywords, *, searches: bool, cache_was_passed: bool) -> None:
        self.config, self._keywords = config, keywords
        self.searches, self.cache_was_passed = searches, cache_was_passed
        self.cache_is_returned = bool(config.return_dict_in_generate) and keywords.return_cache

    def _who_sees_ended_rows(self, plan: Plan, record: Record) -> tuple[Fallback, ...]:
        processors = ", ".join(dict.fromkeys(map(label_of, plan.callbacks)))
        causes = {
            Fallback(Code.CALLBACK, f"{processors} sees their scores", _ROWWISE): plan.callbacks,
            Fallback(Code.CALLBACK, "`guidance_scale` gives each an unconditional row"): plan.guidance,
            Fallback(Code.OUTPUTS, "`output_scores` returns their scores"): record.scores is not None,
            Fallback(Code.OUTPUTS, "`output_logits` returns their logits"): record.logits is not None,
            Fallback(Code.OUTPUTS, "their hidden states or attentions are returned"): bool(asks_of(self.config, {})),
            Fallback(Code.CACHE, "the cache that was passed in takes their keys and values"): self.cache_was_passed,
            Fallback(Code.OUTPUTS, "the output holds their cache", "pass `return_cache=False`"): self.cache_is_returned,
        }
        return tuple(cause for cause, holds in causes.items() if holds)

    def request(
        self, model: Any, plan: Plan, ids: torch.Tensor, criteria: Any, streamer: Any, passed: list[Any]
    ) -> Request:
        """`passed` are the processors and criteria that the caller holds, and that a callback could change."""
        config, keywords, pad = self.config, self._keywords, loops.special_tokens(self.config).pad
        has_end = pad is not None and any(hasattr(each, "eos_token_id") for each in criteria)
        stopping = Stopping(criteria, pads_finished=self.searches or has_end)
        if passed and (plan.callbacks or stopping.runs_other_code or not _is_plain(streamer) or has_hooks(model)):
            plan.expose(passed)
            stopping = Stopping(criteria, pads_finished=stopping.pads_finished, exposed=passed)
        as_dict, draws = config.return_dict_in_generate, len(ids) // int(config.num_beams)
        record = Record(
            () if as_dict and config.output_scores else None, () if as_dict and config.output_logits else None
        )
        limits = None
        if (given := keywords.max_new_tokens) is not None:
            limits = np.repeat(given.long().numpy(), len(ids) // len(given))
        plan.seed_coins(keywords.seed, ids)
        top = None
        if keywords.top_logprobs is not None:
            top = TopFinder(plan, keywords.top_logprobs, processed=keywords.output_logprobs == "processed")
        each_step = stopping.calls_back or not _is_plain(streamer)
        visibility = Visibility(
            self._who_sees_ended_rows(plan, record),
            each_step,
            runs_code=each_step or bool(plan.callbacks),
            holds_processors=not all(isinstance(each, hf.StoppingCriteria) for each in passed),
            cache_was_passed=self.cache_was_passed,
            cache_is_returned=self.cache_is_returned,
        )
        return Request(
            prompts=ids,
            plan=plan,
            stopping=stopping,
            draw=_draw(keywords, bool(config.do_sample), draws, ids.device, is_constrained=bool(plan.masks)),
            record=record,
            pad=pad,
            limits=limits,
            streamer=streamer,
            visibility=visibility,
            progress_bar=keywords.progress_bar,
            top=top,
            has_rowwise=any(link.is_rowwise for link in plan.links),
        )

    def search_for(self, request: Request) -> tuple[SearchState, Hypotheses]:
        config, (pad, eos) = self.config, loops.special_tokens(self.config)
        beams, most = int(config.num_beams), request.most_tokens()
        horizon: Any = max(whole_length(config.max_length) - request.prompts.shape[1], 1)
        fill = (pad or eos[0]) if eos else -1
        if request.limits is not None:
            horizon, fill = torch.from_numpy(request.limits[::beams].copy()), fill if eos else pad or 0
        end_ids = torch.tensor([request.stopping.end_ids], dtype=torch.int64, device="cpu")
        limits = Limits(int(most.max()), horizon, end_ids, len(eos or ()))
        search = SearchState(self._keywords.scorer(config), len(most) // beams, limits)
        return search, Hypotheses(int(config.num_return_sequences), fill)

    def run(self, forward: Forward, request: Request, speculation: Speculation | None) -> Any:
        call: BeamCall | SamplingCall
        if self.searches:
            call = BeamCall(request, forward, *self.search_for(request))
        else:
            call = SamplingCall(request, forward, speculation)
        try:
            result = sharing.generate(call)
        finally:
            self.most_calls = call.most_calls
        if self.searches and not self.config.output_scores:
            result.beams["sequences_scores"] = None
        if not self.config.return_dict_in_generate and result.logprobs is None and result.top is None:
            return result.sequences
        cache = cache_api.returned_cache(forward.cache, forward.inputs) if self.cache_is_returned else None
        return build_output(forward, result, request.record, cache)
