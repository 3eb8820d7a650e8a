"""Decode steps on the paged KV cache, replayed as CUDA graphs. They hand over to the eager forward where they must."""

import contextlib
import sys
import threading
from typing import Any

import numpy as np
import torch

from ..cache import stock_caches
from ..cache.kv_cache import KVCache
from ..cache.states import State
from ..cache.tripwire import Tripwire
from ..fallbacks import Code, Fallback, Unsupported
from ..hf import loops
from ..model import quirks, reasons, rope
from ..model.details import Recorder
from ..model.proof import Proof
from ..ops.devices import upload
from ..ops.drafts import Window
from .eager import Forward
from .graph_runner import CHANGED, NO_MEMORY, GraphRunner
from .step_graph import StepGraph, decode_shape, verify_shape

MOST_SHARED = 16  # samples of a prompt that read it together
_FEWEST_ROWS = 16  # A smaller graph is hardly quicker, unless it has one row.
_FEWEST_PACED = 32  # tokens
_CACHE_TOUCHED = Fallback(
    Code.CALLBACK, "a processor, stopping criterion or streamer used the cache that was passed in"
)


class _Subset:
    """Some rows of a batch, in their order."""

    def __init__(self, rows: np.ndarray, total: int, device: torch.device) -> None:
        self.rows = upload(rows, device)
        self.nearest = upload(np.maximum(rows.searchsorted(np.arange(total), "right") - 1, 0), device)


class ReplayedForward(Forward):
    """A subclass prefills, and sets the fields below. `inputs` stay as given until the cache is handed back."""

    kv: KVCache
    _proof: Proof
    _vocab: int
    _share: int  # the most rows in a segment
    _dtypes: tuple[stock_caches.Dtypes, ...]
    _prompt_length: int  # in stock's cache
    _first_positions: np.ndarray | None  # for each row of the call, on any axes, less those of its pages
    _prefilled: Any = None  # the cache that `kv` borrows from
    _states: tuple[State, ...] = ()

    def __init__(self, config: Any, inputs: dict[str, Any], rows: int, runner: GraphRunner) -> None:
        super().__init__(runner.model, config, inputs, sampling=False)
        self._runner, self._setup, self._rows = runner, runner.setup, rows
        self._recorder: Recorder | None = None
        self.running = self._loop_rows = np.arange(rows)  # The loop may keep rows that have been dropped here.
        self.most_steps = sys.maxsize
        self.is_replayed = False  # whether some step has had a graph, or would have on a GPU
        self._steps = self._committed = self._bound_at = self._most_rows = self._most_segments = 0
        self._step: StepGraph | None = None
        self._subset: _Subset | None = None
        self._is_eager = False
        self._tripwire: Tripwire | None = None
        self._lock = threading.RLock()  # A callback may leave the cache to another thread, which then hands over.
        self._kept: torch.Tensor | None = None  # the rows that the loop had left at a hand-over, unless it had all
        self._is_vouched_for = False  # whether the guards have been checked for the next step
        self._slow: tuple[str, ...] = ()  # reasons that were known before the prefill

    def _limit_steps(self, furthest: int) -> None:
        """`furthest` is the highest position in the first step."""
        (positions, length), runner = self._proof.limits, self._runner
        unchanged = rope.follow(runner.guards.rope_modules, runner.graphs.observations, furthest)
        room = {
            "the sequences have reached the model's last position": min(
                positions - furthest, length - self._prompt_length
            ),
            "the rotary embedding changes with the length": unchanged - furthest,
        }
        if (drop := quirks.cache_drop(self.model.config)) and self._prompt_length <= drop[1]:
            room = {f"the sequences have reached the config's `{drop[0]}`": drop[1] - self._prompt_length, **room}
        self._limit, steps = min(room.items(), key=lambda each: each[1])
        self.most_steps = int(steps) if steps < self._setup.steps else sys.maxsize  # Late rows take the call past it.
        self.needs_all_rows = self._setup.watch or self.most_steps < sys.maxsize

    def check_length(self, steps: int) -> None:
        """Whether another step may follow so many."""
        if steps >= self.most_steps:
            raise Unsupported(Fallback(Code.LENGTH, self._limit))

    def _note_step(self, *, has_graph: bool) -> None:
        """Brings the report up to date. `has_graph` says whether a step of this kind is captured, if nothing fails."""
        self.shared_cache, failure = True, self._runner.failure
        self.is_replayed |= has_graph and not failure
        self.cuda_graph = self.is_replayed and self._setup.captures
        self.replay_gap = "eager steps" if failure else None if self.is_replayed else "no step"
        if failure is None:
            without_graph = reasons.ON_CPU if self.is_replayed else reasons.ONE_TOKEN
            self.reasons = self._slow if self.cuda_graph else (without_graph, *self._slow)
        elif (reason := reasons.ran_without_graph(failure)) not in self.reasons:
            self.reasons = (*self._slow, reason)
            self._setup.on_eager(str(failure), reason)

    def _positions(self, lengths: np.ndarray) -> np.ndarray:
        return lengths if self._first_positions is None else lengths + self._first_positions[..., self.running]

    def _bind(self) -> StepGraph:
        """Points the smallest graph that has room at the running rows."""
        kv = self.kv
        segments = kv.segments(self._share)
        self._most_rows, self._most_segments = max(self._most_rows, len(kv)), max(self._most_segments, len(segments))
        rows = 1 if len(kv) == 1 else max(len(kv), min(self._most_rows, _FEWEST_ROWS))
        sizes = (rows, self._most_segments, self._share)
        step = self._runner.step(
            decode_shape(kv.layers, *sizes, self._proof.form, imported=self._prefilled is not None)
        )
        step.bind(kv, segments, self._positions(kv.lengths), length=self._prompt_length + self._steps)
        kv.has_changed, self._bound_at = False, self._steps
        return step

    def _decode(self, tokens: torch.Tensor, ended: torch.Tensor | None = None) -> torch.Tensor:
        self.check_length(self._steps)
        self.kv.make_room()
        try:
            if self.kv.states is not None:
                self.kv.states.make_room()
        except torch.OutOfMemoryError:  # Stock needs half as much.
            raise Unsupported(NO_MEMORY) from None
        if self._step is None or self.kv.has_changed or self._step.shape.geometry.verifies:
            self._step = self._bind()
        self._step.feed(self.kv, tokens, self._steps - self._bound_at, self._vocab)
        if ended is not None:
            self._step.mute(ended)
        if self._recorder and (
            scores := self._recorder.room_for_scores(self.kv, self._prompt_length + self._steps + 1)
        ):
            self._step.record(scores)
        return self._runner.run(self._step)[: len(tokens)]

    def _before_first_step(self, ids: torch.Tensor, tokens: torch.Tensor) -> None:
        pass

    def _subset_for(self, rows: int) -> _Subset | None:
        """None unless the loop still has rows that were dropped here."""
        if rows == len(self.kv):
            return None
        self._subset = self._subset or _Subset(self._loop_rows.searchsorted(self.running), rows, self.kv.device)
        return self._subset

    def _replay(self, ids: torch.Tensor) -> torch.Tensor:
        subset, tokens = self._subset_for(len(ids)), ids.select(1, -1)
        tokens = tokens if subset is None else tokens[subset.rows]
        if not self._steps:
            self._before_first_step(ids, tokens)
        ended, self.ended = self.ended if self._proof.expert_bytes else None, None
        logits = self._decode(tokens, ended if subset is None or ended is None else ended[subset.rows])
        vouched_for, self._is_vouched_for = self._is_vouched_for, False
        if not vouched_for and not self._runner.is_unchanged():  # while the device works
            raise Unsupported(CHANGED)
        if self._recorder and self._step:
            self.details.append(self._recorder.collect(self._step.hidden, self._step.shape.tokens, len(tokens)))
        self.kv.advance()
        self._steps += 1
        self.decode_tokens += len(tokens)
        if self._steps == 1 or self._runner.failure:
            self.can_drop_rows = True
            self._note_step(has_graph=True)
        return logits if subset is None else logits.index_select(0, subset.nearest)  # nobody sees a dropped row's

    def begin_paced(self, ids: torch.Tensor) -> None:
        if self.most_steps < sys.maxsize:
            raise Unsupported(
                Fallback(
                    Code.LENGTH,
                    f"it may hand over to the model's own forward, once {self._limit}",
                    "lower the call's limit",
                )
            )

    def _bind_paced(self, width: int, cached: np.ndarray) -> StepGraph:
        kv, proof = self.kv, self._proof
        self._most_rows = max(self._most_rows, len(kv))
        rows = 1 if len(kv) == 1 else max(len(kv), min(self._most_rows, _FEWEST_PACED // width))
        kinds = {"imported": self._prefilled is not None, "reads_length": proof.reads_length}
        step, origins = (
            self._runner.step(verify_shape(kv.layers, rows, width, proof.form, **kinds)),
            kv.lengths - cached,
        )
        step.bind(kv, kv.runs(width, origins), self._positions(origins).repeat(width, -1), length=self._prompt_length)
        kv.has_changed = False
        return step

    def _decode_paced(self, window: Window, cached: np.ndarray, *, capture: bool = True) -> torch.Tensor:
        (rows, width), step = window.tokens.shape, self._step
        if (
            step is None
            or self.kv.has_changed
            or not step.shape.geometry.verifies
            or step.shape.geometry.share != width
        ):
            step = self._step = self._bind_paced(width, cached)
        step.feed_window(window, self._vocab)
        if self._proof.expert_bytes:
            step.mute(window.tokens.view(-1) < 0)
        return self._runner.run(step, capture=capture)[: rows * width].unflatten(0, (rows, width))

    def step_paced(self, window: Window, cached: np.ndarray) -> torch.Tensor:
        """The logits of (row, token). `kv` must have room, and counts `cached` generated tokens of each running row.

        It does not advance `kv`: only the draws tell how many of the tokens stay.
        """
        logits = self._decode_paced(window, cached)
        self.decode_tokens += window.tokens.numel()
        self._note_step(has_graph=True)
        return logits

    @property
    def has_experts(self) -> bool:
        return bool(self._proof.expert_bytes)

    def step(self, ids: torch.Tensor) -> torch.Tensor:
        self._unwatch_cache()
        if not self._is_eager:
            try:
                return self._watch_cache(self._replay(ids))
            except Unsupported as error:
                cause = Unsupported(*error.args)  # without the traceback, which holds tensors
            self._kept = upload(self.running, ids.device) if len(ids) < self._rows else None
            self._hand_over(cause)
        if self._kept is None:
            return super().step(ids)
        return super().step(ids.new_zeros(self._rows, ids.shape[1]).index_copy_(0, self._kept, ids))[self._kept]

    def _watch_cache(self, logits: torch.Tensor) -> torch.Tensor:
        """Until the next step. A callback that touches a passed cache must find it as in stock, and may change it."""
        if not (self._setup.cache_was_passed and self._setup.watch):
            return logits
        logits = logits.clone()  # The graph that holds them goes back to the model at a hand-over.
        stream = torch.cuda.current_stream(logits.device) if logits.is_cuda else None
        is_inference = torch.is_inference_mode_enabled()

        def on_touch() -> None:
            with self._lock, torch.cuda.stream(stream), torch.inference_mode(is_inference), torch.no_grad():
                if self._tripwire is not None:
                    self._hand_over(_CACHE_TOUCHED)

        with self._lock:
            self._tripwire = Tripwire(stock_caches.objects_of(self.cache), on_touch)
            self._tripwire.arm()
        return logits

    def _unwatch_cache(self) -> None:
        with self._lock:
            if self._tripwire is not None:
                self._tripwire.disarm()
                self._tripwire = None

    def _hand_over(self, cause: Fallback | Unsupported) -> None:
        self._unwatch_cache()
        steps = self._steps
        reason = reasons.ran_eagerly(cause, steps + 1 if steps else 0)
        self.reasons = (*(self.reasons if steps else ()), reason)
        self.shared_cache, self.cuda_graph = steps > 0, self.cuda_graph and steps > 0
        self.replay_gap = "eager steps"
        self._hand_back(steps, lazily=False)
        self._is_eager, self.can_drop_rows, self.needs_all_rows = True, False, True
        self.running = np.arange(self._rows)
        for _ in range(steps + 1):
            self.inputs = loops.carry_over(self.model, {}, self.inputs)
        self._setup.on_eager(str(cause), reason)

    def sampling_steps(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def keep(self, kept: np.ndarray) -> None:
        self.kv.keep(kept)
        self.running, self._subset = self.running[kept], None

    def reorder(self, parents: torch.Tensor) -> None:
        with self._lock:
            if self._is_eager:
                return super().reorder(parents)
            subset = self._subset_for(len(parents))
            self.kv.reorder(parents if subset is None else subset.nearest[parents[subset.rows]])

    def can_run_ahead(self) -> bool:
        self._is_vouched_for = self.can_drop_rows and self._steps < self.most_steps and self._runner.is_unchanged()
        return self._is_vouched_for

    def commit(self, generated: int | None = None) -> None:
        self._committed = self._steps if generated is None else generated

    def finish(self) -> None:
        self._unwatch_cache()
        passed = self._setup.cache_was_passed
        if "kv" in vars(self):
            del self.details[self._committed + 1 :]
            if passed or self._setup.cache_is_returned:
                self._hand_back(self._committed, lazily=not passed)

    def close(self) -> None:
        if self._setup.cache_was_passed:
            self.finish()

    def _hand_back(self, generated: int, *, lazily: bool) -> None:
        kv = vars(self).pop("kv")
        self._runner.close()
        if kv.states is not None and generated < self._steps:
            kv.states.retreat()
        sizes = (self._rows, self.running, self._prompt_length, generated)
        shape = stock_caches.PaddedBatch(*sizes, self._dtypes, self._states)
        stock_caches.hand_back(kv, shape, self._prefilled, self.cache, lazily=lazily)
        self._prefilled = self._step = None
