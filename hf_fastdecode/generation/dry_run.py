"""A call that takes every decision that it would take on an NVIDIA GPU, and then stops."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import torch

from ..beams.settings import SearchSettings
from ..engine.request import Request
from ..fallbacks import Code, Fallback, Unsupported
from ..hf import quantisers
from ..model import reasons
from ..ops import backend
from ..ops.beams import backend_for_search
from ..runner.eager import Forward
from ..runner.graph_cache import GraphCache
from ..runner.guided import GuidedForward
from ..runner.opening import open_forward
from ..runner.replay import ReplayedForward
from ..runner.setup import Setup
from ..runner.stepwise import StepwiseForward
from .call import Call, Needing, Options
from .decoding import Decoding
from .keywords import vocabulary_of
from .report import Run
from .reporting import completed


class Decided(Exception):
    """Ends an intercepted call."""


class _Eager(Exception):
    """Carries the reason why the forward would run eagerly."""


@dataclass
class Muted:
    """Takes a streamer's place while stock would hand it the prompt."""

    streamer: Any

    def put(self, tokens: torch.Tensor) -> None:
        pass


def _stop_before_eager(cause: str, reason: str) -> None:
    raise _Eager(reason)


def _take_a_step(forward: ReplayedForward | StepwiseForward, ids: torch.Tensor) -> None:
    if isinstance(forward, StepwiseForward | GuidedForward):
        forward.step(ids)
        return None
    try:
        forward.check_step(ids)
    except Unsupported as error:
        return forward.fall_back(error, lambda steps: [])
    assert forward.runner is not None
    (kv := forward.runner.kv).make_room()
    kv.states = kv.states and kv.states.for_drafts(0)  # It is a plain step, whatever the call would take.
    forward.runner.decode(np.arange(len(ids)), ids[:, -1], forward.share)
    forward.count_step(len(ids))


class Intercepted(Call):
    """A call that gives no output. It ends with `Decided`, at the latest where the stock loop would begin."""

    is_decided = False

    def generate(self, stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns None, because PEFT removes the hooks that it sets around a call only if that returns."""
        try:
            return super().generate(stock, args, kwargs)
        except Decided:
            if self.intake.wrapper:  # which would go on to use the output
                raise
            return None

    def fall_back(self, fallbacks: list[Fallback], device: torch.device, *needing: Needing) -> None:
        super().fall_back(fallbacks, device, *needing)
        self._end()

    def decode(self, *args: Any, **inputs: Any) -> Any:
        if isinstance(muted := inputs.get("streamer"), Muted):
            inputs["streamer"] = muted.streamer
        return super().decode(*args, **inputs)

    def _prefix_cache(self, device: torch.device) -> None:
        return None

    def _end(self) -> NoReturn:
        self.is_decided = True
        raise Decided


class DryRun(Intercepted):
    """It calls no processor, stopping criterion or streamer, and draws nothing.

    Where no fallback shows beforehand, it runs the prefill and checks one step of the PyTorch reference against it.
    """

    _may_repack = False

    def __init__(self, model: Any, options: Options | None) -> None:
        options = options or Options()
        super().__init__(model, Options(options.fast_forward, trust_code=options.trust_code), GraphCache())

    def _backend(self, device: torch.device) -> backend.Backend:
        if device.type == "cuda":
            return backend.choose(device, probes=True)
        return backend.load("torch")._replace(name="triton")

    def _is_slow(self, cause: str, reason: str, device: torch.device) -> None:
        self._decline()

    @staticmethod
    def _warn(model: Any, cause: str, reason: str, *outcome: str) -> None:
        pass

    def _device_fallback(self, device: torch.device) -> Fallback | None:
        if "cuda" in (device.type, self.model.device.type):
            return super()._device_fallback(device)
        text = "on a GPU transformers may give this checkpoint's MXFP4 to the Hub's kernels"
        return (
            Fallback(Code.WEIGHTS, text, quantisers.MXFP4_REMEDY)
            if quantisers.would_use_hub_kernels(self.model)
            else None
        )

    def _run_fused(self, decoding: Decoding, request: Request, inputs: dict[str, Any], setup: Setup) -> Any:
        plan, ids = request.plan, request.prompts
        vocab = vocabulary_of(self.model) or 1
        plan.fit(ids.new_empty(0, vocab), ids)
        if setup.beams:
            search = SearchSettings.of(self.keywords.scorer(decoding.config))
            width = search.beams // search.groups
            plan.backend = backend_for_search(plan.backend, width, width, vocab)
        run = Run("fused", plan.backend.name)
        try:
            if self.options.fast_forward:
                setup = setup._replace(
                    backend=backend.load("torch"),
                    captures=False,
                    is_dry_run=True,
                    runs_hooks=False,
                    on_eager=_stop_before_eager,
                )
                run = self._try_forward(run, request, decoding.config, inputs, setup)
        except _Eager as reason:
            run = replace(run, reasons=(str(reason),))
        if not (run.shared_cache or run.python_modules):
            with contextlib.ExitStack() as stack:
                self._speculation(Forward(self.model, decoding.config, inputs, sampling=False), request, setup, stack)
        run = replace(run, reasons=(*run.reasons, *request.reasons))
        self.run = completed(run, plan, self.model, ())
        self._end()

    def _try_forward(self, run: Run, request: Request, config: Any, inputs: dict[str, Any], setup: Setup) -> Run:
        ids = request.prompts
        with contextlib.ExitStack() as stack:
            forward = open_forward(self.model, config, inputs, ids, setup, self._device_fallback(ids.device))
            stack.callback(forward.close)
            assert isinstance(forward, ReplayedForward | StepwiseForward)
            self._note_guidance(forward, request)
            speculation = self._speculation(forward, request, setup, stack)
            logits, later = forward.prefill(ids), []
            if setup.steps:
                _take_a_step(forward, torch.cat([ids, logits[: len(ids)].argmax(1, keepdim=True)], 1))
                if forward.most_steps < min(setup.steps, request.stopping.stated_length - ids.shape[1] - 1):
                    later.append(reasons.ran_eagerly(forward.limit, forward.most_steps + 1))
        gap = "eager steps" if later or forward.runs_guidance else forward.replay_gap
        return replace(
            run,
            drafter=speculation.stats.drafter if speculation else None,
            cuda_graph=forward.cuda_graph,
            shared_cache=forward.shared_cache,
            python_modules=forward.python_modules,
            reasons=(*forward.reasons, *later),
            _replay_gap=gap,
        )
