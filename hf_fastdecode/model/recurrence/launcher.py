"""Recurrent state on the kernels, which find it through a table on the device. A graph then serves any later call."""

import math

import numpy as np
import torch
import triton
import triton.language as tl

from ...cache.states import State, StateSlots
from ...kernels.language import INTERPRETED, ceil_div
from ...kernels.launch import Launch, Size, extent
from ...kernels.model import recurrence as kernels
from ...ops.device_profile import profile_of
from ...ops.devices import upload

_CELLS = 4096  # of the delta rule's state, in one program


def _heads(vectors: torch.Tensor, block: int) -> kernels.Heads:
    vectors = vectors if vectors.stride(2) == 1 else vectors.contiguous()
    strides = map(extent, vectors.stride()[:2])
    return kernels.Heads(vectors, *strides, *map(tl.constexpr, (*vectors.shape[1:], block)))


class States:
    """It keeps no slots alive. `convolve` and `delta_rule` store a new state, and return their references' results."""

    def __init__(self, states: tuple[State, ...], rows: int, device: torch.device) -> None:
        self._states, self._rows, self._device = states, rows, device
        self._overlaps = profile_of(device).overlaps
        self._addresses = torch.zeros(len(states), 2, dtype=torch.int64, device=device)
        self._sources, self._live = self._addresses.new_full((rows,), -1), 0
        self._stored = {each.dtype: torch.empty(1, dtype=each.dtype, device=device) for each in states}

    def bind(self, slots: StateSlots) -> None:
        addresses = [(old.data_ptr(), new.data_ptr()) for old, new in zip(slots.old, slots.new, strict=True)]
        self._addresses.copy_(upload(np.array(addresses, np.int64), self._device))
        if len(slots.sources) < self._live:
            self._sources.fill_(-1)
        self._live = len(slots.sources)
        self._sources[: self._live].copy_(slots.sources)

    def unbind(self) -> None:
        pass

    def _slots(self, index: int) -> kernels.Slots:
        state = self._states[index]
        size = tl.constexpr(math.prod(state.shape))
        return kernels.Slots(self._addresses[index], self._sources, size, self._stored[state.dtype])

    def _copy(self, index: int, rows: torch.Tensor, *, is_new: bool, stores: bool) -> torch.Tensor:
        grid = (self._rows, ceil_div(rows[0].numel(), kernels.COPIED.value))
        Launch(kernels.copy_state, self._device, grid)(self._slots(index), rows, is_new, stores)
        return rows

    def load(self, index: int, is_new: bool = False) -> torch.Tensor:
        state = self._states[index]
        rows = torch.empty(self._rows, *state.shape, dtype=state.dtype, device=self._device)
        return self._copy(index, rows, is_new=is_new, stores=False)

    def store(self, index: int, rows: torch.Tensor) -> None:
        self._copy(index, rows.contiguous(), is_new=True, stores=True)

    def convolve(
        self, index: int, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *, silu: bool
    ) -> torch.Tensor:
        inputs, taps = inputs if inputs.stride(1) == 1 else inputs.contiguous(), weight.shape[1]
        out, overlaps = inputs.new_empty(inputs.shape), self._overlaps
        grid = (self._rows, ceil_div(len(weight), kernels.CHANNELS.value))
        Launch(kernels.convolve, self._device, grid, size=Size(4, overlaps=overlaps))(
            *(self._slots(index), inputs, extent(inputs.stride(0)), weight, bias, out),
            *(tl.constexpr(taps), tl.constexpr(triton.next_power_of_2(taps)), silu, overlaps),
        )
        return out

    def delta_rule(
        self,
        index: int,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        log_decays: torch.Tensor,
        rates: torch.Tensor,
    ) -> torch.Tensor:
        height, (_, heads, dim) = triton.next_power_of_2(keys.shape[2]), values.shape
        width = min(triton.next_power_of_2(dim), 64 if INTERPRETED else max(_CELLS // height, 4))
        out, overlaps = queries.new_empty(values.shape), self._overlaps
        grid = (self._rows, heads * ceil_div(dim, width))
        Launch(kernels.delta_rule, self._device, grid, size=Size(4, overlaps=overlaps))(
            *(self._slots(index), _heads(queries, height), _heads(keys, height), _heads(values, width)),
            *(log_decays.contiguous(), rates.contiguous(), out, overlaps),
        )
        return out
