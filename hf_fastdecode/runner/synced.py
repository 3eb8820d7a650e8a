"""The forward under `synced_gpus`, where every rank must call the model equally often, as sharded weights need."""

from typing import Any

import torch

from ..hf import loops
from .eager import Forward


class SyncedForward(Forward):
    """It makes stock's collective calls in stock's order, so other ranks may run stock's loop."""

    def _any_rank_goes_on(self, ids: torch.Tensor, *, has_ended: bool = False) -> bool:
        return loops.any_rank_goes_on(self.model, has_ended, ids.device)

    def prefill(self, ids: torch.Tensor) -> torch.Tensor:
        if is_first := loops.prefills_in_the_loop():
            self._any_rank_goes_on(ids)
        logits = super().prefill(ids)
        if not is_first:
            self._any_rank_goes_on(ids)
        return logits

    def _decode(self, ids: torch.Tensor) -> Any:
        self._any_rank_goes_on(ids)
        return super()._decode(ids)

    def wait_for_other_ranks(self, ids: torch.Tensor) -> None:
        while self._any_rank_goes_on(ids, has_ended=True):
            self.inputs = loops.carry_over(self.model, super()._decode(ids), self.inputs)
