"""Runs the stage of a processor that is called on its own."""

import functools
from collections.abc import Hashable
from typing import Any

import torch

from ..ops.bindings import key_of, may_keep_counts, run_bound
from ..ops.devices import global_generator
from ..ops.sampling import bind_stage
from ..ops.stage import Stage


def _key(stage: Stage, scores: torch.Tensor, *, is_own: bool) -> Hashable | None:
    """A fused processor's stage is one object until a setting changes, and its tensors but a dense bias are copies."""
    key = key_of(*stage.settings.values(), *stage.steps) or (stage if is_own else None)
    if stage.logit_bias is not None and stage.logit_bias.dense is not None:
        return None
    is_large = stage.counts or stage.dry_multiplier is not None or stage.logit_bias is not None
    if is_large and not may_keep_counts(scores):
        return None
    return key if stage.xtc_probability is None else (key, global_generator(scores.device).initial_seed())


def run_for(owner: Any, stage: Stage, scores: torch.Tensor, ids: torch.Tensor | None, *, is_own: bool) -> torch.Tensor:
    """A stage that is not read from stock's settings keeps finite scores finite."""
    bind = functools.partial(bind_stage, stage, scores, saturate=is_own)
    return run_bound(owner, _key(stage, scores, is_own=is_own), bind, scores, ids)
