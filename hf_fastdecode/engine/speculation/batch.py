"""The call's sequences on the device, each with a length of its own, and the *group* of them that draws.

The ids are stock's rectangle with room to spare. Nothing here waits for the device.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from ...ops.devices import id_tensor, upload
from ...ops.drafts import WIDEST, Bound, Drawn, Running, Span, Window
from ...ops.noise import Placement
from ...ops.scoring import last_ids
from ...ops.stage import Stage
from ...ops.state import Draw, Progress
from ..readback import Readback
from ..request import Request, Result
from ..rows import stage_for
from ..token_step import draw_takes, logprobs_of

Array = TypeVar("Array", np.ndarray, torch.Tensor)
_SPARE = 3 * WIDEST  # columns past the longest row that the host knows of


class _Rows(NamedTuple):
    """Tensors whose last dimension but one is the row."""

    ids: torch.Tensor
    logprobs: torch.Tensor  # by column of the ids, if they are asked for
    counts: torch.Tensor  # (3, row, 1): length, limit, and drafts so far
    flags: torch.Tensor  # (3, row, 1): finished, failed, and whether it draws no more in this step


def stage_for_all_drafts(request: Request) -> Stage | None:
    """The plan, unless each of a step's tokens needs the history that the ones before it leave."""
    stage = request.plan.only_stage
    return stage if stage and not stage.reads_ids and not request.top and draw_takes(request.draw, stage) else None


def unpack(state: Array) -> tuple[Array, Array]:
    """The counts and the flags, which lie in one buffer so that the host reads them in one copy."""
    rows = len(state) // 4
    flags = state[3 * rows :].view(bool) if isinstance(state, np.ndarray) else state[3 * rows :].view(torch.bool)
    return state[: 3 * rows].reshape(3, rows, 1), flags[: 3 * rows].reshape(3, rows, 1)


class Report(NamedTuple):
    """Of one step's draws, on its way to the host."""

    rows: np.ndarray
    width: int
    state: Readback  # for `unpack`
    stops: Readback | None  # (row, token): whether a stop string ends there
    tokens: Readback | None  # for a streamer: the generated ones from `first_token` on
    first_token: int


class PacedBatch:
    def __init__(self, request: Request) -> None:
        self._request, prompts = request, request.prompts
        total, self.start = prompts.shape
        # These three are for each row of the call, as far as the host has heard. The loop keeps them up to date.
        self.steps, self.limits = np.zeros(total, np.int64), request.most_tokens()
        self.idle = np.zeros(total, bool)
        self.last = int(self.limits.max()) - 2  # the furthest step that plain decoding would feed to the model

        counts = np.stack([self.steps + self.start, np.minimum(self.limits, 2**62) + self.start, self.steps])
        logprobs = prompts.new_zeros(total, self.start if request.draw.logprobs else 0, dtype=torch.float32)
        flags = prompts.new_zeros(3, total, 1, dtype=torch.bool)
        self._all = self._group = _Rows(prompts.long(), logprobs, upload(counts[..., None], prompts.device), flags)
        self._top = request.top_table()
        self.rows = np.zeros(0, np.int64)
        ends = request.stopping.end_ids
        self._end_ids = id_tensor([ends], prompts.device) if ends else None
        self._claims: dict[int, Any] = {}
        self._sampler: Any = None

    def _put_away(self) -> None:
        for whole, part in zip(self._all, self._group, strict=True):
            if part is not whole:
                whole.index_copy_(-2, self._indices, part)

    def regroup(self, rows: np.ndarray) -> None:
        """Call it before each step. It also makes room in the ids."""
        longest = int(self.steps.max())
        missing = self.start + longest + _SPARE - self._all.ids.shape[1]
        if missing <= 0 and (rows is self.rows or np.array_equal(rows, self.rows)):
            return
        self._put_away()
        if missing > 0:
            more, pad = (0, max(missing, longest, 256)), torch.nn.functional.pad
            logprobs = pad(self._all.logprobs, more) if self._request.draw.logprobs else self._all.logprobs
            self._all = self._all._replace(ids=pad(self._all.ids, more, value=-1).contiguous(), logprobs=logprobs)
        device = self._all.ids.device
        self.rows, self._indices, self._state = rows, upload(rows, device), self._all.ids.new_empty(4 * len(rows))
        is_whole, state = np.array_equal(rows, np.arange(len(self.steps))), unpack(self._state)
        for whole, part in zip(self._all[2:], state, strict=True):
            torch.index_select(whole, 1, self._indices, out=part)
        self._group = _Rows._make([*(each if is_whole else each[self._indices] for each in self._all[:2]), *state])
        self._windows: dict[tuple[Any, ...], tuple[Window, Bound]] = {}
        self._draws: dict[int, Callable[[torch.Tensor], None]] = {}  # by width
        if self._top is not None:
            self._top.make_room(self._all.ids.shape[1] - self.start)
        self.ids, (self.lengths, limits, drafted) = self._group.ids, self._group.counts[..., 0]
        self._places = torch.empty_like(self.lengths)
        self._running = Running(limits, drafted, *self._group.flags[..., 0])
        self._outputs = self.ids[:, 0], self._group.logprobs[:, 0] if self._request.draw.logprobs else None
        self._request.plan.select(rows, 0 * rows, device, self.lengths)

    def draw_at(self, lengths: torch.Tensor) -> Draw:
        """For the group at these lengths, of which each row may have several, and `-start` as the step."""
        width = len(lengths) // len(self.rows)
        placement = Placement(len(self.steps), self.rows.repeat(width), lengths, self.idle, self._claims)
        return self._request.draw_for(placement, upload(placement.rows, lengths.device) if width > 1 else self._indices)

    def window(self, lengths: torch.Tensor, back: int, width: int, running: Running | None = None) -> Window:
        """It is valid until the next of its kind. `lengths` must be a tensor that lives as long as the group."""
        key = (id(lengths), Span(self.start, back, width, self.last), running is None)
        if key not in self._windows:
            out, drafts = Window.empty(self.ids, width), self._request.plan.backend.ops.drafts
            self._windows[key] = out, drafts.lay_out(self.ids, lengths, key[1], running, out)
        out, lay_out = self._windows[key]
        lay_out()
        return out

    def window_at(self, steps: np.ndarray, width: int) -> Window:
        """Of the ids that each row already has, from these generated ones on."""
        return self.window(self._places.copy_(upload(self.start + steps, self.ids.device)), 0, width)

    def open_step(self, width: int) -> Window:
        """Each row's newest token and its drafts."""
        self._opened = self.window(self.lengths, 1, width, self._running)
        return self._opened

    def _bind_at_once(self, stage: Stage, width: int, vocab: int) -> Callable[[torch.Tensor], None]:
        """Draws all of a step's tokens as rows of their own."""
        ops, lengths, rows = self._request.plan.backend.ops, self._opened.lengths.view(-1), self.rows.repeat(width)
        stage = stage_for(stage, rows, 0 * rows, len(self.steps))
        scoring = ops.Scoring(stage, len(rows), vocab, lengths.device, lengths=lengths)
        sampler = ops.Sampler(scoring, self.draw_at(lengths), Progress())
        own = Drawn(self.ids, self._group.logprobs if self._request.draw.logprobs else None)
        drawn = Drawn._make(each if each is None else each.new_empty(len(rows), each.shape[1]) for each in own)
        accept = ops.drafts.accept(own, self.lengths, self._running, drawn, self._opened, self._end_ids)
        fixed: Any = (drawn.ids, -self.start, *(each if each is None else each[:, 0] for each in drawn))

        def draw(logits: torch.Tensor) -> None:
            sampler(logits.flatten(0, 1), *fixed)
            accept()

        return draw

    def _draw_all(self, logits: torch.Tensor) -> None:
        _, width, vocab = logits.shape
        if width not in self._draws:
            if width == 1 or (stage := stage_for_all_drafts(self._request)) is None:
                for each in logits.unbind(1):
                    self._draw(each)
                return
            self._draws[width] = self._bind_at_once(stage, width, vocab)
        self._draws[width](logits)

    def _takes(self, stage: Stage) -> bool:
        return not self._request.writes_scores and draw_takes(self._request.draw, stage)

    def _draw(self, logits: torch.Tensor) -> None:
        """One token for each row that has met no wrong draft in this step."""
        plan, draw, (tokens, logprobs) = self._request.plan, self._request.draw, self._outputs
        scores, scoring = plan.run(logits, self.ids, self._takes, owned=False)
        if self._top is not None:  # A row that draws nothing now writes this step again when it does.
            self._top.note(logits, scores, (self._indices, self.lengths - self.start), self._running.finished)
        apart = draw.logprobs == "raw" and scores is not logits
        if self._sampler is None or self._sampler.scoring is not scoring:
            (limits, _, finished, failed, skip), own = self._running, self.draw_at(self.lengths)
            progress = Progress(skip, finished, failed, self.lengths, limits, end_ids=self._end_ids)
            self._sampler = plan.backend.ops.Sampler(scoring, replace(own, logprobs=None) if apart else own, progress)
        columns = self.lengths[:, None].clone() if apart else None
        self._sampler(scores, self.ids, -self.start, tokens, None if apart else logprobs)
        if columns is not None:
            self._group.logprobs.scatter_(1, columns, logprobs_of(logits, self.ids.gather(1, columns)[:, 0])[:, None])

    def draw(self, logits: torch.Tensor) -> Report:
        """From (row, token, id), for the step that is open."""
        stopping, width, stops, tokens = self._request.stopping, logits.shape[1], None, None
        ends = self.lengths[:, None] + torch.arange(1, width + 1, device=logits.device) if stopping.others else None
        self._draw_all(logits)
        if ends is not None:
            endings = last_ids(self.ids, ends, stopping.longest_string).flatten(0, 1)
            stops = Readback(stopping.check_strings(endings).view(-1, width))
        first = int(self.steps[self.rows[0]])
        if self._request.streamer is not None:
            tokens = Readback(self.ids.narrow(1, self.start + first, 2 * WIDEST))
        return Report(self.rows, width, Readback(self._state), stops, tokens, first)

    def halt(self, rows: np.ndarray) -> None:
        """Takes rows back to their `steps` for good. The device may have drawn on, since only the host knew."""
        places = np.flatnonzero(np.isin(self.rows, rows))
        both = upload(np.stack([places, self.start + self.steps[self.rows[places]]]), self.ids.device)
        self._group.counts[:2, both[0], 0] = both[1]

    def generated(self, row: int) -> bytes:
        """The tokens of a row that is not in the group. It waits for the device if there are any."""
        if not (steps := self.steps[row]):
            return b""
        self._put_away()
        return self._all.ids[row, self.start : self.start + steps].cpu().numpy().tobytes()

    def give_back(self) -> None:
        """The noise that was claimed for steps which the call has not made."""
        if self._sampler is not None:
            self._sampler.give_back(int(self.steps.max()))

    def finish(self, scored: np.ndarray) -> Result:
        """Makes all rows the group, and pads each after its `steps`. Log-probs are 0 after a row's `scored` ones."""
        self.regroup(np.arange(len(self.steps)))
        device, steps = self.ids.device, int(self.steps.max())
        generated = np.s_[:, self.start : self.start + steps]
        is_past = torch.arange(steps, device=device) >= upload(np.stack([self.steps, scored])[..., None], device)
        self.ids[generated].masked_fill_(is_past[0], self._request.pad or 0)
        logprobs = self._all.logprobs[generated].masked_fill(is_past[1], 0.0) if self._request.draw.logprobs else None
        top = None if self._top is None else self._top.first(steps).blanked(is_past[1], self._request.pad)
        return Result(self.ids[:, : self.start + steps].clone(memory_format=torch.contiguous_format), logprobs, {}, top)
