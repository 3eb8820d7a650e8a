"""Speculative decoding: each step checks some drafts of each row, and keeps them while they are what it draws."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..ops.devices import upload
from .call import StepOutput
from .draft_length import DraftLength
from .drafters import Drafter, catch_up
from .ragged_step import RaggedStep
from .token_step import Tokens

if TYPE_CHECKING:
    from .sampling import SamplingCall


_KEEP = -2  # for `write_drafts`


@dataclass
class SpeculationStats:
    drafted: int = 0
    accepted: int = 0
    drafter: str | None = None


class Speculation:
    """Such a call has an engine to itself, so its slots are its rows.

    The KV cache counts the tokens that are known to stay. The rest lie in its room, where wrong ones are replaced.
    """

    def __init__(self, drafter: Drafter, length: DraftLength) -> None:
        self._drafter, self.length, self.stats = drafter, length, SpeculationStats(drafter=drafter.name)
        self._forced: dict[int, list[int]] = {}  # the tokens that a grammar leaves no choice about, by row
        self._counts: np.ndarray | None = None  # of the drafts of each of the call's rows, where they differ

    def plan_step(self, call: "SamplingCall") -> tuple[int, int]:
        runner, steps = call.forward.runner, call.table["steps"]
        rows, in_flight = runner.kv.sequences, call.output.width if call.output else 0
        left = (call.table["limit"] - steps)[rows] + bool(in_flight)
        forced = [each for masks in call.request.plan.masks for each in masks.forced().items()]
        self._forced = {row: tokens for row, tokens in forced if not call.table["idle"][row]}
        count, counts = self.length.choose(rows, left, {row: len(each) for row, each in self._forced.items()})
        self._counts = None if counts is None else np.bincount(rows, counts, len(steps)).astype(np.int64)
        runner.kv.advance_to(steps[rows] - 1)
        return count + 1, max(in_flight + count, runner.head.unseen if runner.head else 0) + 1

    def draft(self, call: "SamplingCall", step: RaggedStep, width: int) -> tuple[int, np.ndarray | None]:
        """Returns the step's width, which is 1 if there are no drafts, and each row's where they differ."""
        in_flight = call.output.width if call.output else 0
        force = self._forcing(step, width - 1)
        if not self._drafter.write(step, width - 1, call.table["steps"][step.rows], in_flight, force):
            return 1, None
        if self._counts is None:
            return width, None
        counts = self._counts[step.rows]
        step.write_drafts(upload(np.where(np.arange(width - 1) < counts[:, None], _KEEP, -1), step.ids.device))
        return width, counts + 1

    def _forcing(self, step: RaggedStep, count: int) -> Callable[[], None]:
        """A function that puts the forced tokens in the place of the first drafts."""
        if not count or not self._forced:
            return lambda: None
        drafts = np.full((len(step.rows), count), _KEEP)
        for own, row in zip(drafts, step.rows.tolist(), strict=True):
            forced = self._forced.get(row, [])[:count]
            own[: len(forced)] = forced
        return functools.partial(step.write_drafts, upload(drafts, step.ids.device))

    def note(
        self, call: "SamplingCall", output: StepOutput, steps: np.ndarray, drafted: np.ndarray, missed: np.ndarray
    ) -> None:
        live = np.s_[:] if np.count_nonzero(output.live) == len(steps) else output.live  # A slice copies nothing.
        gains, count = (steps - output.before)[live], output.width - 1
        if count:
            self.stats.accepted += sum(gains.tolist()) - int(np.count_nonzero(gains))
            self.stats.drafted += sum(drafted[live].tolist())
        if gains.size and np.count_nonzero(output.before) and not self._forced:  # which say nothing of the drafter
            tried: Any = count + self._drafter.spare
            if output.widths is not None:
                tried = np.where(output.widths[live] > count, tried, output.widths[live] - 1)
            trials = np.minimum(gains, tried)
            hits = np.minimum(gains - (missed[live] & (gains > 0)), trials)
            self.length.note(output.group.slots[live], hits, trials)
        # An interrupted call leaves a passed cache at its slowest row, unless a window may have moved on from there.
        if call.request.visibility.cache_was_passed and output.tokens is None:
            has_windows = any(layer.window for layer in call.forward.runner.kv.layers)
            if len(call.slots) == 1 or not has_windows:
                self.commit(call, max(int(call.table["steps"].min()) - 1, 0))

    def commit(self, call: "SamplingCall", generated: int) -> None:
        """For an interrupt. Recurrent states cannot be cut back, so such a model's cache stays at the prompt."""
        if call.forward.spec.step.form.recurrence is None:
            call.forward.commit(generated)

    def finish(self, call: "SamplingCall", tokens: Tokens) -> None:
        """Stock's cache holds the padding that ended rows were fed, so they are fed it now."""
        if not call.request.visibility.ended_rows:
            return
        steps, most, runner = call.rows["steps"], int(call.rows["steps"].max()), call.forward.runner
        runner.kv.advance_to(steps - 1)
        runner.head = None
        if (steps < most).any():
            call.request.note_ended_rows()
        step = RaggedStep(call.request, np.arange(len(steps)), tokens, None, lambda lengths: call.request.draw)
        step.last = most - 2
        call.forward.decode_tokens += catch_up(runner, step, np.full(len(steps), most - 1))
        if runner.kv.states is not None and most > 1:
            runner.verify(step.window_at(np.full(len(steps), most - 2), 1), is_last=True)
        call.forward.commit(most - 1)
