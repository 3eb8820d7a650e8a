"""One step of greedy decoding or sampling, for rows that each have their own length on the device.

Such are the rows of different calls, rows that started late, and rows with drafts. A row's drafts stand in its ids,
past its length, where the draw overwrites them. Nothing here waits for the device.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from ..ops.devices import upload
from ..ops.drafts import Drawn, LazyWindow, Running, Span
from ..ops.stage import Stage
from ..ops.state import Draw, Progress
from .request import Request
from .rows import stage_for
from .token_step import Tokens, draw_takes, logprobs_of

Array = TypeVar("Array", np.ndarray, torch.Tensor)


def stage_for_all_drafts(request: Request) -> Stage | None:
    """The plan, unless each of a step's tokens needs the history that the ones before it leave."""
    stage = request.plan.only_stage
    return stage if stage and not stage.reads_ids and not request.top and draw_takes(request.draw, stage) else None


def unpack(state: Array) -> tuple[Array, Array]:
    """Each row's length, limit and drafts in this step, and then its flags. They are one buffer, for one transfer."""
    rows = len(state) // 4
    flags = state[3 * rows :].view(bool) if isinstance(state, np.ndarray) else state[3 * rows :].view(torch.bool)
    return state[: 3 * rows].reshape(3, rows), flags[: 3 * rows].reshape(3, rows)


class RaggedStep:
    def __init__(
        self,
        request: Request,
        rows: np.ndarray,
        tokens: Tokens,
        end_ids: torch.Tensor | None,
        draw_at: Callable[[torch.Tensor], Draw],
    ) -> None:
        """For these rows of the request. `draw_at` takes their lengths, of which each may have several."""
        self._request, self.rows, self.tokens, self._end_ids, self.draw_at = request, rows, tokens, end_ids, draw_at
        self.ids, self.start = tokens.ids, request.prompts.shape[1]
        self.state = self.ids.new_zeros(4 * len(rows))
        self.counts, self.flags = unpack(self.state)
        self.lengths, self._running = self.counts[0], Running(*self.counts[1:], *self.flags)
        self.finished, self._places = self._running.finished, torch.empty_like(self.lengths)
        self._outputs = self.ids[:, 0], None if tokens.logprobs is None else tokens.logprobs[:, 0]
        # Each keeps its lengths alive, since their address is in its key.
        self._sources: dict[tuple[Any, ...], tuple[LazyWindow, torch.Tensor]] = {}
        self._draws: dict[int, Callable[[torch.Tensor], None]] = {}  # by width
        self.sampler: Any = None
        self.last = 2**31  # the furthest step that the model may be given
        request.plan.select(rows, self.ids.device, self.lengths)

    def window(self, lengths: torch.Tensor, back: int, width: int, running: Running | None = None) -> LazyWindow:
        """Equal calls return the same object, so its window is valid only until it is written again."""
        key = (lengths.data_ptr(), back, width, self.last, running is None)
        if key not in self._sources:
            span, drafts = Span(self.start, back, width, self.last), self._request.plan.backend.ops.drafts
            self._sources[key] = drafts.lay_out(self.ids, lengths, span, running), lengths
        return self._sources[key][0]

    def window_at(self, steps: np.ndarray, width: int) -> LazyWindow:
        """Of the ids that each row already has, from these generated ones on."""
        return self.window(self._places.copy_(upload(self.start + steps, self.ids.device)), 0, width)

    def open(self, width: int) -> LazyWindow:
        """Each row's newest token and its drafts. It must be written before the draw."""
        source = self.window(self.lengths, 1, width, self._running)
        self._opened = source.window
        return source

    def open_plainly(self) -> torch.Tensor:
        """For a decode step. Returns each row's newest token."""
        self.open(1).write(None)
        return self._opened.tokens[:, 0]

    def write_drafts(self, drafts: torch.Tensor) -> None:
        """(row, token), over those that are there. -1 is no draft, and a lower one leaves its place as it is."""
        columns = self.lengths[:, None] + torch.arange(drafts.shape[1], device=drafts.device)
        self.ids.scatter_(1, columns, drafts.where(drafts >= -1, self.ids.gather(1, columns)))

    def _bind_at_once(self, stage: Stage, width: int, vocab: int) -> Callable[[torch.Tensor], None]:
        """Draws all of a step's tokens as rows of their own."""
        ops, lengths, rows = self._request.plan.backend.ops, self._opened.lengths.view(-1), self.rows.repeat(width)
        stage = stage_for(stage, rows, len(self._request.prompts))
        scoring = ops.Scoring(stage, len(rows), vocab, lengths.device, lengths=lengths)
        sampler, own = ops.Sampler(scoring, self.draw_at(lengths), Progress()), Drawn(*self.tokens)
        drawn = Drawn._make(each if each is None else each.new_empty(len(rows), each.shape[1]) for each in own)
        accept = ops.drafts.accept(own, self.lengths, self._running, drawn, self._opened, self._end_ids)
        fixed: Any = (drawn.ids, -self.start, *(each if each is None else each[:, 0] for each in drawn))

        def draw(logits: torch.Tensor) -> None:
            sampler(logits.flatten(0, 1), *fixed)
            accept()

        return draw

    def _takes(self, stage: Stage) -> bool:
        return not self._request.writes_scores and draw_takes(self._request.draw, stage)

    def _draw(self, logits: torch.Tensor, step: int, observe: Callable[..., None] | None) -> None:
        """One token for each row that has met no wrong draft in this step."""
        plan, draw, (tokens, logprobs) = self._request.plan, self._request.draw, self._outputs
        scores, scoring = plan.run(logits, self.ids, self._takes, owned=False)
        if observe is not None:  # A row that draws nothing now writes this step again when it does.
            observe(logits, scores)
        apart = draw.logprobs == "raw" and scores is not logits
        if self.sampler is None or self.sampler.scoring is not scoring:
            if plan.unfused:
                raise RuntimeError(f"{plan.names(fused=False)[0]} was changed while rows stood at different steps.")
            (limits, _, finished, failed, skip), own = self._running, self.draw_at(self.lengths)
            progress = Progress(skip, finished, failed, self.lengths, limits, end_ids=self._end_ids)
            self.sampler = plan.backend.ops.Sampler(scoring, replace(own, logprobs=None) if apart else own, progress)
        columns = self.lengths[:, None].clone() if apart else None
        self.sampler(scores, self.ids, step, tokens, None if apart else logprobs)
        if columns is not None and self.tokens.logprobs is not None:
            self.tokens.logprobs.scatter_(1, columns, logprobs_of(logits, self.ids.gather(1, columns)[:, 0])[:, None])

    def __call__(self, logits: torch.Tensor, step: int, observe: Callable[..., None] | None) -> None:
        """From (row, token, id). The noise is that of `draw_at`, `step` steps on."""
        _, width, vocab = logits.shape
        if width > 1 and width not in self._draws and (stage := stage_for_all_drafts(self._request)) is not None:
            self._draws[width] = self._bind_at_once(stage, width, vocab)
        if width in self._draws:
            return self._draws[width](logits)
        for place in range(width):
            for masks in self._request.plan.masks:
                masks.place = place
            self._draw(logits.select(1, place), step, observe)
