"""One step of greedy decoding or sampling, from logits to tokens, for rows of one length. It takes callbacks."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..ops import torch_backend
from ..ops.stage import NOTHING, Stage
from ..ops.state import Draw, Progress
from .plan import Plan
from .request import Record

ROOM = 256  # columns that ids grow by at least


class Tokens(NamedTuple):
    """Rows of stock's padded batch, with room to spare on the right."""

    ids: torch.Tensor
    logprobs: torch.Tensor | None  # by column of the ids

    def resized(self, width: int, fill: int) -> "Tokens":
        def one(values: torch.Tensor, fill: int) -> torch.Tensor:
            more = width - values.shape[1]
            return torch.nn.functional.pad(values, (0, more), value=fill).contiguous() if more else values

        return Tokens(one(self.ids, fill), None if self.logprobs is None else one(self.logprobs, 0))

    def rows(self, index: slice | torch.Tensor) -> "Tokens":
        return Tokens(self.ids[index], None if self.logprobs is None else self.logprobs[index])


class Ends(NamedTuple):
    """How rows end, and what is written for them from then on."""

    ids: torch.Tensor | None = None  # (1, end ids)
    pad: int | None = None
    pads_finished: bool = False  # Stock pads a finished row only if the call has an end id. Otherwise it runs on.
    has_limits: bool = False  # whether rows reach a length limit at different steps


class _AsGiven(torch_backend.Scoring):
    """Leaves scores in the dtype that a processor returned. Stock draws in that dtype, with other noise."""

    def unscaled(self, logits: torch.Tensor) -> torch.Tensor:
        return logits


def draw_takes(draw: Draw, stage: Stage) -> bool:
    """Whether a stage can run inside the draw. Filters can move an argmax among ties, and finite fills count."""
    return not stage.filters or (draw.greedy is not True and stage.filter_value == -math.inf)


def logprobs_of(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    if len(logits) != len(tokens):
        raise ValueError('`output_logprobs=True` needs one row of logits per sequence. This model takes "processed".')
    columns = tokens.clamp(0, logits.shape[1] - 1)[:, None]
    return logits.log_softmax(-1, dtype=torch.float32).gather(1, columns)[:, 0]


class TokenStep:
    """Appends the next token of each row to `ids`. It never waits for the device."""

    def __init__(
        self,
        plan: Plan,
        tokens: Tokens,
        length: int,
        draw: Draw,
        record: Record,
        ends: Ends,
        *,
        writes_scores: bool = False,
    ) -> None:
        """It writes into `tokens` only past their `length`. If they have no room, it works on a copy."""
        self.plan, self.draw, self.record, self._writes_scores = plan, draw, record, writes_scores
        self.tokens, self.steps, self._fill = tokens, 0, ends.pad or 0
        self._set_length(length)
        self.flags = self.ids.new_zeros(3, len(self.ids), dtype=torch.bool)
        self.finished, failed, self.at_limit = self.flags
        self._progress = Progress(
            skip=self.at_limit if ends.has_limits else None,
            finished=self.finished if ends.pads_finished else None,
            failed=failed,
            end_ids=ends.ids,
            pad=ends.pad if ends.pads_finished or ends.has_limits else None,
        )
        self.sampler: Any = None
        self._runs_on = ends.has_limits and bool(plan.callbacks)

    def _takes(self, stage: Stage) -> bool:
        return not self._writes_scores and draw_takes(self.draw, stage)

    def _set_length(self, length: int) -> None:
        """Of `ids`, with room for one more."""
        if length == self.tokens.ids.shape[1]:
            self.tokens = self.tokens.resized(length + max(self.steps, ROOM), self._fill)
        self.ids = self.tokens.ids.narrow(1, 0, length)

    def _run_on(self, scores: torch.Tensor) -> None:
        """Shows callbacks their best token for a row that is past its own limit, in place of its padding.

        A grammar's processor cannot know of that limit, and would reject the padding.
        """
        lent, finished = self.plan.lent, self._progress.finished
        is_cut = self.at_limit if finished is None else self.at_limit & ~finished
        before = torch.full_like(self.ids, -1) if lent.overlay is None else lent.overlay
        lent.overlay = torch.cat([before, scores.argmax(1).where(is_cut, -1)[:, None]], 1)

    def _scores(self, logits: torch.Tensor, rows: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """The scores so far, and the bound stage that the draw is to finish. `rows` include unconditional ones."""
        scores, record = logits, self.record
        if record.logits is not None:
            scores = logits.to(torch.float32, copy=True)
            record.logits += (scores,)
        if self.plan.guidance is not None:
            scores = self.plan.guidance(self.ids, rows, self.plan.backend)
        scores, scoring = self.plan.run(scores, self.ids, self._takes, owned=scores is not logits)
        if record.scores is not None:
            record.scores += (logits.to(torch.float32, copy=True) if scores is logits else scores,)
        return scores, scoring

    def __call__(
        self, logits: torch.Tensor, observe: Callable[..., None] | None = None, prompts: torch.Tensor | None = None
    ) -> torch.Tensor:
        """`observe` is shown the logits and the scores so far. `prompts` are the caller's, in a call's first step."""
        length = self.ids.shape[1]
        if not self.steps:
            self.plan.fit(logits, self.ids)
        self.plan.keep_edits(self.ids)
        before = self.ids.clone() if prompts is not None and self.plan.callbacks else None
        rows, guidance = logits, self.plan.guidance
        logits = logits if guidance is None else guidance.own_logits(self.ids, logits)
        scores, scoring = self._scores(logits, rows)
        if prompts is not None and before is not None:  # which in stock are the ids that a processor may write into
            self.ids.copy_(self.ids.where(prompts == before, prompts))
            self.plan.forget()
        if self._runs_on:
            self._run_on(scores)
        if observe is not None:
            observe(logits, scores)

        # Raw log-probs come out of the draw only when it reads the model's own logits.
        apart = self.draw.logprobs == "raw" and scores is not logits
        sampler: Any = self.plan.backend.ops.Sampler
        if scores is not logits and scores.dtype != torch.float32:
            sampler, scoring = torch_backend.Sampler, _AsGiven(NOTHING, scoring.rows, scoring.vocab, scoring.device)
        if self.sampler is None or self.sampler.scoring is not scoring:
            self.sampler = sampler(scoring, replace(self.draw, logprobs=None) if apart else self.draw, self._progress)
        tokens = self.tokens.ids.select(1, length)
        logprobs = None if self.tokens.logprobs is None else self.tokens.logprobs.select(1, length)
        unmasked = logprobs is not None and (apart or self._progress.finished is None)
        ended = self.finished | self.at_limit if unmasked else None
        self.sampler(scores, self.ids, self.steps, tokens, None if apart else logprobs)
        if logprobs is not None and ended is not None:
            if apart:
                logprobs.copy_(logprobs_of(logits, tokens))
            logprobs.masked_fill_(ended, 0.0)
        self.steps += 1
        self._set_length(length + 1)
        return tokens
