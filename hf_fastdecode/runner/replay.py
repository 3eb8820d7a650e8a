"""One call's side of the replayed forward: its limits, its report, its cache, and its fallback to the eager forward."""

import sys
import threading
from typing import Any

import numpy as np
import torch

from ..cache import stock_caches
from ..cache.kv_cache import KVCache
from ..cache.pages import Layer
from ..cache.states import StateSlots
from ..cache.tripwire import Tripwire
from ..fallbacks import Code, Fallback, Unsupported
from ..hf import loops
from ..model import reasons
from ..model.spec import ModelSpec
from .eager import Fed, Forward
from .graph_runner import GraphRunner
from .heads import HeadRunner
from .model_runner import Subset
from .setup import Setup

MOST_SHARED = 16  # samples of a prompt that read it together
_TOUCHED = Fallback(Code.CALLBACK, "a processor, stopping criterion or streamer used the cache that was passed in")


class ReplayedForward(Forward):
    """A subclass sets the fields below. `inputs` stay as given until the cache is handed back."""

    share: int  # the most rows in a segment
    _dtypes: tuple[stock_caches.Dtypes, ...]
    _prompt_length: int  # in stock's cache
    _prefilled: Any = None  # the cache that the KV cache has imported, or a blank one
    _widest = 0  # of its verify steps, if it takes those
    _head: HeadRunner | None = None
    _first_states: StateSlots | None = None  # of a passed cache, before those steps

    def __init__(
        self, graphs: GraphRunner, config: Any, inputs: dict[str, Any], rows: int, setup: Setup, spec: ModelSpec
    ) -> None:
        super().__init__(graphs.model, config, inputs, sampling=False)
        self._graphs, self._setup, self.spec, self._rows = graphs, setup, spec, rows
        self.runner = None  # its own, or that of the engine which it shares
        self.most_steps = sys.maxsize
        self.is_replayed = False  # whether some step has had a graph, or would have on a GPU
        self.is_eager = False  # whether it has fallen back
        self._steps = self._committed = 0
        self._running: tuple[np.ndarray, np.ndarray, int, Subset | None] | None = None  # for `reorder`
        self._tripwire: Tripwire | None = None
        self._lock = threading.RLock()  # A callback may leave the cache to another thread, which then falls back.
        self._slow: tuple[str, ...] = ()  # reasons that were known before the prefill

    def _limit_steps(self, steps: float, limit: Fallback) -> None:
        self.limit = limit
        self.most_steps = int(steps) if steps < self._setup.steps else sys.maxsize  # Late rows take the call past it.

    def _note_step(self, *, has_graph: bool) -> None:
        """Brings the report up to date. `has_graph` says whether a step of this kind is captured, if nothing fails."""
        self.shared_cache, failure = True, (self._graphs if self.runner is None else self.runner.graphs).failure
        self.is_replayed |= has_graph and not failure
        self.cuda_graph = self.is_replayed and (self._setup.captures or self._setup.is_dry_run)
        if failure is not None and (reason := reasons.ran_without_graph(failure)) not in self.reasons:
            self.reasons, self.replay_gap = (*self._slow, reason), "eager steps"
            self._setup.on_eager(str(failure), reason)
        elif self.replay_gap != "eager steps":
            without_graph = reasons.ON_CPU if self.is_replayed else reasons.ONE_TOKEN
            self.reasons = self._slow if self.cuda_graph else (without_graph, *self._slow)
            self.replay_gap = None if self.is_replayed else "no step"

    def check_step(self, ids: torch.Tensor) -> None:
        """Before each step. Raises `Unsupported` if it must fall back instead."""
        self._unwatch_cache()
        if self.is_eager:
            raise Unsupported(_TOUCHED)
        if self._steps >= self.most_steps:
            raise Unsupported(self.limit)

    def count_step(self, tokens: int) -> None:
        assert self.runner is not None
        self._steps, self.decode_tokens = self._steps + 1, self.decode_tokens + tokens
        if self.runner.details is not None:
            self.details.append(self.runner.details)
        if not self.is_replayed or self.runner.graphs.failure:
            self._note_step(has_graph=True)
        self.can_run_ahead = True
        self._watch_cache()

    def has_model_changed(self) -> bool:
        return not self.is_eager and not self._graphs.guards.still_hold()

    def allow_drafts(self, ids: torch.Tensor) -> None:
        if self.most_steps < sys.maxsize:
            text = f"it may fall back to the model's own forward, once {self.limit}"
            raise Unsupported(Fallback(Code.LENGTH, text, "lower the call's limit"))

    @property
    def layers(self) -> tuple[Layer, ...]:
        """Of the KV cache, once it has allowed drafts."""
        return self.spec.sizes.layers if self.runner is None else self.runner.kv.layers  # type: ignore[union-attr]

    def prove_taps(self, taps: tuple[int, ...]) -> None:
        """Raises `Unsupported` unless its step can keep these hidden states for a head."""
        assert self.spec.step is not None
        self._graphs.proof_for(self.spec.step.form._replace(taps=taps, own_lengths=False))

    def begin_drafts(self, widest: int, head: HeadRunner | None = None) -> None:
        """From now on it takes only verify steps, of up to so many tokens a row."""
        self._widest, self._head = widest, head
        if self.runner is None:
            return
        if head is not None and head.layer is not None:
            self.runner.kv.add_pool(head.layer)
        self.runner.head = head
        self.runner.kv.has_changed = True  # Earlier steps' graphs do not keep the hidden states that a head reads.
        if (states := self.runner.kv.states) is not None:
            self._first_states = states if self._setup.visibility.cache_was_passed else None
            self.runner.kv.states = states.for_drafts(widest)

    def _watch_cache(self) -> None:
        """Until the next step. A callback that touches a passed cache must find it as in stock, and may change it."""
        if not (self._setup.visibility.cache_was_passed and self._setup.visibility.runs_code):
            return
        device, is_inference = self._graphs.device, torch.is_inference_mode_enabled()
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

        def on_touch() -> None:
            with self._lock, torch.cuda.stream(stream), torch.inference_mode(is_inference), torch.no_grad():
                if self._tripwire is not None:
                    self.fall_back(_TOUCHED, lambda steps: [])

        with self._lock:
            self._tripwire = Tripwire(stock_caches.objects_of(self.cache), on_touch)
            self._tripwire.arm()

    def _unwatch_cache(self) -> None:
        with self._lock:
            if self._tripwire is not None:
                self._tripwire.disarm()
                self._tripwire = None

    def fall_back(self, cause: Fallback | Unsupported, fed: Fed) -> None:
        """From now on it is the eager forward, on stock's cache and with all rows."""
        self._unwatch_cache()
        if self.is_eager:
            return
        steps = self._steps
        reason = reasons.ran_eagerly(cause, steps + 1 if steps else 0)
        self.reasons, self.replay_gap = (*(self.reasons if steps else ()), reason), "eager steps"
        self.shared_cache, self.cuda_graph = steps > 0, self.cuda_graph and steps > 0
        self._hand_back(steps, fed, lazily=False)
        self.is_eager, self.can_run_ahead, self.can_share = True, False, False
        for _ in range(steps + 1):
            self.inputs = loops.carry_over(self.model, {}, self.inputs)
        self._setup.on_eager(str(cause), reason)

    def reorder(self, parents: torch.Tensor, slots: np.ndarray) -> None:
        with self._lock:
            if self.runner is None:
                return super().reorder(parents, slots)
            kv = self.runner.kv
            if self._running is None or self._running[0] is not kv.sequences or self._running[1] is not slots:
                rows = np.flatnonzero(np.isin(kv.sequences, slots))
                subset = Subset(slots, kv.sequences[rows], kv.device) if 0 < len(rows) < len(slots) else None
                self._running = kv.sequences, slots, rows[0] if len(rows) else -1, subset
            *_, first, subset = self._running
            if first >= 0:
                kv.reorder(parents if subset is None else subset.nearest[parents[subset.rows]], first)

    def commit(self, generated: int) -> None:
        self._committed = generated

    def finish(self, fed: Fed) -> None:
        self._unwatch_cache()
        if not self.is_eager:
            del self.details[self._committed + 1 :]
            if self._setup.visibility.cache:
                self._hand_back(self._committed, fed, lazily=not self._setup.visibility.cache_was_passed)

    def close(self) -> None:
        try:
            if self._setup.visibility.cache_was_passed and self.runner is not None:
                self.finish(lambda steps: [])
        finally:
            self.runner = None
            self._graphs.close()

    def _take_kv(self, generated: int, fed: Fed) -> KVCache:
        """One whose sequences are the call's rows, and that has at least so many generated tokens."""
        assert self.runner is not None
        kv, self.runner = self.runner.kv, None
        return kv

    def _hand_back(self, generated: int, fed: Fed, *, lazily: bool) -> None:
        kv = self._take_kv(generated, fed)
        self._graphs.close()
        if self._first_states is not None and not generated:
            kv.states = self._first_states
        elif kv.states is not None and generated < self._steps and not self._widest:
            kv.states.retreat()
        recurrence = self.spec.step.form.recurrence if self.spec.step else None
        sizes = (self._rows, kv.sequences, self._prompt_length, generated)
        shape = stock_caches.PaddedBatch(*sizes, self._dtypes, recurrence.keyed if recurrence else None)
        stock_caches.hand_back(kv, shape, self._prefilled, self.cache, lazily=lazily)
        self._prefilled = None
