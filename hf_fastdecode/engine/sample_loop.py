"""Greedy decoding and sampling."""

import contextlib

import numpy as np

from ..hf import loops
from ..runner.eager import Forward
from .batch import Batch
from .progress import progress_bar
from .readback import Readback
from .request import Request, Result
from .scheduler import Scheduler
from .stopping import cannot_sample


def _check_draw(flags: np.ndarray, rows: np.ndarray, batch: Batch) -> None:
    if (failed := rows[flags[1]]).size:
        cannot_sample(int(failed[0]), int(batch.steps[failed[0]]) - 1)


def sample(forward: Forward, request: Request) -> Result:
    batch, stopping, streamer = Batch(request), request.stopping, request.streamer
    scheduler = Scheduler(forward, batch, request)
    streams_first = streamer is not None and stopping.calls_back and loops.streams_before_stopping()
    has_processors = bool(request.plan.unfused)

    with contextlib.ExitStack() as stack:
        show = stack.enter_context(progress_bar(len(batch.rows))) if request.progress_bar else None
        logits = scheduler.first_logits()
        stack.enter_context(forward.sampling_steps())
        while True:
            step, rows = batch.step, batch.rows
            if has_processors:  # which may raise, and in stock the cache then holds this step
                forward.commit()
            tokens = batch.draw(logits)
            forward.commit()
            del logits
            scheduler.count_draw()
            streamed = None if streamer is None else Readback(tokens)
            if stopping.calls_back:
                _check_draw(step.flags.cpu().numpy(), rows, batch)
                if streamed is not None and streams_first:
                    streamer.put(streamed.wait())
                step.finished |= request.plan.call_back(stopping.others, step.ids, request.record.scores)
            elif stopping.others:
                step.finished |= stopping.check_strings(step.ids)
            stopping.warn_of_length(step.ids)
            flags = Readback(step.flags)

            # The next forward keeps the device busy while the host reads. If the call has ended, nobody sees it.
            ahead = not request.calls_back and not scheduler.is_done and forward.can_run_ahead()
            try:
                if ahead:
                    logits = scheduler.next_logits()
                read = flags.wait().numpy()
            except BaseException:  # such as Ctrl-C. Stock streams a token before it begins the next forward.
                if ahead and streamed is not None and not flags.wait()[1].any():
                    streamer.put(streamed.wait())
                raise
            _check_draw(read, rows, batch)
            scheduler.note_finished(rows[read[0]])
            if streamed is not None and not streams_first:
                streamer.put(streamed.wait())
                request.plan.keep_edits(step.ids)
            if show is not None:
                show(int(scheduler.ended.sum()), int(batch.steps.sum()))
            if scheduler.is_done:
                break
            if not ahead:
                logits = scheduler.next_logits()
    forward.finish()
    if streamer is not None:
        streamer.end()
    return batch.result()
