"""Undoes the repetition of a call's inputs, so that the model takes each prompt once for all its beams or samples."""

import itertools
from typing import Any

import numpy as np
import torch

from ..cache import stock_caches
from ..hf import loops
from .inputs import Names

_MODALITIES = ("image", "video", "audio")


class _Inseparable(Exception):
    pass


def _placeholders(model: Any, ids: torch.Tensor, modality: str) -> torch.Tensor | None:
    """How many each row has."""
    token = getattr(model.config, f"{modality}_token_id", None)
    return None if token is None else (ids == token).sum(1)


def _features(output: Any, placeholders: torch.Tensor | None, count: int) -> Any:
    """An encoder's output with an entry for each image, in the order of the rows."""
    if placeholders is None or output.get("pooler_output") is None:
        raise _Inseparable
    ends, row_ends = list(itertools.accumulate(map(len, output.pooler_output))), placeholders.cumsum(0).tolist()
    if ends[-1:] != row_ends[-1:] or not set(row_ends) <= {0, *ends}:
        raise _Inseparable
    kept = np.flatnonzero(np.searchsorted(row_ends, ends) % count == 0).tolist()

    def deduplicated(entries: Any) -> Any:
        return entries[kept] if isinstance(entries, torch.Tensor) else [entries[index] for index in kept]

    changes = {"pooler_output": deduplicated(output.pooler_output)}
    if (layers := output.get("deepstack_features")) is not None:
        changes["deepstack_features"] = list(map(deduplicated, layers))
    return type(output)(**dict(output) | changes)


def _has_one_for_each_row(model: Any, ids: torch.Tensor) -> bool:
    """With as many images as prompts, stock repeats each for one prompt's rows, even if another prompt has it."""
    counts = (_placeholders(model, ids, modality) for modality in _MODALITIES)
    return all(each is None or each.all() or not each.any() for each in counts)


def _every(count: int, value: Any, rows: int) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if len(value) != rows:
        raise _Inseparable
    return value[::count].contiguous()


def first_rows(
    model: Any, inputs: dict[str, Any], given: dict[str, Any], names: Names, ids: torch.Tensor, count: int
) -> dict[str, Any] | None:
    """The inputs with one row per prompt, or None if those cannot be told. `given` are the caller's own."""
    if count == 1:
        return dict(inputs)
    repeats_in_its_own_way = loops.overrides(model, loops.REPEAT)

    def deduplicated(name: str, value: Any) -> Any:
        if name == names.cache:
            return stock_caches.first_rows(value, count)
        if name == "encoder_outputs" and value is not None:
            return type(value)(**{field: _every(count, each, len(ids)) for field, each in value.items()})
        if name == "mm_encoder_outputs" and value:
            return {
                kind: each and _features(each, _placeholders(model, ids, kind), count) for kind, each in value.items()
            }
        if not isinstance(value, torch.Tensor):
            return value
        if name in (names.mask, names.positions):
            return value[..., ::count, :].contiguous()
        if repeats_in_its_own_way and isinstance(given.get(name), torch.Tensor):
            return given[name]
        if value.is_floating_point() and not _has_one_for_each_row(model, ids):
            raise _Inseparable
        return _every(count, value, len(ids))

    try:
        return {name: deduplicated(name, value) for name, value in inputs.items()}
    except _Inseparable:
        return None
