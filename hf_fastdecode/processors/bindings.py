"""Lets a filter that is called on its own keep its launches and scratch memory from one call to the next.

Setting them up takes the host longer than the kernels run. They are kept outside the processor, so that it copies and
pickles as before, and they go when it does.
"""

import dataclasses
import operator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..ops import backend
from ..ops.devices import capturing
from ..ops.penalties import no_ids
from ..ops.sampling import run_stage
from ..ops.stage import Stage

_settings_of = operator.attrgetter(*(field.name for field in dataclasses.fields(Stage)))
_STATELESS = {"temperature", "top_k", "top_p", "min_p"}
_kept = WeakIdKeyDictionary()


def _can_keep(stage: Stage, device: torch.device) -> bool:
    plain = _STATELESS.issuperset(stage.steps) and all(type(getattr(stage, step)) is float for step in stage.steps)
    return plain and len(stage.passes()) == 1 and not capturing(device)


def run_for(owner: Any, stage: Stage, scores: torch.Tensor, ids: torch.Tensor | None, saturate: bool) -> torch.Tensor:
    """`run_stage`, on behalf of a processor."""
    device = scores.device
    chosen = backend.choose(device)
    if chosen.name != "triton" or not _can_keep(stage, device):
        return run_stage(stage, scores, no_ids(len(scores), device) if ids is None else ids, saturate=saturate)
    stream = torch.cuda.current_stream(device) if scores.is_cuda else None
    key = (_settings_of(stage), scores.shape, scores.dtype, stream)
    shelf = _kept.setdefault(owner, {})
    binding = shelf.pop(key, None)  # while it is out, another thread makes its own
    if binding is None:
        shelf.clear()
        scoring = chosen.ops.Scoring(stage, *scores.shape, device, finite_in=scores.dtype if saturate else None)
        binding = scoring, no_ids(len(scores), device)
    scoring, empty = binding
    result = scoring.write(scores, empty, scores.new_empty(scores.shape))
    shelf[key] = binding
    return result
