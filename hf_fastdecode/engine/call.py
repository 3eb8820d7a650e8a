"""A `generate()` call inside the engine, and the groups of rows that choose their tokens together."""

import collections
import contextvars
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from ..fallbacks import Unsupported
from ..ops.drafts import LazyWindow
from ..ops.readback import Readback
from ..runner.eager import Forward
from ..runner.model_runner import Subset
from .request import Request, Result
from .table import NEVER, SequenceTable, new_rows


class Part(NamedTuple):
    call: "ActiveCall"
    rows: np.ndarray  # of that call


class StepOutput(NamedTuple):
    """What a draw has found, on its way to the host. It is read after the next forward has been queued."""

    group: "Group"
    flags: Readback
    before: np.ndarray  # each row's steps before the draw
    live: np.ndarray  # the rows that drew
    width: int = 1  # the most tokens that a row may have gained
    stops: Readback | None = None  # (row, token): whether a stop string ends there
    tokens: Readback | None = None  # (row, token), for streamers
    widths: np.ndarray | None = None  # each row's own, where they differ


class ActiveCall:
    """Only the thread that runs the loop touches it, except while it has a `task` for its own thread."""

    table: SequenceTable
    slots: np.ndarray
    beams, has_drafts = 1, False
    can_be_preempted = True

    def __init__(self, request: Request, forward: Forward, unit: int) -> None:
        """Rows are admitted and preempted in runs of `unit`."""
        self.request, self.unit = request, unit
        self.forward: Any = forward  # of which the engine uses what its `kind` has
        self.rows = new_rows(request.prompts.shape[1], request.most_tokens())  # while it is in no engine
        self.queued: collections.deque[int] = collections.deque()  # the first row of each unit that has no pages
        self.first_logits: torch.Tensor | None = None  # of a prefill that the model has made itself
        self.group: Group | None = None
        self.output: StepOutput | None = None  # that has not been read
        self.show: Callable[[int, int], None] | None = None  # moves the progress bar
        self.most_calls, self.draws = 1, 0

        self.is_over = False  # whether all its rows are idle
        self.can_share = forward.can_share
        self.must_leave = False  # whether it leaves its engine early: it failed, falls back, or must run alone
        self.error: BaseException | None = None
        self.unsupported: Unsupported | None = None  # why it must fall back to the eager forward
        self.is_short_of_memory = False  # whether it can go on after its `error`, once there is more

        self.context = contextvars.copy_context()
        self.is_on_main_thread = threading.current_thread() is threading.main_thread()
        self.task: Callable[[], None] | None = None  # a draw with callbacks. Its rows sit out meanwhile.
        self.outbox: collections.deque[tuple[int, torch.Tensor]] = collections.deque()  # steps and tokens to stream

    @property
    def can_step(self) -> bool:
        """Whether its rows can be in the next forward."""
        if self.task or self.is_over or self.must_leave or (self.group and self.group.logits is not None):
            return False
        return self.output is None or (self.forward.can_run_ahead and not self.request.visibility.each_step)

    def fail(self, error: BaseException, *, is_short_of_memory: bool = False) -> None:
        if self.error is None:
            if is_short_of_memory:  # While it waits, the error's frames would hold the memory that others need.
                error = torch.OutOfMemoryError(str(error))
            self.error, self.is_short_of_memory, self.must_leave = error, is_short_of_memory, True

    def fall_back(self, error: Unsupported) -> None:
        self.unsupported, self.must_leave = Unsupported(*error.args), True

    def update(self) -> None:
        """After some of its rows may have become idle."""
        self.is_over = bool(self.table["idle"][self.slots].all())

    def show_progress(self) -> None:
        if self.show is not None:
            idle, stops, steps = (self.table[name][self.slots] for name in ("idle", "stop", "steps"))
            self.show(int((idle | (stops < NEVER)).sum()), int(steps.sum()))

    @property
    def merge_key(self) -> Hashable:
        """Calls with equal keys can draw in one group."""
        return id(self)

    def may_admit(self) -> bool:
        """Whether queued rows can start now."""
        return True

    def generated(self, rows: np.ndarray) -> list[bytes]:
        """The tokens that the prefill of each of these rows must take after its prompt."""
        return [b""] * len(rows)

    def fed(self, steps: int) -> list[bytes]:
        """The first so many tokens that the forward has been given, for each row."""
        raise NotImplementedError

    def preempted(self, rows: np.ndarray) -> None:
        """These rows have lost their pages."""

    def plan_step(self) -> tuple[int, int]:
        """The tokens that each row has in the next step, and those that the KV cache needs room for."""
        return 1, 1

    def make_group(self, parts: list[Part], *, is_prefill: bool) -> "Group":
        """The group that draws from the logits of these parts, which begin with its own. It may be the present one."""
        raise NotImplementedError

    def deliver(self) -> None:
        """On its own thread, gives the `outbox` to the streamer."""

    def result(self) -> Result:
        """On its own thread, after it has left its last engine."""
        raise NotImplementedError

    def close(self) -> None:
        """Breaks the reference cycle with its group, so that their tensors are freed without a garbage collection."""
        self.group = self.output = self.task = self.first_logits = None


class Group:
    """Rows that one sampler or one beam search serves. The forward may have dropped some of them."""

    ids: torch.Tensor  # of all its rows so far, if they are of one length
    widths: np.ndarray | None = None  # the tokens of each row in its verify step, where they differ

    def __init__(self, parts: list[Part]) -> None:
        self.parts, self.calls = parts, [each.call for each in parts]
        self.logits: torch.Tensor | None = None  # that are still to be drawn from
        self.subset: Subset | None = None  # the rows that the forward runs, unless it runs all
        self.find_slots()

    def find_slots(self) -> None:
        self.table = self.calls[0].table
        self.slots = np.concatenate([call.slots[rows] for call, rows in self.parts])

    def inputs(self, width: int) -> torch.Tensor | LazyWindow:
        """For the next forward: each row's newest token, or those with their drafts."""
        return self.ids.select(1, -1)

    def ended(self) -> torch.Tensor | None:
        """On the device, the rows whose next logits nobody sees."""
        return None

    def prepare(self) -> Any:
        """Counts the next draw in the table. Returns what `draw` takes, since that may run on another thread."""
        raise NotImplementedError

    def draw(self, logits: torch.Tensor, prepared: Any) -> StepOutput:
        """It waits for the device only if a callback needs that."""
        raise NotImplementedError

    def take_back(self, prepared: Any) -> bool:
        """After `draw` has run out of memory. Returns whether it can be repeated."""
        return False

    def read(self, output: StepOutput) -> None:
        """Brings the table up to date."""
        raise NotImplementedError

    def close(self) -> None:
        """Leaves its tokens with its calls."""
        for call in self.calls:
            call.group = None
