"""Recurrent state on the kernels, which find it through a table on the device. A graph then serves any later call."""

import math
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from ...cache.states import State, log_offsets_of, offsets_of
from ...kernels.language import INTERPRETED, ceil_div
from ...kernels.launch import Launch, Long, Size, extent
from ...kernels.model import recurrence as kernels
from ...kernels.model import replays, scans
from ...ops.device_profile import profile_of
from ...ops.devices import upload
from . import no_kernel

_CELLS = 4096  # of the delta rule's state, in one program
_SCANNED_CELLS, _CONVOLVED_CHANNELS = 1024, 64  # by one program of a prefill


def _heads(vectors: torch.Tensor, block: int) -> kernels.Heads:
    vectors = vectors if vectors.stride(2) == 1 else vectors.contiguous()
    strides = map(extent, vectors.stride()[:2])
    return kernels.Heads(vectors, *strides, *map(tl.constexpr, (*vectors.shape[1:], block)))


def _address(slot: torch.Tensor | None) -> int:
    return 0 if slot is None else slot.data_ptr()


class States:
    """It keeps no slots alive. Each rule stores the new states, and returns its reference's results."""

    def __init__(
        self,
        states: tuple[State, ...],
        tokens: int,
        blocks: int | None,
        device: torch.device,
        clock: torch.Tensor | None = None,
    ) -> None:
        self._states, self._rows, self._has_runs, self._device = states, tokens, blocks is not None, device
        self._overlaps = profile_of(device).overlaps
        count, fields, self._clock = blocks or tokens, kernels.FIELDS.value, clock
        self._tables = torch.zeros(count * (fields + 2), dtype=torch.int64, device=device)
        self._table, self._rings = self._tables[: count * fields].view(count, fields), self._tables[count * fields :]
        self._stored = {each.dtype: torch.empty(1, dtype=each.dtype, device=device) for each in states}

    def bind(self, blocks: list[Any], order: torch.Tensor | None) -> None:
        table, rings = np.zeros(self._table.shape, np.int64), np.zeros((len(self._table), 2), np.int64)
        table[: len(blocks)] = [(*each[:4], _address(each.source), _address(each.target)) for each in blocks]
        if self._clock is not None:
            rings[: len(blocks)] = [(each.log.data_ptr(), each.log.shape[0]) for each in blocks]
        self._tables.copy_(upload(np.concatenate([table.ravel(), rings.ravel()]), self._device))
        if order is not None:
            self._table[: len(order), kernels.SOURCE.value] = self._table[order, kernels.SOURCE.value]

    def unbind(self) -> None:
        pass

    def _slots(self, index: int) -> kernels.Slots:
        state, offset = self._states[index], Long(offsets_of(self._states)[index])
        return kernels.Slots(self._table, offset, tl.constexpr(math.prod(state.shape)), self._stored[state.dtype])

    def _logs(self, index: int, numbers: int) -> replays.Logs:
        """For entries of so many numbers."""
        if numbers > self._states[index].logged:
            raise no_kernel()
        offsets = log_offsets_of(self._states)
        return replays.Logs(self._rings, self._clock, Long(offsets[index]), Long(offsets[-1]))

    def _copy(self, index: int, rows: torch.Tensor, *, is_new: bool, stores: bool) -> torch.Tensor:
        grid = (self._rows, ceil_div(rows[0].numel(), kernels.COPIED.value))
        Launch(kernels.copy_state, self._device, grid)(self._slots(index), rows, is_new, stores)
        return rows

    def load(self, index: int, is_new: bool = False) -> torch.Tensor:
        if self._has_runs:
            raise no_kernel()
        state = self._states[index]
        rows = torch.empty(self._rows, *state.shape, dtype=state.dtype, device=self._device)
        return self._copy(index, rows, is_new=is_new, stores=False)

    def store(self, index: int, rows: torch.Tensor) -> None:
        if self._has_runs:
            raise no_kernel()
        self._copy(index, rows.contiguous(), is_new=True, stores=True)

    def convolve(
        self, index: int, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *, silu: bool
    ) -> torch.Tensor:
        inputs, taps = inputs if inputs.stride(1) == 1 else inputs.contiguous(), weight.shape[1]
        if self._clock is not None:
            out, grid = (
                inputs.new_empty(inputs.shape),
                (len(self._table), ceil_div(len(weight), replays.CHANNELS.value)),
            )
            width = triton.next_power_of_2(max(len(self._clock) // len(self._table), taps))
            Launch(replays.convolve_drafts, self._device, grid, size=Size(4, overlaps=self._overlaps))(
                *(self._slots(index), self._logs(index, len(weight)), inputs, extent(inputs.stride(0)), weight, bias),
                *(out, tl.constexpr(taps), tl.constexpr(width), silu, self._overlaps),
            )
            return out
        if self._has_runs:
            out, grid = inputs.new_zeros(inputs.shape), (len(self._table), ceil_div(len(weight), _CONVOLVED_CHANNELS))
            Launch(scans.convolve_blocks, self._device, grid)(
                *(self._slots(index), inputs, extent(inputs.stride(0)), weight, bias, out),
                *(tl.constexpr(taps), tl.constexpr(_CONVOLVED_CHANNELS), silu),
            )
            return out
        out, overlaps = inputs.new_empty(inputs.shape), self._overlaps
        grid = (self._rows, ceil_div(len(weight), kernels.CHANNELS.value))
        Launch(kernels.convolve, self._device, grid, size=Size(4, overlaps=overlaps))(
            *(self._slots(index), inputs, extent(inputs.stride(0)), weight, bias, out),
            *(tl.constexpr(taps), tl.constexpr(triton.next_power_of_2(taps)), silu, overlaps),
        )
        return out

    def _delta_rule_runs(self, index: int, *tensors: torch.Tensor) -> torch.Tensor:
        """Half-precision inputs are exact in TF32, and the state is rounded to it only as a factor."""
        (queries, keys, values, log_decays, rates), blocks, slots = tensors, len(self._table), self._slots(index)
        height, (_, heads, dim) = max(triton.next_power_of_2(keys.shape[2]), 16), values.shape
        width, own = 64 if INTERPRETED else 16, (_heads(queries, height), _heads(keys, height))
        is_exact = keys.dtype == torch.float32 or not profile_of(self._device).has_tensor_cores
        precision, size = tl.constexpr("ieee" if is_exact else "tf32"), Size(8 if is_exact else 4, fuses=True)
        solved, out = (
            keys.new_empty(blocks * heads, scans.SOLVED.value, dtype=torch.float32),
            queries.new_zeros(values.shape),
        )
        Launch(scans.solve_blocks, self._device, (blocks, heads), size=size)(
            slots, *own, log_decays.contiguous(), rates.contiguous(), solved, tl.constexpr(heads), precision
        )
        Launch(scans.delta_rule_runs, self._device, (blocks, heads * ceil_div(dim, width)), size=size)(
            slots, *own, _heads(values, width), solved, out, precision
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
        if self._has_runs and self._clock is None:
            return self._delta_rule_runs(index, queries, keys, values, log_decays, rates)
        height, (_, heads, dim) = triton.next_power_of_2(keys.shape[2]), values.shape
        width = min(triton.next_power_of_2(dim), 64 if INTERPRETED else max(_CELLS // height, 4))
        out, overlaps = queries.new_empty(values.shape), self._overlaps
        grid = (len(self._table), heads * ceil_div(dim, width))
        logs = () if self._clock is None else (self._logs(index, heads * (1 + keys.shape[2] + dim)),)
        kernel = replays.delta_rule_drafts if logs else kernels.delta_rule
        Launch(kernel, self._device, grid, size=Size(4, overlaps=overlaps))(
            *(self._slots(index), *logs, _heads(queries, height), _heads(keys, height), _heads(values, width)),
            *(log_decays.contiguous(), rates.contiguous(), out, overlaps),
        )
        return out

    def scan(self, index: int, *tensors: torch.Tensor) -> torch.Tensor:
        (inputs, _, decays, writes, _), channels = tensors, tensors[0].shape[1]
        groups, dim = writes.shape[1:]
        width = triton.next_power_of_2(dim)
        height = math.gcd(channels // groups, 1024 if INTERPRETED else min(max(_SCANNED_CELLS // width, 1), 32))
        sizes = map(tl.constexpr, (channels, groups, dim, height, width, decays.shape[1] < dim))
        out, scan = (
            inputs.new_zeros(inputs.shape, dtype=torch.float32),
            scans.Scan(*(each.contiguous() for each in tensors), *sizes),
        )
        logs = () if self._clock is None else (self._logs(index, 2 * channels + groups * dim),)
        kernel, grid = replays.scan_drafts if logs else scans.scan_runs, (len(self._table), channels // height)
        Launch(kernel, self._device, grid, size=Size(2, fuses=True))(self._slots(index), *logs, scan, out)
        return out
