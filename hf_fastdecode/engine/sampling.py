"""A call that decodes greedily or samples, with or without drafts. It keeps stock's padded batch."""

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from ..ops.devices import id_tensor, upload
from ..ops.noise import Placement
from ..ops.state import Draw
from ..runner.eager import Forward
from . import rows as stages
from .call import ActiveCall, Group, Part
from .request import Request, Result
from .sampling_group import SPARE, SamplingGroup
from .speculation import Speculation
from .token_step import Ends, Tokens
from .top_logprobs import TopTable


def _can_start_late(request: Request, forward: Forward) -> bool:
    """Whether nobody can tell if some rows do."""
    stopping, seen = request.stopping, request.visibility
    if (
        not forward.can_queue_rows
        or seen.ended_rows
        or seen.runs_code
        or request.has_rowwise
        or (stopping.others and not stopping.pads_finished)
    ):
        return False
    return len(request.prompts) == 1 or request.noise_can_wait(forward.vocab)


class SamplingCall(ActiveCall):
    group: SamplingGroup | None

    def __init__(self, request: Request, forward: Forward, speculation: Speculation | None) -> None:
        prompts, stopping = request.prompts, request.stopping
        super().__init__(request, forward, 1 if _can_start_late(request, forward) else len(prompts))
        self.speculation, self.has_drafts = speculation, speculation is not None
        self.can_share &= not self.has_drafts
        self.start, self.fill = prompts.shape[1], -1 if self.has_drafts else request.pad or 0
        logprobs = torch.zeros_like(prompts, dtype=torch.float32) if request.draw.logprobs else None
        self.tokens = Tokens(prompts.long(), logprobs)
        self.top = None if request.top is None else TopTable(request.top, prompts, request.pad)
        end_ids = id_tensor([stopping.end_ids], prompts.device) if stopping.end_ids else None
        self.ends = Ends(end_ids, request.pad, stopping.pads_finished, has_limits=request.limits is not None)
        self.idle = np.zeros(len(prompts), bool)  # before the present draw
        self.claims: dict[int, Any] = {}  # of noise, by step
        self.streamer = None if request.visibility.each_step else request.streamer  # that is fed through the outbox
        # A callback may rewrite ids that the forward has taken, so a preempted call needs those as they were.
        self.taken: list[torch.Tensor] | None = [] if request.visibility.runs_code and forward.can_share else None
        self.sampler: Any = None  # one of those that have drawn its drafts
        self._has_had_group = False

    @property
    def can_be_preempted(self) -> bool:  # type: ignore[override]
        """Rows that are prefilled again together must have made equally many tokens. With drafts they have not."""
        is_free = not self.has_drafts or (self.unit == 1 and not self.request.visibility.ended_rows)
        return is_free or not self._has_had_group

    @functools.cached_property
    def merge_key(self) -> Hashable:
        request, stage, draw = self.request, self.request.plan.only_stage, self.request.draw
        has_own_noise = draw.greedy is not True and (
            draw.greedy is not False or draw.generator or draw.seeds is not None
        )
        stands_out = request.stopping.others or request.top or request.visibility.holds_processors
        if self.is_on_main_thread or self.unit > 1 or has_own_noise or stands_out or request.visibility.ended_rows:
            return id(self)
        if request.visibility.runs_code or stage is None or (key := stages.merge_key(stage)) is None:
            return id(self)
        return key, draw.greedy, draw.logprobs, self.ends[1:3], *request.stopping.end_ids, request.plan.backend.name

    def update(self) -> None:
        """A row that has drawn past a limit which only the host knew is taken back."""
        table, slots = self.table, self.slots
        limits = table["limit"][slots]
        table["steps"][slots] = steps = np.minimum(table["steps"][slots], limits)
        table["idle"][slots] = idle = steps == limits
        self.is_over = bool(idle.all())

    def follow_limit(self) -> None:
        """Another thread may have lowered it."""
        try:
            if self.request.stopping.is_cut_short():
                limits, furthest = self.table["limit"][self.slots], int(self.table["steps"][self.slots].max())
                self.table["limit"][self.slots] = self.request.lowered(limits, furthest)
                self.update()
        except (TypeError, ValueError) as error:  # It is no number now, which must not fail the rest of its group.
            self.fail(error)

    def noise_at(self, rows: np.ndarray, steps: np.ndarray, lengths: torch.Tensor | None = None) -> Draw:
        """For rows at these `steps`. With drafts only the device knows those, and a row may have several `lengths`."""
        if self.has_drafts and lengths is not None:
            return self.request.draw_for(
                Placement(len(self.idle), rows.repeat(len(lengths) // len(rows)), lengths, self.idle, self.claims)
            )
        return self.request.draw_for(Placement(len(self.idle), rows, steps, self.idle, self.claims))

    def store(self, rows: np.ndarray, tokens: Tokens) -> None:
        if np.array_equal(rows, np.arange(len(self.idle))):
            self.tokens = tokens
            return
        width, index = max(tokens.ids.shape[1], self.tokens.ids.shape[1]), upload(rows, tokens.ids.device)
        self.tokens = self.tokens.resized(width, self.fill)
        for whole, part in zip(self.tokens, tokens, strict=True):
            if whole is not None and part is not None:
                whole[:, : part.shape[1]].index_copy_(0, index, part)

    def load(self, rows: np.ndarray, width: int) -> Tokens:
        is_whole = np.array_equal(rows, np.arange(len(self.idle)))
        return (self.tokens if is_whole else self.tokens.rows(upload(rows, self.tokens.ids.device))).resized(
            width, self.fill
        )

    def _store_all(self) -> None:
        if self.group is not None:
            self.group.store()

    def fed(self, steps: int, rows: np.ndarray | None = None) -> list[bytes]:
        """It waits for the device."""
        self._store_all()
        ids = self.tokens.ids[:, self.start : self.start + steps]
        if self.taken is not None:
            self.taken[len(self.taken) : steps] = ids[:, len(self.taken) :].clone().unbind(1)
            ids = torch.stack(self.taken[:steps], 1) if steps else ids
        ids = ids if rows is None else ids[upload(rows, ids.device)]
        return [row.tobytes() for row in ids.clamp(0, self.forward.vocab - 1).cpu().numpy()]

    def generated(self, rows: np.ndarray) -> list[bytes]:
        steps = int(self.table["steps"][self.slots[rows]].max())
        return self.fed(steps, rows) if steps else [b""] * len(rows)

    def plan_step(self) -> tuple[int, int]:
        return (1, 1) if self.speculation is None else self.speculation.plan_step(self)

    @property
    def can_step(self) -> bool:
        """No step is queued that the drafts in flight may well make useless, or whose drafts follow from them."""
        if self.has_drafts and self.output:
            left = max((self.table["limit"] - self.table["steps"]).tolist())
            if left < self.output.width or self.request.plan.masks:
                return False
        return super().can_step

    def make_group(self, parts: list[Part], *, is_prefill: bool) -> Group:
        if self.request.visibility.runs_code:  # Callbacks see all rows.
            parts = [Part(self, np.arange(len(self.idle)))]
        old = self.group
        if old is not None and old.serves(parts) and not (is_prefill and old.is_ragged):
            return old
        for call, _ in parts:
            if call.group is not None:
                call.group.close()
        group, self._has_had_group = SamplingGroup(parts), True
        # Of a draw in flight, only its group knows the lengths of rows with drafts, and which rows need no experts.
        is_own = old is not None and len(old.calls) == len(parts) == 1 and self.forward.runner is not None
        if old is not None and is_own and self.output and (self.has_drafts or self.forward.runner.has_experts):
            group.copy_state(old.step, old.parts[0].rows)
        return group

    def deliver(self) -> None:
        streamer, self.streamer = self.streamer, None  # which gets nothing more once it has raised
        while self.outbox:
            step, token = self.outbox.popleft()
            if streamer is not None:
                if self.speculation is not None:
                    self.speculation.commit(self, step)
                streamer.put(token)
        self.streamer = streamer

    def result(self) -> Result:
        self._store_all()
        request, steps, device = self.request, int(self.rows["steps"].max()), self.tokens.ids.device
        ids, logprobs = self.tokens.resized(self.start + steps + SPARE, self.fill) if self.has_drafts else self.tokens
        generated, top = np.s_[:, self.start : self.start + steps], None if self.top is None else self.top.first(steps)
        logprobs = None if logprobs is None else logprobs[generated].contiguous()
        if self.has_drafts or logprobs is not None or top is not None:
            ends = np.stack([self.rows["steps"], np.minimum(self.rows["steps"], self.rows["stop"])])
            is_past, is_unscored = torch.arange(steps, device=device) >= upload(ends[..., None], device)
            logprobs = None if logprobs is None else logprobs.masked_fill(is_unscored, 0.0)
            top = top and top.blanked(is_unscored, request.pad)
            if self.speculation is not None:
                ids[generated].masked_fill_(is_past, request.pad or 0)
                self.speculation.finish(self, Tokens(ids, None))
        sequences = ids[:, : self.start + steps].clone(memory_format=torch.contiguous_format)
        request.stopping.warn_of_length(sequences)
        self.forward.keep_replies(self.fed, np.minimum(self.rows["steps"], self.rows["stop"]))
        self.forward.wait_for_other_ranks(sequences)
        self.forward.finish(self.fed)
        if request.streamer is not None:
            request.streamer.end()
        return Result(sequences, logprobs, {}, top)

    def close(self) -> None:
        if self.has_drafts and self.sampler is not None:  # which has claimed noise for steps that were never made
            self.sampler.give_back(int(self.rows["steps"].max()))
        super().close()
