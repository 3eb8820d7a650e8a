"""The forward of the stepwise route: stock's own prefill and inputs, with each later call of the model replayed.

All rows stay, in stock's order, and no Python runs past the end of the call. So hooks see what they see in stock.
"""

import contextlib
import sys
from typing import Any

import numpy as np
import torch

from ..fallbacks import Code, Fallback, Unsupported, because
from ..hf import loops
from ..model import reasons
from ..model.shadow import Shadow
from .eager import Fed, Forward
from .graph_runner import NO_MEMORY, GraphRunner, failure_of
from .replayer import Replayer
from .route import Kind, can_be_cut
from .setup import Setup


class StepwiseForward(Forward):
    """A model with a loop of its own calls `replay` in the model's place, and nothing else."""

    kind, most_steps = Kind.STEPWISE, sys.maxsize

    def __init__(
        self, graphs: GraphRunner, config: Any, inputs: dict[str, Any], setup: Setup, causes: tuple[Fallback, ...] = ()
    ) -> None:
        """`causes` say why the step cannot be replayed as a whole."""
        super().__init__(graphs.model, config, inputs, sampling=False)
        self._graphs, self._setup, self._causes, self._stack = graphs, setup, causes, contextlib.ExitStack()
        self._replayer: Replayer | None = None
        self._next: tuple[torch.Tensor, dict[str, Any]] | None = None  # ids, with inputs that have been prepared
        self._steps, self.is_eager = 0, False
        self._first_hooks = graphs.guards.hooked  # which may be gone after the prefill
        self.reasons, self.replay_gap, self.shared_cache = (reasons.ONE_TOKEN,), "no step", True
        if not setup.runs_hooks:
            self.model = self._stack.enter_context(
                contextlib.closing(Shadow(self.model, graphs.guards, bars=False))
            ).model

    def _fall_back(self, cause: Unsupported | Fallback) -> None:
        self.is_eager, steps = True, self._steps
        self._close_replayer(gives_back=True)
        reason = reasons.ran_eagerly(cause, steps + 1 if steps else 0)
        self.reasons, self.replay_gap = (*(self.reasons if steps else ()), reason), "eager steps"
        if not steps:
            self.shared_cache, self.cuda_graph, self.python_modules = False, False, ()
        self._setup.on_eager(str(cause), reason)

    def _open(self, inputs: dict[str, Any]) -> Replayer:
        try:
            replayer = Replayer(self._graphs, self._setup, inputs)
        except Unsupported as error:
            news = [each for each in error.args if not (self._causes and can_be_cut((each,)))]
            raise Unsupported(*self._causes, *news) from None
        except Exception as error:  # The model and its cache are still as they were.
            raise Unsupported(*self._causes or [failure_of(error, "preparing the step")]) from None
        self.shared_cache, self.python_modules, self.replay_gap = replayer.has_pages, replayer.modules, None
        self.most_steps, self.limit = int(min(replayer.most_steps, sys.maxsize)), replayer.limit
        self.cuda_graph = self._setup.captures or self._setup.is_dry_run
        self.reasons = () if self.cuda_graph else (reasons.ON_CPU,)
        if replayer.modules:
            self.reasons += (reasons.ran_in_python(replayer.modules, because(replayer.causes)),)
        elif causes := [each for each in self._causes if each.code is Code.STEP]:
            self.reasons += (reasons.ran_on_the_whole_batch(because(causes)),)
        return replayer

    def _prepare(self, inputs: dict[str, Any]) -> None:
        try:
            self._replayer = self._replayer or self._open(inputs)
            self._replayer.prepare(inputs)
            return
        except Unsupported as error:
            cause = Unsupported(*error.args)
        except torch.OutOfMemoryError:
            cause = Unsupported(NO_MEMORY)
        self._fall_back(cause)

    def replay(self, *, is_prepared: bool = False, **inputs: Any) -> Any:
        """`model(**inputs)`, for a decode step."""
        if not (self.is_eager or is_prepared):
            self._prepare(inputs)
        if (replayer := self._replayer) is None:
            return self.model(**inputs)
        output = replayer(inputs)
        if replayer.stop is not None:
            self._fall_back(replayer.stop)
        self._steps += 1
        return output

    def allow_drafts(self, ids: torch.Tensor) -> None:
        text = "hooks or other Python must see every step"
        raise Unsupported(*self._causes or [Fallback(Code.USER_CODE, text)])

    def look_ahead(self, ids: torch.Tensor) -> None:
        """Should anything be amiss, the step itself finds that out, since the call may turn out to have ended."""
        if self._replayer is not None and not self._setup.visibility.runs_code and not self._replayer.has_own_steps:
            inputs = loops.next_inputs(self.model, ids, self.inputs) | {"return_dict": True}
            with contextlib.suppress(Unsupported, torch.OutOfMemoryError):
                self._replayer.prepare(inputs)
                self._next = ids, inputs

    def _decode(self, ids: torch.Tensor) -> Any:
        prepared, self._next = self._next, None
        if prepared is not None and prepared[0] is ids:
            return self.replay(is_prepared=True, **prepared[1])
        return self.replay(**loops.next_inputs(self.model, ids, self.inputs) | {"return_dict": True})

    def reorder(self, parents: torch.Tensor, slots: np.ndarray) -> None:
        if self._replayer is None or not self._replayer.reorder(parents):
            super().reorder(parents, slots)

    def _close_replayer(self, *, gives_back: bool) -> None:
        if (replayer := self._replayer) is not None:
            self._replayer = self._next = None
            replayer.close(gives_back=gives_back)

    def finish(self, fed: Fed) -> None:
        if self._replayer is not None:
            may_be_kept = self._replayer.may_have_shown_cache or self._first_hooks != self._graphs.guards.hooked
            self._close_replayer(gives_back=self._setup.visibility.cache or may_be_kept)

    def close(self) -> None:
        with self._stack, contextlib.closing(self._graphs):
            self.finish(lambda steps: [])
            self.model = self._graphs.model
