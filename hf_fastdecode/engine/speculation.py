"""Speculative decoding: each step checks some drafts of each row, and keeps them while they are what it draws."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..ops.devices import upload
from .call import StepOutput
from .draft_length import DraftLength
from .drafters import Drafter, catch_up
from .ragged_step import RaggedStep
from .token_step import Tokens

if TYPE_CHECKING:
    from .sampling import SamplingCall


@dataclass
class SpeculationStats:
    drafted: int = 0
    accepted: int = 0


class Speculation:
    """Such a call has an engine to itself, so its slots are its rows.

    The KV cache counts the tokens that are known to stay. The rest lie in its room, where wrong ones are replaced.
    """

    def __init__(self, drafter: Drafter, length: DraftLength) -> None:
        self._drafter, self.length, self.stats = drafter, length, SpeculationStats()
        self._forced: dict[int, list[int]] = {}  # the tokens that a grammar leaves no choice about, by row

    def plan_step(self, call: "SamplingCall") -> tuple[int, int]:
        kv, steps = call.forward.runner.kv, call.table["steps"]
        in_flight = call.output.width if call.output else 0
        left = int((call.table["limit"] - steps)[kv.sequences].max(initial=0)) + bool(in_flight)
        forced = [each for masks in call.request.plan.masks for each in masks.forced().items()]
        self._forced = {row: tokens for row, tokens in forced if not call.table["idle"][row]}
        count = self.length.choose(len(kv), left, [len(each) for each in self._forced.values()])
        kv.advance_to(steps[kv.sequences] - 1)
        return count + 1, in_flight + count + 1

    def draft(self, call: "SamplingCall", step: RaggedStep, width: int) -> int:
        """Returns the step's width, which is 1 if there are no drafts."""
        step.counts[2].zero_()
        in_flight = call.output.width if call.output else 0
        force = self._forcing(step, width - 1)
        has_drafted = self._drafter.write(step, width - 1, call.table["steps"][step.rows], in_flight, force)
        return width if has_drafted else 1

    def _forcing(self, step: RaggedStep, count: int) -> Callable[[], None]:
        """A function that puts the forced tokens in the place of the first drafts."""
        if not count or not self._forced:
            return lambda: None
        drafts = np.full((len(step.rows), count), -1)
        for own, row in zip(drafts, step.rows.tolist(), strict=True):
            forced = self._forced.get(row, [])[:count]
            own[: len(forced)] = forced
        return functools.partial(step.write_drafts, upload(drafts, step.ids.device))

    def note(
        self, call: "SamplingCall", output: StepOutput, steps: np.ndarray, drafted: np.ndarray, missed: np.ndarray
    ) -> None:
        gains = (steps - output.before)[output.live]
        if output.width > 1:
            self.stats.accepted += int(np.maximum(gains - 1, 0).sum())
            self.stats.drafted += int(drafted[output.live].sum())
        if gains.size and np.count_nonzero(output.before) and not self._forced:  # which say nothing of the drafter
            trials = np.minimum(gains, output.width - 1 + self._drafter.spare)
            hits = np.minimum(np.maximum(gains - missed[output.live], 0), trials)
            self.length.note(int(hits.sum()) / gains.size, int(trials.sum()) / gains.size)
        # An interrupted call leaves a passed cache at its slowest row, unless a window may have moved on from there.
        has_windows = any(layer.window for layer in call.forward.runner.kv.layers)
        if output.tokens is None and (len(call.slots) == 1 or not has_windows):
            call.forward.commit(max(int(call.table["steps"].min()) - 1, 0))

    def finish(self, call: "SamplingCall", tokens: Tokens) -> None:
        """Stock's cache holds the padding that ended rows were fed, so they are fed it now."""
        if not call.request.visibility.ended_rows:
            return
        steps, most, runner = call.rows["steps"], int(call.rows["steps"].max()), call.forward.runner
        runner.kv.advance_to(steps - 1)
        if (steps < most).any():
            call.request.note_ended_rows()
        step = RaggedStep(call.request, np.arange(len(steps)), tokens, None, lambda lengths: call.request.draw)
        step.last = most - 2
        call.forward.decode_tokens += catch_up(runner, step, np.full(len(steps), most - 1))
        call.forward.commit(most - 1)
