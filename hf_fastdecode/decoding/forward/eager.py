"""The forward that stock runs."""

from typing import Any

import torch

from ... import compat


class Forward:
    """Calls the model exactly as stock's loops do, so the logits have the same bits."""

    cuda_graph = shared_cache = False  # whether they were used
    reasons: tuple[str, ...] = ()  # and if not, why

    def __init__(self, model: Any, config: Any, inputs: dict[str, Any], *, sampling: bool) -> None:
        """`sampling` for what only stock's sampling loop does: compiling the step, and in 4.57 chunking the prompt."""
        self.model, self.config, self.inputs, self._sampling = model, config, inputs, sampling
        self._call = compat.sampling_forward(model, config, inputs) if sampling else model

    def _logits(self, outputs: Any, ids: torch.Tensor) -> torch.Tensor:
        self.inputs = compat.carry_over(self.model, outputs, self.inputs)
        logits = outputs.logits
        # A view would keep the logits of every position alive.
        return logits.select(1, -1).to(ids.device, copy=logits.shape[1] > 1)

    def prefill(self, ids: torch.Tensor) -> torch.Tensor:
        return self._logits(compat.prefill(self.model, ids, self.config, self.inputs, sampling=self._sampling), ids)

    def step(self, ids: torch.Tensor) -> torch.Tensor:
        """`ids` are the whole sequences, the newest token included. The logits are valid until the next step."""
        return self._logits(self._call(**compat.next_inputs(self.model, ids, self.inputs), return_dict=True), ids)

    def reorder(self, parents: torch.Tensor) -> None:
        key = compat.reordered_cache_key(self.inputs)
        if key is not None:
            self.inputs[key] = compat.reorder_cache(self.model, self.inputs[key], parents)

    def can_undo(self) -> bool:
        """Whether a step that follows at once is harmless if it turns out to lie past the end of the call."""
        return False

    def finish(self, undone: int) -> None:
        """Brings `cache` up to date, without the last `undone` steps."""
        assert not undone

    def close(self) -> None:
        """Called at the end of every call, whether it has succeeded or not."""

    @property
    def cache(self) -> Any:
        return self.inputs.get(compat.cache_key(self.inputs) or "")
