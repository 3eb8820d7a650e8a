"""Runs the stage of a processor that is called on its own."""

from collections.abc import Hashable
from typing import Any

import torch

from ..ops.bindings import key_of, may_keep_counts, run_bound
from ..ops.sampling import bind_stage
from ..ops.stage import Stage


def _own_key(stage: Stage, scores: torch.Tensor) -> Hashable | None:
    """A fused processor's stage is one object until it is assigned to, and its tensors but a dense bias are copies."""
    bias = stage.logit_bias
    if bias is not None and bias.dense is not None:
        return None
    if (stage.counts or stage.dry_multiplier is not None or bias is not None) and not may_keep_counts(scores):
        return None
    return stage


def run_for(owner: Any, stage: Stage, scores: torch.Tensor, ids: torch.Tensor | None, *, is_own: bool) -> torch.Tensor:
    """A stage that is not read from stock's settings keeps finite scores finite."""
    key = _own_key(stage, scores) if is_own else key_of(*stage.settings.values(), *stage.steps)
    return run_bound(owner, key, lambda: bind_stage(stage, scores, saturate=is_own), scores, ids)
