"""The decoding loop, for greedy decoding, sampling, speculation and beam search alike.

One turn is `sample` and then `advance`. A draw's results are read only after the next forward has been queued, so the
device always has work. Nothing is drawn past the end of a call, and its one spare forward leaves no trace.
"""

import functools
from typing import Any

import numpy as np
import torch

from ..fallbacks import Unsupported
from ..ops.drafts import LazyWindow
from ..runner.guessing import WrongGuess
from ..runner.model_runner import ModelRunner, Subset
from ..runner.prefill import Prefill
from .call import ActiveCall, Group, Part
from .scheduler import Scheduler, StepBatch
from .table import SequenceTable


class Loop:
    """One thread at a time runs it. Each method works on the calls that it is given, and leaves the others alone."""

    def __init__(self, runner: ModelRunner | None, *, is_shared: bool) -> None:
        self.runner, self._is_shared, self._table = runner, is_shared, SequenceTable()
        self._scheduler = Scheduler(self._table, runner)
        self._last: tuple[object, list[Group]] = (None, [])  # a batch's parts, and their groups

    def sample(self, calls: list[ActiveCall]) -> None:
        for call in calls:
            if (group := call.group) is not None and group.logits is not None and not call.must_leave:
                self._draw(group, group.logits)

    def advance(self, calls: list[ActiveCall], stalled: list[ActiveCall]) -> bool:
        """Returns whether anything happened."""
        unread = [call for call in calls if not call.task and call.output]
        for call in unread:
            if call.request.visibility.each_step:  # whose callbacks have waited for the device already
                self._read_back(call)
            elif self.runner is None and call.group is not None and not (call.is_over or call.must_leave):
                call.forward.look_ahead(call.group.ids)
        ready = [call for call in calls if call.can_step and self._can_replay(call)]
        if batch := self._scheduler.schedule(ready, stalled):
            self._forward(batch)
        for call in calls:
            if not call.task:
                self._read_back(call)
        return bool(batch or unread)

    def _forward(self, batch: StepBatch) -> None:
        if batch.prefill is not None:
            if (logits := self._prefill(batch, batch.prefill)) is None:
                return
            groups = self._groups_for(batch)
        else:
            groups = self._groups_for(batch)
            logits = self._decode(batch, groups)
        sizes = [sum(len(part.rows) for part in parts) for parts in batch.groups] if len(groups) > 1 else None
        for group, own in zip(groups, [logits] if sizes is None else logits.split(sizes), strict=True):
            group.logits = own if group.subset is None else own.index_select(0, group.subset.nearest)

    def _prefill(self, batch: StepBatch, work: Prefill) -> torch.Tensor | None:
        """One chunk. After the last it returns the logits."""
        parts, runner = batch.parts, self._scheduler.runner
        if not work.is_done:
            runner.prefill(work, min(call.forward.longest_chunk for call, _ in parts), is_shared=len(self.calls) > 1)
        for call, _ in parts:
            try:
                call.forward.confirm()
            except WrongGuess as error:
                call.fail(error)
        if not work.is_done or any(call.must_leave for call, _ in parts):
            return None
        logits, counts, seated = runner.finish(work), work.counts(), self._scheduler.seat(batch)
        first = 0
        for call, rows in parts:
            own, first = np.s_[first : first + len(rows)], first + len(rows)
            try:
                generated = int(runner.kv.generated[seated[own]].max())
                call.forward.count_prefill(counts[own], generated, has_graph=work.has_chunks)
            except Exception as error:  # under `require_graph`
                call.fail(error)
        return logits

    def _decode(self, batch: StepBatch, groups: list[Group]) -> torch.Tensor:
        if self.runner is None:
            return groups[0].calls[0].forward.step(groups[0].ids)
        parts, inputs = batch.parts, [each.inputs(batch.width) for each in groups]
        if isinstance(source := inputs[0], LazyWindow):
            logits = self.runner.verify(source, widths := groups[0].widths)
            sizes = [source.window.tokens.numel() if widths is None else int(widths.sum())]
        else:
            share, sizes = min(call.forward.share for call, _ in parts), [len(rows) for _, rows in parts]
            ended = _gathered(groups, [each.ended() for each in groups]) if self.runner.has_experts else None
            logits = self.runner.decode(batch.rows, _gathered(groups, inputs), share, ended, is_shared=len(parts) > 1)
            self.runner.advance(batch.rows)
        for (call, _), tokens in zip(parts, sizes, strict=True):
            call.most_calls = max(call.most_calls, len(parts))
            try:
                call.forward.count_step(tokens)
            except Exception as error:  # under `require_graph`
                call.fail(error)
        return logits

    def _groups_for(self, batch: StepBatch) -> list[Group]:
        if batch.groups is not self._last[0]:
            self._last = batch.groups, [_group_for(parts, is_prefill=batch.is_prefill) for parts in batch.groups]
        return self._last[1]

    def _can_replay(self, call: ActiveCall) -> bool:
        if self.runner is not None and call.group is not None:
            try:
                call.forward.check_step(call.group.ids)
            except Unsupported as error:
                call.fall_back(error)
        return not call.must_leave

    def _draw(self, group: Group, logits: torch.Tensor) -> None:
        call, group.logits = group.calls[0], None
        prepared = None
        try:
            prepared = group.prepare()
            draw = functools.partial(_draw, group, logits, prepared)
            if call.request.visibility.runs_code or call.request.has_rowwise:
                call.draws, call.task = call.draws + 1, draw
            else:
                call.context.run(draw)
        except BaseException as error:
            lost = RuntimeError("Another thread was interrupted while it chose this call's token.")
            can_retry = isinstance(error, torch.OutOfMemoryError) and group.take_back(prepared)
            group.logits = logits if can_retry else None
            for each in group.calls:
                each.fail(error if isinstance(error, Exception) else lost, is_short_of_memory=can_retry)
            if not isinstance(error, Exception):
                raise

    def _read_back(self, call: ActiveCall) -> None:
        if (output := call.output) is not None:
            output.group.read(output)
            for each in output.group.calls:
                each.output = None
                each.show_progress()

    @property
    def calls(self) -> list[ActiveCall]:
        return self._scheduler.calls

    def add(self, call: ActiveCall) -> None:
        call.table, call.slots = self._table, self._table.add(call, call.rows)
        if self.runner is not None:
            call.forward.runner = self.runner
        if call.group is not None:
            call.group.find_slots()
        elif call.first_logits is not None:
            group = _group_for([Part(call, np.arange(len(call.slots)))], is_prefill=True)
            group.logits, call.first_logits = call.first_logits, None
        self._scheduler.add(call)

    def remove(self, call: ActiveCall) -> None:
        """A call takes its rows along, and its keys and values if they will be seen or it falls back."""
        self._read_back(call)
        if (group := call.group) is not None and len(group.calls) > 1:
            _leave(group, call)
        self.calls.remove(call)
        if call.is_over and self.runner is not None and self.runner.kv.keeps_reply.any():
            self._scheduler.keep_replies(self._scheduler.rows_of(call))
        waits_for_memory = call.is_short_of_memory and call.can_be_preempted and self.runner and self.runner.sizes
        if self._is_shared or waits_for_memory:
            keeps_cache = call.request.visibility.cache if call.is_over else call.unsupported is not None
            call.forward.leave(self._scheduler.release(call, keeps_cache=keeps_cache))
            if call.group is not None and not call.is_over and not keeps_cache:
                call.group.logits = None
                call.preempted(np.arange(len(call.slots)))
        call.rows, self._last = self._table.remove(call.slots), (None, [])

    def recover(self, error: BaseException, culprit: ActiveCall) -> None:
        """From an exception in the thread of `culprit`. The other calls will compute their keys and values again."""
        if isinstance(error, Unsupported) and not self._is_shared:
            return culprit.fall_back(error)
        if isinstance(error, Exception) and len(self.calls) > 1:  # Whichever caused it will meet it again, alone.
            for call in self.calls:
                call.can_share, call.must_leave = False, True
        else:
            culprit.fail(error, is_short_of_memory=bool(self.runner) and isinstance(error, torch.OutOfMemoryError))
        self._start_again()

    def discard(self, call: ActiveCall) -> None:
        """After `remove` has failed."""
        if call in self.calls:
            self.calls.remove(call)
        self._table.remove(call.slots)
        self._start_again()

    def _start_again(self) -> None:
        self._last = (None, [])
        if self.runner and self.runner.sizes and all(call.can_be_preempted for call in self.calls):
            self._scheduler.preempt_all()


def _draw(group: Group, logits: torch.Tensor, prepared: object) -> None:
    output = group.draw(logits, prepared)
    for call in group.calls:
        call.output = output


def _group_for(parts: list[Part], *, is_prefill: bool) -> Group:
    group, (call, rows) = parts[0].call.make_group(parts, is_prefill=is_prefill), parts[0]
    for each in group.calls:  # only now, since building it may run out of memory
        each.group = group
    whole = group.parts[0].rows
    group.subset = Subset(whole, rows, call.request.prompts.device) if len(rows) < len(whole) else None
    return group


def _gathered(groups: list[Group], values: list[Any]) -> Any:
    """One value for each row of the forward, from one for each row of each group. None stands for False."""
    if (like := next((each for each in values if each is not None), None)) is None:
        return None
    parts = []
    for group, own in zip(groups, values, strict=True):
        own = like.new_zeros(len(group.slots)) if own is None else own
        parts.append(own if group.subset is None else own[group.subset.rows])
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _leave(group: Group, call: ActiveCall) -> None:
    """The other calls of a group keep their logits."""
    logits, place = group.logits, group.calls.index(call)
    group.close()
    if logits is not None:
        own = logits.split([len(part.rows) for part in group.parts])
        rest = _group_for(group.parts[:place] + group.parts[place + 1 :], is_prefill=False)
        rest.logits = torch.cat(own[:place] + own[place + 1 :])
