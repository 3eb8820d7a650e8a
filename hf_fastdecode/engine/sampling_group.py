"""Rows that draw tokens together: some of one call's, or those of calls whose settings differ only in numbers.

A group is gathered from its calls' padded batches, and is stored back into them when the running rows change. Drawing
for many calls at once costs the host little more than for one.
"""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..hf import loops
from ..ops.devices import upload
from ..ops.drafts import WIDEST, LazyWindow
from ..ops.readback import Readback
from ..ops.scoring import last_ids
from ..ops.state import Draw
from . import rows as stages
from .call import Group, Part, StepOutput
from .plan import Plan
from .ragged_step import RaggedStep, unpack
from .request import Request
from .table import NEVER
from .token_step import ROOM, Tokens, TokenStep

if TYPE_CHECKING:
    from .sampling import SamplingCall

SPARE = 3 * WIDEST  # columns past the longest row that the host knows of


class SamplingGroup(Group):
    calls: list["SamplingCall"]  # type: ignore[assignment]
    step: TokenStep | RaggedStep

    def __init__(self, parts: list[Part]) -> None:
        super().__init__(parts)
        call, table, self._draws = self.calls[0], self.table, 0
        self._first_steps, live = table["steps"][self.slots], ~table["idle"][self.slots]
        lengths = table["start"][self.slots] + self._first_steps
        length = int(lengths.max())
        self.is_ragged = call.has_drafts or len(parts) > 1 or bool((lengths[live] != length).any())
        is_whole = len(live) == len(call.slots) and not call.request.plan.has_selected
        self._is_first = is_whole and not self.is_ragged and not self._first_steps.any()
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
        call, request = self.calls[0], self.request
        # Once the ids outgrow their room, a call with drafts must bind a sampler for each width again.
        ahead = min(int(request.most_tokens().max()), 2 * ROOM) if call.has_drafts else 0
        width = (length + ahead + SPARE) // ROOM * ROOM + ROOM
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
        request.plan.send(self.step.ids)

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

    def inputs(self, width: int) -> torch.Tensor | LazyWindow:
        call, step = self.calls[0], self.step
        if isinstance(step, TokenStep):
            newest = step.ids.select(1, -1)
            if call.taken is not None:
                call.taken[step.ids.shape[1] - call.start - 1 :] = [newest.clone()]
            return newest
        if (longest := int((self.table["start"] + self.table["steps"])[self.slots].max())) + SPARE > step.ids.shape[1]:
            self.store()
            self._build(longest)
            self.copy_state(step, self._rows)
            return self.inputs(width)
        if call.speculation is None:
            return step.open_plainly()
        width, self.widths = call.speculation.draft(call, step, width)
        self.request.plan.send(step.ids, width)
        return step.open(width)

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
            call.follow_limit()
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
        self.request.plan.send(step.ids)
        call.sampler = call.sampler or (step.sampler if call.has_drafts else None)
        if ends is not None and stopping.others:
            endings = last_ids(step.ids, ends + 1, stopping.longest_string).flatten(0, 1)
            stops = Readback(stopping.check_strings(endings).view(-1, width))
        if ends is not None and streams:
            tokens = Readback(step.ids.gather(1, ends))
        return StepOutput(self, Readback(step.state), *prepared, width, stops, tokens, self.widths)

    def _draw_in_lockstep(
        self, step: TokenStep, logits: torch.Tensor, observe: Any, before: np.ndarray, live: np.ndarray
    ) -> StepOutput:
        """It runs the callbacks in stock's order."""
        call, request, stopping, streamer = self.calls[0], self.request, self.request.stopping, self.request.streamer
        generated, each_step = step.ids.shape[1] - call.start, request.visibility.each_step
        if request.plan.unfused:  # which may raise. Stock's cache then holds this step.
            call.forward.commit(generated)
        tokens = step(logits, observe, None if generated else request.prompts)
        call.forward.commit(generated)
        streamed = None if streamer is None else Readback(tokens)
        streams_first = stopping.calls_back and streamed is not None and loops.streams_before_stopping()
        if each_step and (failed := self._rows[step.flags[1].cpu().numpy()]).size:
            raise request.unsampleable(int(failed[0]), generated)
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
        request.plan.send(step.ids)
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
                step = int(steps[place] if has_drafts else before[place])
                row["owner"].fail(self.request.unsampleable(int(row["row"]), step))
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
