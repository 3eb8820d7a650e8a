"""Greedy decoding and sampling."""

import contextlib
import math
from dataclasses import replace
from typing import Any

import torch

from .. import compat
from ..ops import torch_backend
from ..ops.devices import id_tensor
from ..ops.stage import NOTHING, Stage
from ..ops.state import Draw, Progress
from .forward import Forward
from .keywords import Keywords
from .lookout import Lookout
from .outputs import Outputs
from .plan import Plan
from .randomness import Rewinder, check_sampled, make_draw
from .stopping import Stopping


class _AsGiven(torch_backend.Scoring):
    """Leaves scores in the dtype that a processor returned. Stock draws in that dtype, with other noise."""

    def unscaled(self, logits: torch.Tensor) -> torch.Tensor:
        return logits


class TokenStep:
    """From logits to the next token of each row, which it appends to `ids`. It never waits for the device."""

    def __init__(
        self, plan: Plan, prompt: torch.Tensor, draw: Draw, outputs: Outputs, end_ids: list[int], pad: int | None
    ) -> None:
        """With a `pad`, rows finish on `end_ids` and are padded from then on. Without one, they all keep going."""
        self.plan, self.draw, self.outputs = plan, draw, outputs
        self.ids, self.steps = prompt, 0
        self._buffer = prompt.long()
        self._logprobs = prompt.new_empty(len(prompt), 0, dtype=torch.float32)
        self.flags = prompt.new_zeros(2, len(prompt), dtype=torch.bool)
        self.finished, failed = self.flags
        self._progress = Progress(failed=failed)
        if pad is not None:
            ends = id_tensor([end_ids], prompt.device) if end_ids else None
            self._progress = Progress(finished=self.finished, failed=failed, end_ids=ends, pad=pad)
        self._sampler: Any = None

    @property
    def logprobs(self) -> torch.Tensor | None:
        return self._logprobs[:, : self.steps].contiguous() if self.draw.logprobs else None

    def _takes(self, stage: Stage) -> bool:
        """Whether a stage can run inside the draw. Filters can move an argmax among ties, and finite fills count."""
        drawable = self.draw.greedy is not True and stage.filter_value == -math.inf
        return self.outputs.scores is None and (drawable or not stage.filters)

    def _make_room(self) -> None:
        more = (0, max(self.steps, 256))
        self._buffer = torch.nn.functional.pad(self._buffer, more).contiguous()
        self.ids = self._buffer.narrow(1, 0, self.ids.shape[1])
        if self.draw.logprobs:
            self._logprobs = torch.nn.functional.pad(self._logprobs, more)

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        length, outputs = self.ids.shape[1], self.outputs
        if not self.steps:
            self.plan.fit(logits, self.ids)
        if length == self._buffer.shape[1]:
            self._make_room()
        scores = logits
        if outputs.logits is not None:
            scores = logits.to(torch.float32, copy=True)
            outputs.logits += (scores,)
        scores, scoring = self.plan.run(scores, self.ids, self._takes, owned=scores is not logits)
        if outputs.scores is not None:
            outputs.scores += (logits.to(torch.float32, copy=True) if scores is logits else scores,)

        # Raw log-probs come out of the draw only when it reads the model's own logits.
        apart = self.draw.logprobs == "raw" and scores is not logits
        ops = self.plan.backend.ops
        if scores is not logits and scores.dtype != torch.float32:
            ops, scoring = torch_backend, _AsGiven(NOTHING, scoring.rows, scoring.vocab, scoring.device)
        if self._sampler is None or self._sampler.scoring is not scoring:
            draw = replace(self.draw, logprobs=None) if apart else self.draw
            self._sampler = ops.Sampler(scoring, draw, self._progress)
        tokens = self._buffer.select(1, length)
        logprobs = self._logprobs.select(1, self.steps) if self.draw.logprobs else None
        ended = self.finished.clone() if logprobs is not None and (apart or self._progress.finished is None) else None
        self._sampler(scores, self.ids, self.steps, tokens, None if apart else logprobs)
        if logprobs is not None and ended is not None:
            if apart:
                logprobs.copy_(_logprobs_of(logits, tokens))
            logprobs.masked_fill_(ended, 0.0)
        self.ids, self.steps = self._buffer.narrow(1, 0, length + 1), self.steps + 1
        return tokens

    def undo(self, steps: int) -> None:
        self.ids, self.steps = self.ids[:, : self.ids.shape[1] - steps], self.steps - steps
        self.outputs.undo(steps)


def _all_finished(flags: list[list[bool]], step: int) -> bool:
    finished, failed = flags
    check_sampled(failed, step)
    return all(finished)


def _logprobs_of(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    if len(logits) != len(tokens):
        raise ValueError('`output_logprobs=True` needs one row of logits per sequence. This model takes "processed".')
    columns = tokens.clamp(0, logits.shape[1] - 1)[:, None]
    return logits.log_softmax(-1, dtype=torch.float32).gather(1, columns)[:, 0]


def sample(
    forward: Forward, plan: Plan, prompt: torch.Tensor, criteria: Any, config: Any, keywords: Keywords, streamer: Any
) -> Any:
    pad = compat.special_tokens(config).pad if any(hasattr(each, "eos_token_id") for each in criteria) else None
    stopping, outputs = Stopping(criteria, fuse_eos=pad is not None), Outputs(config)
    draw = make_draw(keywords, bool(config.do_sample), len(prompt), prompt.device)
    step = TokenStep(plan, prompt, draw, outputs, stopping.end_ids, pad)

    lookout, rewinder = Lookout(_all_finished), Rewinder(draw, prompt.device)
    calls_back = stopping.calls_back
    streams_first = streamer is not None and calls_back and compat.streams_before_stopping()

    logits: Any = forward.prefill(prompt)
    with compat.sampling_mode(forward.model):
        ahead = False
        while True:
            with rewinder.noting() if ahead else contextlib.nullcontext():
                tokens = step(logits)
            del logits
            if streamer is not None:
                tokens = tokens.to("cpu", copy=True, memory_format=torch.contiguous_format)
            if calls_back:
                check_sampled(step.flags[1].tolist(), step.steps - 1)
                if streams_first:
                    streamer.put(tokens)
                step.finished |= plan.call_back(stopping.others, step.ids, outputs.scores)
            elif stopping.others:
                step.finished |= stopping.others(step.ids.clamp(min=0), None)  # a failed draw is -1
            lookout.post(step.flags)
            last = stopping.at_limit(step.ids)
            # A forward that nobody sees need not wait for the flags. The step after it must, if a processor sees that.
            unseen = streamer is None and not calls_back and not last and forward.can_undo()
            ahead, queued = unseen and not plan.unfused, unseen and bool(plan.unfused)
            logits = forward.step(step.ids) if queued else None
            done = lookout.sees_end(now=not ahead)
            if streamer is not None and not streams_first:
                streamer.put(tokens)
            if done or last:
                break
            logits = logits if queued else forward.step(step.ids)
    forward.finish(lookout.overrun + queued)
    step.undo(lookout.overrun)
    rewinder.undo(lookout.overrun)
    if streamer is not None:
        streamer.end()
    return outputs.build(forward, step.ids.clone(memory_format=torch.contiguous_format), step.logprobs)
