"""Lets a processor that is called on its own keep its launches and scratch memory between calls.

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
_PLAIN = {type(None), int, float, tuple}  # settings that compare by value, and that nobody can change in place
_kept = WeakIdKeyDictionary()


def run_for(owner: Any, stage: Stage, scores: torch.Tensor, ids: torch.Tensor | None, saturate: bool) -> torch.Tensor:
    """`run_stage`, on behalf of a processor."""
    device, settings = scores.device, _settings_of(stage)
    chosen = backend.choose(device)
    # Counts take five bytes for each score, which is too much to keep.
    keepable = _PLAIN.issuperset(map(type, settings)) and not stage.counts and len(stage.passes()) == 1
    if chosen.name != "triton" or not keepable or capturing(device):
        return run_stage(stage, scores, no_ids(len(scores), device) if ids is None else ids, saturate=saturate)
    from ..kernels.launch import current_stream  # which imports Triton

    key = (
        settings,
        scores.shape,
        scores.dtype,
        device,
        current_stream(device),
        torch.is_inference_mode_enabled(),
    )
    kept = _kept.get(owner)
    if kept is None:
        kept = _kept[owner] = {}
    binding = kept.pop(key, None)  # while it is out, another thread makes its own
    if binding is None:
        kept.clear()
        rows, vocab = scores.shape
        scoring = chosen.ops.Scoring(stage, rows, vocab, device, finite_in=scores.dtype if saturate else None)
        binding = scoring, no_ids(len(scores), device)
    scoring, empty = binding
    scoring.forget()
    result = scoring.write(scores, empty if ids is None else ids, scores.new_empty(scores.shape))
    kept[key] = binding
    return result
