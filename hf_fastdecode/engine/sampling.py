"""Greedy decoding and sampling, with or without drafts.

A call keeps stock's padded batch. When its running rows change, they are gathered from that into a new group. Calls
whose settings differ only in numbers are gathered into one, so that a step costs the host little more for many.
"""

import functools
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..hf import loops
from ..ops.devices import id_tensor, upload
from ..ops.drafts import WIDEST, Window
from ..ops.noise import Placement
from ..ops.scoring import last_ids
from ..ops.state import Draw
from ..runner.eager import Forward
from . import rows as stages
from .call import ActiveCall, Group, Part, StepOutput
from .plan import Plan
from .ragged_step import RaggedStep, unpack
from .readback import Readback
from .request import Request, Result
from .speculation import Speculation
from .stopping import unsampleable
from .table import NEVER
from .token_step import ROOM, Ends, Tokens, TokenStep
from .top_logprobs import TopTable

_SPARE = 3 * WIDEST  # columns past the longest row that the host knows of


def _can_start_late(request: Request, forward: Forward) -> bool:
    """Whether nobody can tell if some rows do."""
    stopping, seen = request.stopping, request.visibility
    if (
        not forward.can_queue_rows
        or seen.ended_rows
        or seen.runs_code
        or (stopping.others and not stopping.pads_finished)
    ):
        return False
    return len(request.prompts) == 1 or request.noise_can_wait(forward.vocab)


class SamplingCall(ActiveCall):
    group: "SamplingGroup | None"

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
        """No step is queued that the drafts in flight may well make useless."""
        if self.has_drafts and self.output and (self.table["limit"] - self.table["steps"]).max() < self.output.width:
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
        group = SamplingGroup(parts)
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
                if self.has_drafts:
                    self.forward.commit(step)
                streamer.put(token)
        self.streamer = streamer

    def result(self) -> Result:
        self._store_all()
        request, steps, device = self.request, int(self.rows["steps"].max()), self.tokens.ids.device
        ids, logprobs = self.tokens.resized(self.start + steps + _SPARE, self.fill) if self.has_drafts else self.tokens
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
        self.forward.finish(self.fed)
        if request.streamer is not None:
            request.streamer.end()
        return Result(sequences, logprobs, {}, top)

    def close(self) -> None:
        if self.has_drafts and self.sampler is not None:  # which has claimed noise for steps that were never made
            self.sampler.give_back(int(self.rows["steps"].max()))
        super().close()


class SamplingGroup(Group):
    calls: list[SamplingCall]  # type: ignore[assignment]
    step: TokenStep | RaggedStep

    def __init__(self, parts: list[Part]) -> None:
        super().__init__(parts)
        call, table, self._draws = self.calls[0], self.table, 0
        self._first_steps, live = table["steps"][self.slots], ~table["idle"][self.slots]
        lengths = table["start"][self.slots] + self._first_steps
        length = int(lengths.max())
        self.is_ragged = call.has_drafts or len(parts) > 1 or bool((lengths[live] != length).any())
        self._is_first = not self.is_ragged and len(live) == len(call.slots) and not self._first_steps.any()
        self._told = bytes(len(live)) if self._is_first else None  # which rows the device knows to be idle
        self._rows = parts[0].rows if len(parts) == 1 else np.arange(len(live))
        self.request = call.request if len(parts) == 1 else self._merged_request()
        self._build(length)

    def serves(self, parts: list[Part]) -> bool:
        same_calls = self.calls == [each.call for each in parts]
        return same_calls and all(np.array_equal(a.rows, b.rows) for a, b in zip(self.parts, parts, strict=True))

    def _merged_request(self) -> Request:
        """Calls that share the global generator take turns at it in no fixed order, so any fresh noise serves."""
        first, counts = self.calls[0].request, [len(each.rows) for each in self.parts]
        own = [
            stages.stage_for(stage, rows, len(call.slots)) if len(call.slots) > 1 else stage
            for call, rows in self.parts
            if (stage := call.request.plan.only_stage) is not None
        ]
        plan = Plan.of_stage(stages.merged(own, counts), sum(counts), first.plan.backend)
        draw = Draw(first.draw.greedy, logprobs=first.draw.logprobs)
        return replace(first, plan=plan, draw=draw, prompts=first.prompts.new_empty(sum(counts), 0))

    def _build(self, length: int) -> None:
        """`length` is that of the longest row."""
        call, request, width = self.calls[0], self.request, (length + _SPARE) // ROOM * ROOM + ROOM
        loaded = [each.load(part.rows, width) for each, part in zip(self.calls, self.parts, strict=True)]
        tokens = loaded[0]
        if len(loaded) > 1:
            tokens = Tokens._make(None if each[0] is None else torch.cat(each) for each in zip(*loaded, strict=True))
        noise_at = functools.partial(call.noise_at, self._rows, self._first_steps)
        if self.is_ragged:
            draw_at = noise_at if len(self.calls) == 1 else lambda lengths: request.draw
            self.step = RaggedStep(request, self._rows, tokens, call.ends.ids, draw_at)
            self.step.last = int(request.most_tokens().max()) - 2 if call.has_drafts else self.step.last
            self._tell(self.step)
        else:
            if not self._is_first:
                request.plan.select(self._rows, tokens.ids.device)
            draw = request.draw if self._is_first else noise_at()
            self.step = TokenStep(
                request.plan, tokens, length, draw, request.record, call.ends, writes_scores=request.writes_scores
            )

    @property
    def ids(self) -> torch.Tensor:  # type: ignore[override]
        return self.step.ids

    def copy_state(self, old: TokenStep | RaggedStep, rows: np.ndarray) -> None:
        """Of those of its `rows` that this group has too."""
        ours, theirs = upload(np.stack(np.intersect1d(self._rows, rows, return_indices=True)[1:]), old.ids.device)
        self.step.finished[ours] = old.finished[theirs]
        if isinstance(self.step, RaggedStep) and isinstance(old, RaggedStep):
            self.step.counts[:, ours], self.step.flags[1:, ours] = old.counts[:, theirs], old.flags[1:, theirs]

    def _tell(self, step: TokenStep | RaggedStep) -> None:
        """Gives the device what the host knows of the rows."""
        rows, state = self.table.rows[self.slots], np.zeros(4 * len(self.slots), np.int64)
        counts, flags = unpack(state)
        counts[0], counts[1] = rows["start"] + rows["steps"], rows["start"] + np.minimum(rows["limit"], 2**61)
        runs_on = self.is_ragged and not self.calls[0].ends.pads_finished
        flags[0], flags[2] = (rows["stop"] < NEVER) & (not runs_on), rows["idle"]
        told = unpack(upload(state, step.ids.device))
        step.flags.copy_(told[1])
        if isinstance(step, RaggedStep):
            step.counts[:2].copy_(told[0][:2])

    def store(self) -> None:
        first = 0
        for call, (_, rows) in zip(self.calls, self.parts, strict=True):
            call.store(
                rows,
                self.step.tokens if len(self.calls) == 1 else self.step.tokens.rows(np.s_[first : first + len(rows)]),
            )
            first += len(rows)

    def close(self) -> None:
        self.store()
        super().close()

    def inputs(self, width: int) -> torch.Tensor | Window:
        call, step = self.calls[0], self.step
        if isinstance(step, TokenStep):
            newest = step.ids.select(1, -1)
            if call.taken is not None:
                call.taken[step.ids.shape[1] - call.start - 1 :] = [newest.clone()]
            return newest
        if (longest := int((self.table["start"] + self.table["steps"])[self.slots].max())) + _SPARE > step.ids.shape[1]:
            self.store()
            self._build(longest)
            self.copy_state(step, self._rows)
            return self.inputs(width)
        if call.speculation is None:
            return step.open(1).tokens[:, 0]
        return step.open(call.speculation.draft(call, step, width))

    def ended(self) -> torch.Tensor | None:
        hidden = self.calls[0].ends.pads_finished and not self.request.visibility.ended_rows
        return self.step.finished if hidden else None

    def prepare(self) -> tuple[np.ndarray, np.ndarray]:
        table, slots = self.table, self.slots
        idle, before = table["idle"][slots], table["steps"][slots]
        if (told := idle.tobytes()) != self._told:
            self._tell(self.step)
            self._told, self.calls[0].idle[:] = told, table["idle"][self.calls[0].slots]
        table["steps"][slots] = steps = before + ~idle
        for call in self.calls:
            if call.request.stopping.is_cut_short():
                limits, furthest = table["limit"][call.slots], int(table["steps"][call.slots].max())
                table["limit"][call.slots] = call.request.lowered(limits, furthest)
                call.update()
        if ((steps >= table["limit"][slots]) & ~idle).any():
            self._update()
        return before, ~idle

    def take_back(self, prepared: tuple[np.ndarray, np.ndarray] | None) -> bool:
        """A sampler takes its memory before it draws anything."""
        if prepared is None or self.step.sampler is not None or any(vars(self.request.record).values()):
            return False
        self.table["steps"][self.slots], self._draws = prepared[0], 0
        self._update()
        return True

    def _update(self) -> None:
        for call in self.calls:
            call.update()

    def _observe(self, steps: np.ndarray, logits: torch.Tensor, scores: torch.Tensor) -> None:
        top, step = self.calls[0].top, self.step
        assert top is not None
        top.make_room(int(steps.max()) + 1 + WIDEST)
        rows, own = upload(np.stack([self._rows, steps]), logits.device)
        top.note(
            logits, scores, (rows, step.lengths - step.start if isinstance(step, RaggedStep) else own), step.finished
        )

    def draw(self, logits: torch.Tensor, prepared: tuple[np.ndarray, np.ndarray]) -> StepOutput:
        observe = None if self.calls[0].top is None else functools.partial(self._observe, prepared[0])
        self._draws += 1
        if isinstance(self.step, TokenStep):
            return self._draw_in_lockstep(self.step, logits, observe, *prepared)
        call, step, stopping, stops, tokens = self.calls[0], self.step, self.request.stopping, None, None
        logits = logits if logits.ndim == 3 else logits[:, None]
        width, streams = logits.shape[1], any(each.request.streamer is not None for each in self.calls)
        ends = step.lengths[:, None] + torch.arange(width, device=logits.device) if stopping.others or streams else None
        step(logits, -step.start if call.has_drafts else self._draws - 1, observe)
        call.sampler = call.sampler or (step.sampler if call.has_drafts else None)
        if ends is not None and stopping.others:
            endings = last_ids(step.ids, ends + 1, stopping.longest_string).flatten(0, 1)
            stops = Readback(stopping.check_strings(endings).view(-1, width))
        if ends is not None and streams:
            tokens = Readback(step.ids.gather(1, ends))
        return StepOutput(self, Readback(step.state), *prepared, width, stops, tokens)

    def _draw_in_lockstep(
        self, step: TokenStep, logits: torch.Tensor, observe: Any, before: np.ndarray, live: np.ndarray
    ) -> StepOutput:
        """It runs the callbacks in stock's order."""
        call, request, stopping, streamer = self.calls[0], self.request, self.request.stopping, self.request.streamer
        generated, each_step = step.ids.shape[1] - call.start, request.visibility.each_step
        if (
            request.visibility.runs_code and request.plan.unfused
        ):  # which may raise. Stock's cache then holds this step.
            call.forward.commit(generated)
        tokens = step(logits, observe, None if generated else request.prompts)
        call.forward.commit(generated)
        streamed = None if streamer is None else Readback(tokens)
        streams_first = stopping.calls_back and streamed is not None and loops.streams_before_stopping()
        if each_step and (failed := self._rows[step.flags[1].cpu().numpy()]).size:
            raise unsampleable(int(failed[0]), generated)
        if streamed is not None and streams_first:
            streamer.put(streamed.wait())
        if stopping.calls_back:
            step.finished |= request.plan.call_back(stopping.others, step.ids, request.record.scores)
        elif stopping.others:
            step.finished |= stopping.check_strings(step.ids)
        stopping.warn_of_length(step.ids)
        if streamed is not None and each_step and not streams_first:
            streamer.put(streamed.wait())
            request.plan.keep_edits(step.ids)
        return StepOutput(self, Readback(step.flags), before, live, tokens=None if each_step else streamed)

    def read(self, output: StepOutput) -> None:
        table, slots, before, live = self.table, self.slots, output.before, output.live
        if self.is_ragged:
            (lengths, _, drafted), (finished, failed, missed) = unpack(output.flags.wait().numpy())
            steps = np.where(live, lengths - table["start"][slots], before)
        else:
            (finished, failed, _), steps = output.flags.wait().numpy(), before + live
        has_drafts = self.calls[0].has_drafts
        if has_drafts:
            table["steps"][slots] = steps
        if output.stops is not None or np.count_nonzero(finished):
            self._note_stops(output, steps, finished)
        elif has_drafts:
            self._update()
        for place in np.flatnonzero(failed & live) if np.count_nonzero(failed) else ():
            row = table.rows[slots[place]]
            if not has_drafts or steps[place] < row["limit"]:
                row["owner"].fail(unsampleable(int(row["row"]), int(steps[place] if has_drafts else before[place])))
        if output.tokens is not None:
            self._stream(
                output, output.tokens.wait().view(len(slots), -1), steps - before if self.is_ragged else live & ~failed
            )
        if (speculation := self.calls[0].speculation) is not None:
            speculation.note(self.calls[0], output, table["steps"][slots], drafted, missed)

    def _note_stops(self, output: StepOutput, steps: np.ndarray, finished: np.ndarray) -> None:
        """Lowers the limit of each row whose end has become known."""
        table, slots = self.table, self.slots
        stops = np.where(finished & output.live, steps, NEVER)
        if output.stops is not None:
            found = output.before[:, None] + np.arange(1, output.width + 1)
            stops = np.minimum(
                stops, np.where(output.stops.wait().numpy() & (found <= steps[:, None]), found, NEVER).min(1)
            )
        table["stop"][slots] = stops = np.minimum(table["stop"][slots], stops)
        ends = np.minimum(table["limit"][slots], stops)
        # With no end id, stock lets all rows run on until the last has stopped.
        table["limit"][slots] = (
            ends if self.calls[0].ends.pads_finished else np.minimum(table["limit"][slots], ends.max())
        )
        self._update()

    def _stream(self, output: StepOutput, tokens: torch.Tensor, drawn: np.ndarray) -> None:
        """transformers' own streamers take one row."""
        place = 0
        for call, rows in self.parts:
            if call.request.streamer is not None:
                first = int(output.before[place])
                count = min(int(self.table["steps"][call.slots[0]]) - first, int(drawn[place]))
                call.outbox.extend((first + each, tokens[place, each : each + 1]) for each in range(count))
            place += len(rows)
