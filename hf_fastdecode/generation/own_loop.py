"""Replays the forward inside a decoding loop of the model's own, such as CSM's.

Such a loop asks for a compiled forward if it is told that one would do. It gets the stepwise route's instead.
"""

from dataclasses import replace
from typing import Any

from ..runner.graph_runner import GraphRunner
from ..runner.setup import Setup
from ..runner.stepwise import StepwiseForward
from .report import Run


class OwnLoop:
    def __init__(self, model: Any, config: Any, setup: Setup) -> None:
        self._forward = StepwiseForward(GraphRunner(model, "", model.device, setup), config, {}, setup)
        self.replay = self._forward.replay

    def close(self, run: Run) -> Run:
        """Returns the report of the whole call."""
        (forward := self._forward).close()
        run = replace(
            run, cuda_graph=forward.cuda_graph, shared_cache=forward.shared_cache, _replay_gap=forward.replay_gap
        )
        return replace(run, python_modules=forward.python_modules, reasons=(*run.reasons, *forward.reasons))
