"""A call that takes every decision that it would take on an NVIDIA GPU, and then stops."""

from collections.abc import Callable
from typing import Any

import torch

from ..beams.settings import SearchSettings
from ..ops import backend
from ..ops.beams import backend_for_search
from . import report
from .call import Call, Options
from .forward import Setup, SharedForward, Shelf, Unsupported, choose_forward, device_obstacle
from .plan import Plan
from .stopping import Stopping


class Decided(Exception):
    """Ends a rehearsal, whose `run` is then known."""


class _Eager(Exception):
    """Carries the reason why the forward would run eagerly."""


def _stop_before_eager(cause: str, tokens: int) -> None:
    raise _Eager(report.ran_eagerly(cause, tokens))


class Rehearsal(Call):
    """It calls no processor, stopping criterion or streamer, and draws nothing.

    Where no obstacle shows beforehand, it runs the prefill and checks one step of the PyTorch reference against it.
    """

    def __init__(self, model: Any, options: Options | None) -> None:
        super().__init__(model, Options(fast_forward=options is None or options.fast_forward), Shelf())

    def generate(self, stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns None, because PEFT removes the hooks that it sets around a call only if that returns."""
        try:
            return super().generate(stock, args, kwargs)
        except Decided:
            if self._wrapper:  # which would go on to use the output
                raise
            return None

    def _backend(self, device: torch.device) -> backend.Backend:
        return backend.choose(device) if device.type == "cuda" else backend.Backend("triton", None)

    def _is_slow(self, cause: str, reason: str, device: torch.device) -> None:
        pass

    def fall_back(self, cause: str, device: torch.device, needing: list[str] | None = None) -> None:
        super().fall_back(cause, device, needing)
        raise Decided

    def _run_fused(
        self, plan: Plan, ids: torch.Tensor, criteria: Any, config: Any, streamer: Any, inputs: Any, setup: Setup
    ) -> Any:
        vocab = getattr(self.model.config.get_text_config(decoder=True), "vocab_size", 1)
        plan.fit(ids.new_empty(0, vocab), ids)
        if setup.beams:
            search = SearchSettings.of(self.keywords.scorer(config))
            width = search.beams // search.groups
            plan.backend = backend_for_search(plan.backend, width, width, vocab)
        reasons: tuple[str, ...] = ()
        used = (False, False)
        try:
            if self.options.fast_forward:
                setup = setup._replace(backend=backend.load("torch"), captures=False, on_eager=_stop_before_eager)
                reasons, used = self._try_forward(ids, Stopping(criteria).max_length, config, inputs, setup)
        except _Eager as reason:
            reasons = (str(reason),)
        self._report(plan, reasons, used)
        raise Decided

    def _try_forward(
        self, ids: torch.Tensor, max_length: int, config: Any, inputs: Any, setup: Setup
    ) -> tuple[tuple[str, ...], tuple[bool, bool]]:
        on_gpu = "cuda" in (ids.device.type, self.model.device.type)
        obstacle = device_obstacle(self.model, ids.device) if on_gpu else None
        forward = choose_forward(self.model, config, inputs, ids, setup, obstacle)
        assert isinstance(forward, SharedForward)
        steps = max_length - ids.shape[1] - 1
        try:
            logits = forward.prefill(ids)
            if steps < 1:
                return forward.reasons, (False, True)
            forward.step(torch.cat([ids, logits.argmax(1, keepdim=True)], 1))
            forward.check_length(steps - 1)
        except Unsupported as cause:
            return (report.ran_eagerly(str(cause), forward.most_steps + 1),), (True, True)
        finally:
            forward.close()
        return (), (True, True)
