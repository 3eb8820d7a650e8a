"""Recurrent state with PyTorch ops. No graph can hold `States`, whose tensors change from step to step."""

from collections.abc import Callable
from typing import Any

import torch

from ...cache.states import StateSlots


class States:
    def __init__(self, rows: int) -> None:
        self._rows = rows

    def bind(self, slots: StateSlots) -> None:
        self._slots = slots

    def unbind(self) -> None:
        vars(self).pop("_slots", None)

    def load(self, index: int, is_new: bool = False) -> torch.Tensor:
        live = self._slots.new[index] if is_new else self._slots.old[index][self._slots.sources]
        return torch.cat([live, live.new_zeros(self._rows - len(live), *live.shape[1:])])

    def store(self, index: int, rows: torch.Tensor) -> None:
        self._slots.new[index].copy_(rows[: len(self._slots.sources)])

    def _step(self, index: int, update: Callable[..., Any], tensors: Any, **options: bool) -> torch.Tensor:
        with torch.autocast(tensors[0].device.type, enabled=False):
            wide = (each if each is None else each.float() for each in (self.load(index), *tensors))
            results, state = update(*wide, **options)
        self.store(index, state)
        return results.to(tensors[0].dtype)

    def convolve(self, index: int, *tensors: torch.Tensor | None, silu: bool) -> torch.Tensor:
        return self._step(index, convolve, tensors, silu=silu)

    def delta_rule(self, index: int, *tensors: torch.Tensor) -> torch.Tensor:
        return self._step(index, delta_rule, tensors)


def convolve(
    state: torch.Tensor, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *, silu: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes (row, channel, tap) and (row, channel). Returns the results and the new state."""
    window = torch.cat([state[..., 1:], inputs[..., None]], -1)
    results = (window * weight).sum(-1) + (0 if bias is None else bias)
    return results * results.sigmoid() if silu else results, window


def delta_rule(
    state: torch.Tensor,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    log_decays: torch.Tensor,
    rates: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes (row, head, key dim, value dim), three of (row, head, dim) and two of (row, head), and returns as above.

    There may be fewer heads of queries and keys than of values.
    """

    def unit(vectors: torch.Tensor) -> torch.Tensor:
        vectors = vectors.repeat_interleave(values.shape[1] // vectors.shape[1], 1)[..., None]
        return vectors / (vectors.square().sum(2, keepdim=True) + 1e-6).sqrt()

    queries, keys = unit(queries) / queries.shape[2] ** 0.5, unit(keys)
    faded = state * log_decays.exp()[..., None, None]
    state = faded + keys * (rates[..., None] * (values - (keys * faded).sum(2)))[:, :, None]
    return (queries * state).sum(2), state
