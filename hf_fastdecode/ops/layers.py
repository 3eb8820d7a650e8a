"""Launches the kernels that replace small layers. Their references are the models' own modules."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ..kernels.launch import INTERPRETED, Launch, Size, can_overlap, ceil_div, extent
from ..kernels.model import layers as kernels
from ..kernels.model import projection
from .devices import multiprocessors
from .norms import Norm

_PREFETCHED = 2**22  # bytes of weights: what arrives while the kernel before ends
# On one row the assembler would space the loads out to save registers. Allowed so many, it issues them together.
_REGISTERS = 96
Weights = tuple[torch.Tensor, torch.Tensor | None]  # a linear layer's weight and bias, both contiguous


def gain_of(norm: Norm | None) -> kernels.Gain:
    if norm is None or norm.weight is None:
        return kernels.Gain(None, False, False)
    return kernels.Gain(norm.weight.contiguous()[None], norm.around_one, norm.rounds_first)


def normalise(
    parts: torch.Tensor,
    residual: torch.Tensor | None,
    norm: Norm,
    dtype: torch.dtype,
    gates: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the norm of `parts.sum(0)` plus any `residual`, and that sum, both in `dtype`.

    The norm is multiplied by the SiLU of any `gates`.
    """
    size, out = parts.shape[-1], parts.new_empty(parts.shape[1:], dtype=dtype)
    total = None if residual is None and len(parts) == 1 and parts.dtype == dtype else torch.empty_like(out)
    residual, gates = (None if each is None else each.contiguous() for each in (residual, gates))
    bias = None if norm.bias is None else norm.bias.contiguous()[None]
    block, overlaps = triton.next_power_of_2(size), can_overlap(out.device)
    warps = max(min(block // 256, 16), 1)
    launch = Launch(kernels.normalise, out.device, (out.numel() // size, 1), size=Size(warps, overlaps=overlaps))
    rows = kernels.Rows(*map(tl.constexpr, (len(parts), size, block, norm.centred, overlaps)))
    launch(parts.contiguous(), residual, gain_of(norm), bias, gates, total, out, float(norm.epsilon), rows)
    return out, parts[0] if total is None else total


def gate(gates: torch.Tensor, ups: torch.Tensor, *, gelu: bool) -> torch.Tensor:
    shape, size = gates.shape, gates.shape[-1]
    gates, ups = ((each if each.stride(-1) == 1 else each.contiguous()).reshape(-1, size) for each in (gates, ups))
    out, overlaps = gates.new_empty(gates.shape), can_overlap(gates.device)
    launch = Launch(kernels.gate, out.device, (len(out), ceil_div(size, 1024)), size=Size(4, overlaps=overlaps))
    launch(gates, ups, out, extent(gates.stride(0)), extent(ups.stride(0)), extent(size), gelu, overlaps)
    return out.view(shape)


def _blocks(rows: int, depth: int, *, wide: bool) -> tuple[int, int, int]:
    """A tile's outputs, stride and stages. They need at most 96 KiB of shared memory, which every supported GPU has."""
    if rows == 1:
        stride = max(min(triton.next_power_of_2(depth), 2048), 16)
        return 2 if stride == 2048 else 4, stride, 1
    if rows > 64:
        return 64, 64, 4
    if wide:
        return 64, 128, 4 if rows <= 32 else 3
    return 32, 128, 6 if rows <= 32 else 4


def _tile(inputs: torch.Tensor, size: int, *, wide: bool, most_parts: int = 1) -> projection.Tile:
    """For `size` outputs in all. `wide` tiles read the inputs less often, but there must be enough to fill the chip."""
    rows, depth = inputs.shape
    outputs, stride, stages = _blocks(rows, depth, wide=wide)
    parts = max(min(round(multiprocessors(inputs.device) * outputs / size), most_parts), 1)
    span = ceil_div(depth, parts * stride) * stride
    ahead = min(_PREFETCHED // (size * parts * inputs.itemsize) // 64 * 64, span)
    return projection.Tile(
        1 if rows == 1 else max(triton.next_power_of_2(rows), 16),
        512 if INTERPRETED else outputs,  # the interpreter pays for each program
        *(
            stride,
            stages,
            2 if rows == 1 and span == 2 * stride else None,
            span,
            depth,
            can_overlap(inputs.device),
            ahead,
        ),
        admits_early=depth <= size if rows == 1 else not wide,
    )


def _rows(inputs: torch.Tensor) -> torch.Tensor:
    return inputs.reshape(-1, inputs.shape[-1]).contiguous()


def _linear(weights: Weights, out: torch.Tensor) -> projection.Linear:
    weight, bias = weights
    shift = (weight[0], 0) if bias is None else (bias, len(bias))
    return projection.Linear(weight, *shift, out, extent(len(weight)))


def _launch(kernel: Any, tile: projection.Tile, sizes: list[int], rows: torch.Tensor, *arguments: Any) -> None:
    grid = (sum(ceil_div(size, tile.outputs) for size in sizes), ceil_div(tile.depth, tile.span))
    launch = Launch(kernel, rows.device, grid, size=Size(4, _REGISTERS if tile.rows == 1 else None, tile.overlaps))
    launch(rows, len(rows), *arguments, projection.Tile(*map(tl.constexpr, tile)))


def project(inputs: torch.Tensor, layers: Sequence[Weights]) -> list[torch.Tensor]:
    """Applies one to three layers. Like the two below, it takes at most 128 rows, or one row of float32."""
    rows, sizes = _rows(inputs), [len(weight) for weight, _ in layers]
    linears = [_linear(each, rows.new_empty(*inputs.shape[:-1], len(each[0]))) for each in layers]
    tile = _tile(rows, sum(sizes), wide=False)
    _launch(projection.project, tile, sizes, rows, *(linears * 3)[:3])  # no program gets a repeat
    return [each.out for each in linears]


def project_in_parts(inputs: torch.Tensor, layer: Weights) -> torch.Tensor:
    """The float32 result is to be added up along a new first dimension, which gives few outputs more programs."""
    rows, size = _rows(inputs), len(layer[0])
    tile = _tile(rows, size, wide=True, most_parts=4)
    out = rows.new_empty(ceil_div(tile.depth, tile.span), *inputs.shape[:-1], size, dtype=torch.float32)
    _launch(projection.project, tile, [size], rows, *[_linear(layer, out)] * 3)
    return out


def project_gated(inputs: torch.Tensor, gates: Weights, ups: Weights, *, gelu: bool) -> torch.Tensor:
    rows, size = _rows(inputs), len(gates[0])
    tile, out = _tile(rows, 2 * size, wide=True), rows.new_empty(*inputs.shape[:-1], size)
    apart = extent((ups[0].data_ptr() - gates[0].data_ptr()) // rows.itemsize)
    _launch(projection.project_gated, tile, [2 * size], rows, _linear(gates, out), _linear(ups, out), apart, gelu)
    return out
