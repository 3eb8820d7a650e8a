"""What a model keeps between calls, for all threads: its analysis, its step graphs and its prefix cache."""

import contextlib
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..cache import prefix_cache
from ..cache.states import Recurrence
from ..fallbacks import Fallback, Unsupported
from ..model.guards import Guards
from ..model.heads.shortlist import Shortlists
from ..model.observations import Observations
from ..model.proof import Proof
from ..model.spec import Sizes
from ..model.step import Form
from ..ops.checksum import Checksum
from . import graphs
from .guessing import Guess
from .step_graph import Shape, StepGraph

MOST_STATES = 8
MOST_GRAPHS = 512
LARGE_BYTES = 2**25  # of logits. Such a graph has a memory pool of its own, which goes with it. The others share one.
MOST_BYTES = 2**28  # of the logits of large graphs, unless the last call needed more


class Backoff:
    """After a failure the next call tries again. Further tries come ever more rarely."""

    def __init__(self) -> None:
        self._failure: Fallback | None = None
        self._failures, self._calls_to_skip = 0, 0.0

    def fail(self, failure: Fallback, *, for_good: bool = False) -> None:
        self._failure, self._calls_to_skip = failure, math.inf if for_good else 4**self._failures - 1
        self._failures += 1

    def succeed(self) -> None:
        self._failures = 0

    def failure_for_next_call(self) -> Fallback | None:
        self._calls_to_skip -= 1
        return self._failure if self._calls_to_skip >= 0 else None


@dataclass(eq=False)
class ModelState:
    """All that holds for as long as a model's guards do. An `Unsupported` stands for an analysis that has failed."""

    key: object  # the guards' state
    token: object = field(default_factory=object)  # stands for it in the prefix cache
    checksum: Checksum = field(default_factory=Checksum)
    recurrences: dict[Hashable, Recurrence | Unsupported] = field(default_factory=dict)
    observations: Observations = field(default_factory=Observations)
    proofs: dict[tuple[Form, bool], Proof | Unsupported] = field(default_factory=dict)  # of decode and causal steps
    proofs_by_inputs: dict[Hashable, Proof | Unsupported] = field(default_factory=dict)
    prefills: dict[Hashable, Sizes | Unsupported] = field(default_factory=dict)
    comparisons: dict[Hashable, bool | Unsupported] = field(default_factory=dict)  # with the model's own forward
    cut_proofs: dict[Hashable, Any] = field(default_factory=dict)  # these two for the stepwise route
    blueprints: dict[Shape, Any] = field(default_factory=dict)
    steps: dict[Shape, StepGraph] = field(default_factory=dict)
    requested: set[Shape] = field(default_factory=set)  # whose kernels the compiler has been asked for
    rope_owner: object = None  # whose frequencies the pinned RoPE buffers hold
    captures: Backoff = field(default_factory=Backoff)  # Another thread can spoil one.

    def add(self, step: StepGraph) -> None:
        self.steps[step.shape] = step
        self.captures.succeed()


class GraphCache:
    """Graphs are evicted one at a time, the least recently used first. A state that is evicted takes its own along."""

    def __init__(self, owner: "GraphCache | None" = None) -> None:
        """A drafter's has its model's as its `owner`."""
        self._owner = weakref.ref(owner or self)
        self.analysing = threading.RLock()  # Other threads wait for the result, which they would only repeat.
        self.clock, self.prefixes = itertools.count(), prefix_cache.PrefixCache()
        self.states: list[ModelState] = []  # the most recently used first
        self.last_paged: tuple[ModelState | None, Guess | None] = (None, None)  # the state of the last paged call
        self.derailing: dict[Hashable, Backoff] = {}  # for hooks that a call's first step could not follow
        self.own_head: list[Any] = []  # once it has been looked for: the checkpoint's, or None, or why it is of no use
        self.shortlists = Shortlists()
        self._of_drafters = weakref.WeakKeyDictionary[Any, GraphCache]()
        self._may_be_full = False
        self._last_look: tuple[Callable[[], Guards | None], int] = (lambda: None, 0)  # and when it began

    def of_drafter(self, drafter: Any) -> "GraphCache":
        """A draft model's or head's graphs hold its weights, and so must go when it does."""
        return self._of_drafters.get(drafter) or self._of_drafters.setdefault(drafter, GraphCache(self))

    def guards_for(self, model: Any, device: torch.device, began: int, *, watch: bool, trust: bool) -> Guards:
        """If another thread has looked the model over since this call `began`, that serves both."""
        if (
            not watch
            and (last := self._last_look)[1] > began
            and (known := last[0]())
            and known.serve(model, device, trust=trust)
        ):
            return known
        now = next(self.clock)
        guards = Guards(model, device, watch=watch, trust=trust)
        self._last_look = weakref.ref(guards), now
        return guards

    def state_for(self, key: object) -> ModelState:
        if (states := self.states) and states[0].key == key:  # without waiting for another thread's capture
            return states[0]
        with graphs.lock:
            state = next((each for each in self.states if each.key == key), None) or ModelState(key)
            self.states = [state, *(each for each in self.states if each is not state)]
            if len(self.states) > MOST_STATES:
                with graphs.releasing():
                    del self.states[-1], states
            return state

    def _steps(self) -> list[tuple[StepGraph, ModelState]]:
        return [(step, state) for state in self.states for step in state.steps.values()]

    def capture(self, step: StepGraph, compute: Callable[[], torch.Tensor], logits: torch.Tensor) -> None:
        """Under the graphs' lock. `compute` must have run before, and given these `logits`."""
        step.large_bytes = logits.nbytes * (logits.nbytes > LARGE_BYTES)
        small = (each.graph for each, _ in self._steps() if not each.large_bytes and each.device == step.device)
        beside = None if step.large_bytes else next(small, None)
        self._may_be_full = True
        with contextlib.suppress(torch.OutOfMemoryError):
            step.graph = graphs.Graph(lambda split: compute(), step.device, beside)
            return
        prefix_cache.give_way(step.device)
        torch.cuda.empty_cache()  # which the allocator cannot do for itself during a capture
        step.graph = graphs.Graph(lambda split: compute(), step.device, beside)

    def put(self, state: ModelState, step: StepGraph) -> None:
        with graphs.lock:
            step.last_used, self._may_be_full = next(self.clock), True
            state.add(step)

    def trim(self, since: int) -> None:
        """Large graphs that have been used `since` this time of the `clock` stay."""
        if not self._may_be_full:
            return
        with graphs.lock:
            steps = sorted(self._steps(), key=lambda each: each[0].last_used)
            count, size, evicted = len(steps), sum(step.large_bytes for step, _ in steps), []
            for step, state in steps:
                if count > MOST_GRAPHS or (size > MOST_BYTES and step.large_bytes and step.last_used < since):
                    count, size = count - 1, size - step.large_bytes
                    evicted.append((step.shape, state))
            self._may_be_full = size > MOST_BYTES
            if evicted:
                del steps, step
                with graphs.releasing():
                    for shape, state in evicted:
                        del state.steps[shape]

    def clear(self) -> None:
        """When memory has run out: for the model and all its drafters. The analysis stays."""
        owner = self._owner() or self
        owner.prefixes.clear()
        owner.shortlists = Shortlists()
        with graphs.lock:
            for state in (state for each in (owner, *owner._of_drafters.values()) for state in each.states):
                state.steps.clear()
