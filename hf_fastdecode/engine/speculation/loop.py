"""The speculative loop. It queues a step, and only then reads what the step before it did."""

import contextlib
from dataclasses import dataclass

import numpy as np

from ...runner.replay import ReplayedForward
from ..admission import admission_for
from ..progress import progress_bar
from ..request import Request, Result
from ..scheduler import Departures
from ..stopping import cannot_sample
from .batch import PacedBatch, Report, unpack
from .draft_length import DraftLength
from .drafters import Drafter
from .follower import Follower

_NEVER = np.iinfo(np.int64).max


@dataclass
class SpeculationStats:
    drafted: int = 0
    accepted: int = 0


class Speculation:
    def __init__(
        self, forward: ReplayedForward, request: Request, drafter: Drafter, length: DraftLength, tally: SpeculationStats
    ) -> None:
        self._forward, self._request = forward, request
        self._drafter, self._length, self._tally = drafter, length, tally
        self._batch, self._admission = PacedBatch(request), admission_for(forward, request)
        rows = len(request.prompts)
        self._follower, self._drafted = Follower(forward, rows), np.zeros(rows, np.int64)
        self._stops = np.full(rows, _NEVER)  # for each row, the step after its end id or stop string
        self._in_flight: Report | None = None
        self._departures = Departures(forward)
        # An interrupted call leaves a passed cache at its slowest row, unless a window may have moved on from there.
        self._commits = rows == 1 or not any(layer.window for layer in forward.kv.layers)

    def _end_rows(self, report: Report, steps: np.ndarray, finished: np.ndarray) -> None:
        """Lowers the limit of each row whose end has become known."""
        batch, rows = self._batch, report.rows
        stops = np.where(finished, steps, _NEVER)
        if report.stops is not None:
            found = batch.steps[rows, None] + np.arange(1, report.width + 1)
            found = np.where(report.stops.wait().numpy() & (found <= steps[:, None]), found, _NEVER)
            stops = np.minimum(stops, found.min(1))
        self._stops[rows] = np.minimum(self._stops[rows], stops)
        ends = np.minimum(batch.limits, self._stops)
        if self._request.stopping.pads_finished:
            batch.limits = ends
        elif report.stops is not None:  # With no end id, stock lets all rows run on until the last has stopped.
            batch.limits = np.minimum(batch.limits, ends.max())

    def _read(self, report: Report | None) -> None:
        if report is None:
            return
        batch, rows, streamer = self._batch, report.rows, self._request.streamer
        (lengths, _, drafted), (finished, failed, missed) = (
            each[..., 0] for each in unpack(report.state.wait().numpy())
        )
        was_live, before = ~batch.idle[rows], batch.steps[rows]
        steps = np.where(was_live, lengths - batch.start, before)
        if report.stops is not None or np.count_nonzero(finished):
            self._end_rows(report, steps, finished)
        if np.count_nonzero(failed) and (stuck := rows[failed & (steps < batch.limits[rows])]).size:
            cannot_sample(int(stuck[0]), int(steps[rows == stuck[0]][0]))
        batch.steps[rows] = steps
        if is_cut_short := self._request.stopping.is_cut_short():
            batch.limits = self._request.lowered(batch.limits, int(batch.steps.max()))
        if report.stops is not None or is_cut_short:
            batch.steps = np.minimum(batch.steps, batch.limits)
            if (stopped := np.flatnonzero((batch.steps == batch.limits) & ~batch.idle)).size:
                batch.halt(stopped)
        batch.idle |= batch.steps == batch.limits

        gains = (batch.steps[rows] - before)[was_live]
        if report.width > 1:
            self._tally.accepted += int(np.maximum(gains - 1, 0).sum())
            self._tally.drafted += int((drafted - self._drafted[rows])[was_live].sum())
            self._drafted[rows] = drafted
        if gains.size and np.count_nonzero(before):
            trials = np.minimum(gains, report.width - 1 + self._drafter.spare)
            hits = np.minimum(np.maximum(gains - missed[was_live], 0), trials)
            self._length.note(int(hits.sum()) / gains.size, int(trials.sum()) / gains.size)
        if report.tokens is not None:
            new = np.s_[before[0] - report.first_token : batch.steps[rows[0]] - report.first_token]
            for earlier, tokens in enumerate(report.tokens.wait().T[new], int(before[0])):
                self._forward.commit(earlier)
                streamer.put(tokens)
        elif self._commits:
            self._forward.commit(max(int(batch.steps.min()) - 1, 0))

    def _replace_in_flight(self, report: Report | None) -> None:
        older, self._in_flight = self._in_flight, report
        self._read(older)

    def _prefill(self) -> Report | None:
        """Draws the first token of each row that can start now."""
        forward, batch, admission = self._forward, self._batch, self._admission
        if admission is None:
            logits = forward.prefill(self._request.prompts)
        elif admission.admit(batch.idle, batch.generated):
            logits = admission.forward.prefill_admitted()
        else:
            return None
        rows = forward.running[-len(logits) :]
        self._follower.cached[rows] = batch.steps[rows]
        batch.regroup(rows)
        batch.open_step(1)
        return batch.draw(logits[:, None])

    def _drop_idle_rows(self) -> bool:
        self._departures.count_step()
        return not self._request.shows_ended_rows and self._departures.drop(self._batch.idle)

    def _step(self) -> Report | None:
        forward, batch, admission = self._forward, self._batch, self._admission
        if (self._drop_idle_rows() or not len(forward.running)) and admission is not None and admission.waiting:
            self._replace_in_flight(None)
            if (report := self._prefill()) is not None:
                # A row that ends with this draw must leave before the next step, which may feed it an earlier token.
                self._departures.hasten()
                self._read(report)
                return None
        left = int((batch.limits - batch.steps)[forward.running].max(initial=0))
        count = self._length.choose(len(forward.running), left)
        in_flight = self._in_flight.width if self._in_flight else 0
        self._follower.advance_to(batch.steps - 1)
        if admission is None:
            forward.kv.make_room(in_flight + count + 1)
        else:
            admission.width = count + 1
            admission.make_room(batch.idle, in_flight + count + 1)
        if not len(forward.running):
            return None
        batch.regroup(forward.running)
        width = 1 + count * self._drafter.write(batch, count, in_flight)
        return batch.draw(self._follower.step(batch.open_step(width)))

    def _hand_back(self) -> None:
        """Stock's cache holds the padding that ended rows were fed, so they are fed it now."""
        batch, steps = self._batch, int(self._batch.steps.max())
        self._follower.advance_to(batch.steps - 1)
        if (batch.steps < steps).any():
            self._request.note_ended_rows()
        batch.last = steps - 2
        self._follower.catch_up(batch, np.full(len(batch.steps), steps - 1))
        self._forward.commit(steps - 1)
        self._forward.finish()

    def run(self) -> Result:
        batch, request = self._batch, self._request
        with contextlib.ExitStack() as stack:
            stack.callback(batch.give_back)
            show = stack.enter_context(progress_bar(len(batch.steps))) if request.progress_bar else None
            self._in_flight = self._prefill()
            while not batch.idle.all():
                # No step is queued that the one in flight may well make useless.
                may_end = self._in_flight and (batch.limits - batch.steps).max() <= self._in_flight.width
                self._replace_in_flight(None if may_end else self._step())
                if show is not None:
                    show(int((batch.idle | (self._stops < _NEVER)).sum()), int(batch.steps.sum()))
        result = batch.finish(np.minimum(batch.steps, self._stops))
        if request.shows_ended_rows:
            self._hand_back()
        request.stopping.warn_of_length(result.sequences)
        if request.streamer is not None:
            request.streamer.end()
        return result
