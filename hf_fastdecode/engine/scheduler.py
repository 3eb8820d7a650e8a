"""Decides which rows run in the next step. It alone gives out and takes back the pages of its engine's KV cache."""

import collections
import contextlib
import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch

from ..cache import prefix_cache
from ..cache.admission import admit, cancel
from ..cache.kv_cache import KVCache
from ..cache.prefixes import TOKEN_BYTES
from ..ops.devices import free_memory
from ..runner import prefill
from ..runner.model_runner import ModelRunner
from ..runner.prefill import Prefill
from .call import ActiveCall, Part
from .table import NEVER, SequenceTable

MEMORY_SHARE = 0.9  # of what is free when a call arrives
PERIOD = 4  # steps at least from one departure of finished rows to the next, since each binds the sampler anew


def budget_for(kv: KVCache) -> float:
    return MEMORY_SHARE * (free_memory(kv.device) + kv.nbytes + prefix_cache.held_bytes(kv.device))


class StepBatch(NamedTuple):
    """A chunk of the prefill of rows that were admitted together, or else a step of running rows."""

    groups: list[list[Part]]  # in the order of the step's tokens
    rows: np.ndarray  # of the KV cache. Those of a prefill join it at its end.
    width: int = 1  # new tokens in each row, drafts included
    prefill: Prefill | None = None

    @property
    def is_prefill(self) -> bool:
        return self.prefill is not None

    @property
    def parts(self) -> list[Part]:
        return [part for group in self.groups for part in group]


class Scheduler:
    """Rows are admitted in order while their pages fit. If pages run out, the newest are preempted.

    Chunks of prefills alternate with the steps of the other calls' rows, and prefills take turns.
    """

    def __init__(self, table: SequenceTable, runner: ModelRunner | None) -> None:
        """With no `runner`, its one call runs eagerly."""
        self._table, self._runner = table, runner
        self.calls: list[ActiveCall] = []  # oldest first
        self._prefills: list[StepBatch] = []  # whose turn is next comes first
        self._has_prefilled = False  # in the last step
        self._budget: float | None = None
        self._has_had_company = False  # whether its pools may have grown for more than one call
        self._is_full = False  # whether a row has been refused, and none has left since
        self._most_running, self._longest, self._width, self._since_departure = 0, 0, 1, PERIOD
        self._last: tuple[list[ActiveCall], np.ndarray, StepBatch | None] | None = None  # with its calls and KV rows

    @property
    def runner(self) -> ModelRunner:
        assert self._runner is not None
        return self._runner

    def add(self, call: ActiveCall) -> None:
        self.calls.append(call)
        self._budget, call.queued = None, collections.deque()
        self._has_had_company |= len(self.calls) > 1
        if self._runner is not None and self._runner.sizes is not None:
            self._runner.chunk = prefill.MOST_TOKENS
            has_pages = np.zeros(len(call.slots) // call.unit, bool)
            has_pages[self._table["row"][self._runner.kv.sequences[self.rows_of(call)]] // call.unit] = True
            call.queued.extend((np.flatnonzero(~has_pages) * call.unit).tolist())

    def rows_of(self, call: ActiveCall) -> np.ndarray:
        """A mask of the KV cache's rows."""
        return self._table["owner"][self.runner.kv.sequences] == call

    def release(self, call: ActiveCall, *, keeps_cache: bool) -> KVCache | None:
        """Frees a call's pages. One that `keeps_cache` gets a KV cache of its own, unless it has been preempted."""
        self._cancel_prefill(call)
        kv, own, kept = self.runner.kv, self.rows_of(call), None
        if keeps_cache and own.any():
            with contextlib.suppress(torch.OutOfMemoryError):
                kept = kv if own.all() and not self._has_had_company else kv.copy_of(np.flatnonzero(own))
                kept.sequences = self._table["row"][kept.sequences]
                kept.arriving.forget(call)
        if own.all() and not self._prefills:
            self._free_pages()
        else:
            self._drop(own)
            kv.arriving.forget(call)
            self._is_full, self._most_running, self._longest = False, len(kv), int(kv.lengths.max(initial=0))
        return kept

    def _cancel_prefill(self, call: ActiveCall) -> None:
        """The rows of any other calls in it are queued again."""
        for batch in [each for each in self._prefills if any(part.call is call for part in each.parts)]:
            assert batch.prefill is not None
            self._prefills = [each for each in self._prefills if each is not batch]
            cancel(self.runner.kv, batch.prefill.rows)
            for other, rows in batch.parts:
                other.queued.extendleft((np.unique(rows // other.unit)[::-1] * other.unit).tolist())

    def seat(self, batch: StepBatch) -> np.ndarray:
        """After its last chunk. Returns the rows that it has got in the KV cache."""
        self._prefills = [each for each in self._prefills if each is not batch]
        return len(self.runner.kv) - len(batch.rows) + batch.rows

    def keep_replies(self, leaving: np.ndarray) -> None:
        """Of rows that have ended. The last token of each may not have been fed, or may have skipped the experts."""
        kv = self.runner.kv
        for index in np.flatnonzero(leaving & kv.keeps_reply).tolist():
            row = self._table.rows[kv.sequences[index]]
            if (prompt := row["owner"].forward.prompts[row["row"]]).reuse is not None:
                generated = min(kv.generated[index], row["steps"] - 1)
                prompt.reuse.keep_reply(kv, index, int(row["row"]), prompt, int(generated))

    def _free_pages(self) -> None:
        self.runner.free_pages()
        self._is_full, self._last, self._most_running, self._longest, self._prefills = False, None, 0, 0, []

    def preempt_all(self) -> None:
        """After a failure, which may have left the KV cache in any state."""
        calls, self.calls = self.calls, []
        self._free_pages()
        for call in calls:
            call.preempted(np.arange(len(call.slots)))
            self.add(call)

    def schedule(self, ready: list[ActiveCall], stalled: list[ActiveCall]) -> StepBatch | None:
        """`stalled` calls have long been in a callback, and give up their pages if nothing else can run."""
        if not ready:
            return None
        if self._runner is None:
            return self._decode_batch(ready)
        self._drop_ended_rows()
        prefilling = [part.call for each in self._prefills for part in each.parts]
        others = [call for call in ready if call not in prefilling] if prefilling else ready
        if not self._is_full and (queuing := [call for call in others if call.queued]):
            if any(call.has_drafts and call.output for call in queuing):  # whose lengths the host must first learn
                return None
            if batch := self._admit(queuing):
                self._prefills.insert(0, batch)
                others = [call for call in others if all(part.call is not call for part in batch.parts)]
        batch = self._decode_step(others) if self._has_prefilled and others else None
        batch = batch or self._next_prefill(ready) or (self._decode_step(others) if others else None)
        self._has_prefilled = batch is not None and batch.is_prefill
        if batch is None and not any(call.must_leave for call in ready):
            for call in stalled:
                while (rows := np.flatnonzero(self.rows_of(call))).size:
                    self._preempt(rows[-1])
                    self._is_full = False
        return batch

    def _next_prefill(self, ready: list[ActiveCall]) -> StepBatch | None:
        for index, batch in enumerate(self._prefills):
            if all(part.call in ready and not part.call.must_leave for part in batch.parts):
                self._prefills.append(self._prefills.pop(index))
                return batch
        return None

    def _decode_step(self, ready: list[ActiveCall]) -> StepBatch | None:
        self._width, tokens = ready[0].plan_step()
        return self._decode_batch(ready) if self._make_room(tokens) else None

    def _decode_batch(self, ready: list[ActiveCall]) -> StepBatch | None:
        """The same object for as long as nothing changes."""
        running = ready[0].slots if self._runner is None else self._runner.kv.sequences
        if self._last is None or self._last[0] != ready or self._last[1] is not running:
            owners, groups = self._table["owner"][running], collections.defaultdict[Hashable, list[np.ndarray]](list)
            for call in ready:
                if (rows := np.flatnonzero(owners == call)).size:
                    groups[call.merge_key].append(rows)
            parts = [
                [Part(owners[each[0]], self._table["row"][running[each]]) for each in group]
                for group in groups.values()
            ]
            order = [each for group in groups.values() for each in group]
            self._last = ready, running, StepBatch(parts, np.concatenate(order)) if order else None
        batch = self._last[2]
        return batch if batch is None or self._width == 1 else batch._replace(width=self._width)

    def _drop(self, leaving: np.ndarray) -> None:
        if leaving.any():
            self.runner.kv.keep(~leaving)
            self._is_full, self._last = False, None

    def _ended_rows(self) -> np.ndarray:
        """The rows of the KV cache that can leave."""
        ended = self._table["idle"][self.runner.kv.sequences]
        for call in self.calls if ended.any() else ():
            if call.request.visibility.ended_rows or not call.forward.can_run_ahead:
                own = self.rows_of(call)
                if call.request.visibility.ended_rows and not call.is_over and ended[own].any():
                    call.request.note_ended_rows()
                ended &= ~own
        return ended

    def _drop_ended_rows(self) -> None:
        """A row at its limit leaves at once. Those that have met an end id leave together."""
        self._since_departure += 1
        if (ended := self._ended_rows()).any():
            at_limit = (self._table["stop"][self.runner.kv.sequences[ended]] == NEVER).any()
            if self._since_departure >= PERIOD or at_limit or ended.all():
                self.keep_replies(ended)
                self._drop(ended)
                self._since_departure = 0

    def _set_limit(self, rows: int, call: ActiveCall, *, is_alone: bool) -> None:
        """Pages may take what the steps leave. A lone unit may take all, however many free pages are of other kinds."""
        kv, most = self.runner.kv, max(self._most_running, rows)
        if self.runner.sizes is None or (is_alone and call.unit == len(call.slots)):
            kv.limit = math.inf
            return
        if self._budget is None:
            self._budget = budget_for(kv)
        scores = most * self.runner.vocab * max(each.request.plan.bytes_per_score for each in self.calls)
        working = self.runner.working_bytes(most * self._width, self._longest) + scores
        kv.limit = self._budget + kv.free_bytes if is_alone else self._budget - working

    def _refuse(self, call: ActiveCall, row: int, error: Exception | None, *, is_alone: bool) -> None:
        if is_alone:
            whose = f"Row {row} does" if call.unit < len(call.slots) or call.unit == 1 else "The batch does"
            too_large = torch.OutOfMemoryError(f"{whose} not fit in memory even alone. {error}")
            return call.fail(too_large, is_short_of_memory=True)
        self._is_full = True
        call.request.note(
            f"Rows were queued for memory, because the batch did not fit in {(self._budget or 0) / 2**20:,.0f} MiB, "
            f"which is {MEMORY_SHARE:.0%} of what was free."
        )

    def _try(self, call: ActiveCall, rows: np.ndarray) -> bool:
        """Admits a unit if each running row could still get another page."""
        kv, generated = self.runner.kv, call.generated(rows)
        prompts = [call.forward.prompts[row] for row in rows.tolist()]
        total = len(kv) + len(kv.arriving) + len(rows)
        is_alone = total == len(rows)
        self._longest = max(self._longest, max(map(len, prompts)) + len(generated[0]) // TOKEN_BYTES)
        self._set_limit(total, call, is_alone=is_alone)
        if total > self._most_running and kv.nbytes > kv.limit:  # free pages are no room for logits
            self._refuse(call, int(rows[0]), None, is_alone=is_alone)
            return False
        try:
            admit(kv, prompts, call.slots[rows].tolist(), generated, call, spare=0 if is_alone else total)
        except torch.OutOfMemoryError as error:
            self._refuse(call, int(rows[0]), error, is_alone=is_alone)
            return False
        self._most_running = max(self._most_running, total)
        return True

    def _admit(self, calls: list[ActiveCall]) -> StepBatch | None:
        if not len(self.runner.kv) and not self._prefills and self._most_running:
            self._free_pages()
        groups: list[list[Part]] = []
        for call in calls:
            admitted, idle = [], self._table["idle"][call.slots]
            while call.queued and not self._is_full and not call.must_leave and call.may_admit():
                rows = np.arange(call.queued[0], call.queued[0] + call.unit)
                rows = rows if call.request.visibility.ended_rows else rows[~idle[rows]]
                if not rows.size or self._try(call, rows):
                    admitted.append(rows)
                    call.queued.popleft()
            if admitted and (rows := np.concatenate(admitted)).size:
                if not groups or groups[-1][0].call.merge_key != call.merge_key:
                    groups.append([])
                groups[-1].append(Part(call, rows))
        if not groups:
            return None
        work = Prefill(self.runner.kv)
        return StepBatch(groups, np.arange(len(work.rows)), prefill=work)

    def _unit_of(self, kv_row: int) -> tuple[ActiveCall, int, np.ndarray]:
        """Its call, its first row in that call, and a mask of the KV cache's rows."""
        running = self.runner.kv.sequences
        call, rows = self._table["owner"][running[kv_row]], self._table["row"][running]
        unit = rows[kv_row] // call.unit
        return call, int(unit * call.unit), self.rows_of(call) & (rows // call.unit == unit)

    def _preempt(self, kv_row: int) -> None:
        """Its unit goes to the head of its call's queue."""
        call, first, leaving = self._unit_of(kv_row)
        self._drop(leaving)
        call.queued.appendleft(first)
        call.preempted(np.arange(first, first + call.unit))
        self._refuse(call, first, None, is_alone=False)

    def _make_room(self, tokens: int) -> bool:
        """For so many more tokens in each running row. Ended rows go first, and then the newest."""
        kv, was_short = self.runner.kv, False
        while not kv.has_room(tokens):
            call, first, newest = self._unit_of(-1)
            self._longest = max(self._longest, int(kv.lengths.max()))
            self._set_limit(len(kv), call, is_alone=bool(newest.all()) and not self._prefills)
            try:
                kv.make_room(tokens)
            except torch.OutOfMemoryError as error:
                was_short = True
                if (ended := self._ended_rows()).any():
                    self._drop(ended)
                elif self._prefills:  # whose rows will be the newest
                    return False
                elif newest.all():
                    if not call.is_over:  # and so about to leave
                        self._refuse(call, first, error, is_alone=True)
                    return False
                else:
                    self._preempt(-1)
        self._is_full |= was_short and len(kv) > 0
        return True
