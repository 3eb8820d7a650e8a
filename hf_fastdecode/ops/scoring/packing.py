"""Packs a stage's numbers as the kernels take them."""

import torch

from ...kernels.language import INTERPRETED
from ...kernels.sampling.arguments import Settings
from ..devices import capturing, per_row, to_device
from ..stage import Stage, Value

_HOST = torch.device("cpu")


def _or(value: Value | None, neutral: float) -> Value:
    return neutral if value is None else value


def divisor_of(value: Value) -> Value:
    if INTERPRETED:
        return value
    return 1 / (value.double() if isinstance(value, torch.Tensor) else value)


def _zero_unless_it_cuts(top_k: Value, vocab: int) -> Value:
    if isinstance(top_k, torch.Tensor):
        return top_k.where((top_k >= 1) & (top_k < vocab), 0)
    return top_k if top_k < vocab else 0.0


def pack_settings(stage: Stage, greedy: bool | torch.Tensor, slots: int, vocab: int, device: torch.device) -> Settings:
    repetition, top_k = _or(stage.repetition_penalty, 1.0), _or(stage.top_k, 0.0)
    columns = [
        repetition,
        divisor_of(repetition),
        _or(stage.presence_penalty, 0.0),
        _or(stage.frequency_penalty, 0.0),
        divisor_of(_or(stage.temperature, 1.0)),
        _or(stage.min_length, 0.0),
        stage.prompt_ignore_length,
        stage.count_from,
        _zero_unless_it_cuts(top_k, vocab),
        _or(stage.top_p, 1.0),
        _or(stage.min_p, 0.0),
        greedy,
    ]
    tensors = [column for column in columns if isinstance(column, torch.Tensor)]
    if not tensors:
        return Settings._make([*map(float, columns), None])
    on_host = all(tensor.device == _HOST for tensor in tensors) and not capturing(device)
    table = torch.stack([per_row(column, slots, _HOST if on_host else device) for column in columns], 1)
    return Settings._make([0.0] * len(columns) + [to_device(table, device, torch.float32)])
