"""Finds a step in which one token's result depends on the batch's other tokens, other than through attention.

Such a step would give other results once rows are padded, packed or dropped. So it is run twice, the second time with
one token's embedding set to NaN, and no other token's result may change. NaN passes through a product with zero, so
this also finds an adapter that does nothing until it has been trained.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from ...cache.states import Recurrence
from ...ops.experts import Gate, reference
from ...ops.linear import Layer
from ..attention import Query
from ..reasons import caller

TOKENS, _CHANGED = 5, 2  # Models seldom have another dimension of this size.


class PerTokenKernels:
    """Stands for the kernels in those runs. Each token's result depends on all of its own inputs, and on no others."""

    route = staticmethod(reference.route)

    def __init__(self, recurrence: Recurrence | None, rows: int, device: torch.device) -> None:
        self._states, self._rows, self._device = recurrence.states if recurrence else (), rows, device

    def attend(self, layer: int, query: Query) -> torch.Tensor:
        new = sum(each.values.mean((1, 2), keepdim=True) for each in (query.keys, query.values) if each is not None)
        return (query.queries.values[..., : query.shape[2]] + new).tanh().to(query.dtype).contiguous()

    def project(
        self, inputs: torch.Tensor, routes: torch.Tensor, layer: Layer, gate: Gate | None, shares: torch.Tensor | None
    ) -> torch.Tensor:
        pairs = inputs.mean(1).repeat(len(routes) // len(inputs)) + routes
        pairs = pairs if shares is None else pairs * shares.T.flatten()
        return reference.zeros_for(inputs, routes, layer, gate).add_(pairs.sin()[:, None])

    def load(self, index: int, is_new: bool = False) -> torch.Tensor:
        state = self._states[index]
        return torch.zeros(self._rows, *state.shape, dtype=state.dtype, device=self._device)

    def store(self, index: int, rows: torch.Tensor) -> None:
        pass


class _Result(NamedTuple):
    author: str
    vectors: torch.Tensor  # (row, token, size)


class _Recording(TorchFunctionMode):
    """Keeps each result that has a vector for every token."""

    def __init__(self, shape: torch.Size, nan_at: torch.Tensor | None) -> None:
        super().__init__()
        self._shape, self._nan_at = shape, nan_at
        self.results: list[_Result] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if type(result) is torch.Tensor and result.shape[:-1] == self._shape and result.is_floating_point():
            if function is torch.nn.functional.embedding and self._nan_at is not None:
                result = result.masked_fill(self._nan_at[..., None], torch.nan)
            self.results.append(_Result(caller(), result))
        return result


def _differences(first: list[_Result], second: list[_Result]) -> torch.Tensor:
    """For each result, whether the two runs differ at some token other than the changed one."""
    ours, theirs = (torch.cat([each.vectors.float() for each in run], 2).flatten(0, 1) for run in (first, second))
    differs = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
    differs[_CHANGED] = False
    return torch.stack([each.any() for each in differs.any(0).cpu().split([each.vectors.shape[2] for each in first])])


def code_that_mixes_rows(run: Callable[[torch.Tensor], Any], tokens: torch.Tensor) -> str | None:
    """Names the first function that mixes rows. `run` takes a step on `tokens`, of which there are `TOKENS`."""

    def record(tokens: torch.Tensor, nan_at: torch.Tensor | None = None) -> list[_Result]:
        with _Recording(tokens.shape, nan_at) as recording:
            run(tokens)
        return recording.results

    is_changed = torch.arange(TOKENS, device=tokens.device).view_as(tokens) == _CHANGED
    plain, changed = record(tokens), record(tokens.masked_fill(is_changed, 0), is_changed)
    if (differs := _differences(plain, changed)).any():
        differs &= ~_differences(plain, record(tokens))  # Some kernels round otherwise in each run.
    return plain[int(differs.byte().argmax())].author if differs.any() else None
