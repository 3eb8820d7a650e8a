"""A stage's settings for some of a call's rows, or for the rows of several calls."""

from collections.abc import Hashable
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch

from ..ops.bindings import key_of
from ..ops.devices import per_row, upload
from ..ops.stage import AtLength, Bias, Constraint, Source, Stage

_BY_ROW = {"repetition_penalty", "prompt_ignore_length", "presence_penalty", "frequency_penalty", "count_from"}
_BY_ROW |= {"min_length", "temperature", "top_k", "top_p", "min_p"}


def _pick(values: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    return values[upload(rows, values.device)]


def _pick_bias(bias: Bias, rows: np.ndarray) -> Bias:
    assert bias.rows is not None
    if bias.dense is not None:
        return Bias(dense=_pick(bias.dense, rows // (bias.rows // len(bias.dense))), rows=len(rows))
    return Bias(sparse=tuple(bias.sparse[each] for each in rows // (bias.rows // len(bias.sparse))), rows=len(rows))


def _are_whole_runs(rows: np.ndarray, size: int) -> bool:
    return np.array_equal(rows, (rows[::size, None] // size * size + np.arange(size)).ravel())


def _picked(value: Any, rows: np.ndarray, total: int) -> Any:
    if isinstance(value, Source):
        return Source(_pick(value.for_rows(total), rows))
    if isinstance(value, Constraint) and value.together and not _are_whole_runs(rows, value.together):
        return value._replace(together=1)
    if isinstance(value, torch.Tensor) and value.ndim:
        return _pick(value, rows)
    if isinstance(value, Bias) and value.rows is not None:
        return _pick_bias(value, rows)
    if isinstance(value, AtLength) and isinstance(value.length, np.ndarray):
        return value._replace(length=value.length[rows])
    return value


def stage_for(stage: Stage, rows: np.ndarray, total: int) -> Stage:
    """The same work on some of `total` rows."""
    return Stage(**{field.name: _picked(getattr(stage, field.name), rows, total) for field in fields(Stage)})


def merge_key(stage: Stage) -> Hashable | None:
    """Stages with equal keys differ only in numbers that the kernels can read by row. None equals no other."""
    return key_of(tuple(stage.settings), *(value for name, value in stage.settings.items() if name not in _BY_ROW))


def merged(stages: list[Stage], rows: list[int]) -> Stage:
    """One stage for all their rows. They have one `merge_key`."""
    changes = {}
    for name in _BY_ROW.intersection(stages[0].settings):
        values = [getattr(each, name) for each in stages]
        if any(isinstance(each, torch.Tensor) for each in values) or len(set(values)) > 1:
            host = torch.device("cpu")
            changes[name] = torch.cat([per_row(*each, host, torch.float64) for each in zip(values, rows, strict=True)])
    return replace(stages[0], **changes)  # type: ignore[arg-type]
