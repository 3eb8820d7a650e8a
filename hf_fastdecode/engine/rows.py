"""A stage's settings for some of a call's rows, which may be aligned on the right."""

from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch

from ..ops.devices import upload
from ..ops.stage import AtLength, Bias, Constraint, Source, Stage

_FROM_THE_START = ("prompt_ignore_length", "count_from")  # At 0 these need not move, since absent ids are skipped.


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


def moved_right(values: torch.Tensor, lags: np.ndarray, fill: int) -> torch.Tensor:
    """Each row moves by its lag, and loses what passes the last column."""
    columns = torch.arange(values.shape[1], device=values.device) - upload(lags, values.device)[:, None]
    return values.gather(1, columns.clamp(min=0)).masked_fill_(columns < 0, fill)


def _shifted(stage: Stage, lags: np.ndarray) -> Stage:
    changes: dict[str, Any] = {}
    for name in stage.columns:
        if isinstance(value := getattr(stage, name), torch.Tensor):
            changes[name] = value + upload(lags, value.device)
        elif value or name not in _FROM_THE_START:
            changes[name] = torch.from_numpy(lags + float(value))
    for name, value in vars(stage).items():
        if isinstance(value, AtLength):
            changes[name] = value._replace(length=value.length + lags)
    for name in ("uncounted", "dry_padding"):
        if (padding := getattr(stage, name)) is not None:
            changes[name] = moved_right(torch.nn.functional.pad(padding, (0, int(lags.max()))), lags, True)
    return replace(stage, **changes)


def stage_for(stage: Stage, rows: np.ndarray, lags: np.ndarray, total: int) -> Stage:
    """The same work on some of `total` rows, whose ids each stand `lags` columns further to the right."""
    stage = Stage(**{field.name: _picked(getattr(stage, field.name), rows, total) for field in fields(Stage)})
    return _shifted(stage, lags) if lags.any() else stage
