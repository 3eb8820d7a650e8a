"""Launches the kernels that stand in for small layers. Their twins are the models' own modules."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ...kernels import layers as kernels
from ...kernels import projection
from ...kernels.launch import INTERPRETED, Launch, Size, ceil_div, extent


def rms_norm(inputs: torch.Tensor, weight: torch.Tensor, epsilon: float, *, around_one: bool) -> torch.Tensor:
    size = inputs.shape[-1]
    rows, block = inputs.reshape(-1, size).contiguous(), triton.next_power_of_2(size)
    out = torch.empty_like(rows)
    launch = Launch(kernels.rms_norm, rows.device, (len(rows), 1), size=Size(max(min(block // 256, 16), 1)))
    launch(rows, weight.contiguous()[None], out, float(epsilon), tl.constexpr(size), tl.constexpr(block), around_one)
    return out.view(inputs.shape)


def gate(gates: torch.Tensor, ups: torch.Tensor, *, gelu: bool) -> torch.Tensor:
    shape, size = gates.shape, gates.shape[-1]
    gates, ups = gates.reshape(-1, size), ups.reshape(-1, size)
    if gates.stride() != ups.stride() or gates.stride(1) != 1:
        gates, ups = gates.contiguous(), ups.contiguous()
    out = gates.new_empty(gates.shape)
    launch = Launch(kernels.gate, out.device, (len(out), ceil_div(size, 1024)))
    launch(gates, ups, out, extent(gates.stride(0)), extent(size), gelu)
    return out.view(shape)


def _tile(rows: int, depth: int) -> projection.Tile:
    """It needs at most 96 KiB of shared memory, which every supported GPU has."""
    if rows == 1:
        stride = max(min(triton.next_power_of_2(depth), 2048), 16)
        tile = projection.Tile(1, 2 if stride == 2048 else 4, stride, 1, depth)
    elif rows <= 64:
        tile = projection.Tile(max(triton.next_power_of_2(rows), 16), 32, 128, 6 if rows <= 32 else 4, depth)
    else:
        tile = projection.Tile(128, 64, 64, 4, depth)
    return tile._replace(outputs=512) if INTERPRETED else tile  # the interpreter pays for each program


def project(inputs: torch.Tensor, layers: Sequence[tuple[torch.Tensor, torch.Tensor | None]]) -> list[torch.Tensor]:
    """Applies one to three contiguous (weight, bias) pairs to at most 128 rows, or to one row of float32."""
    rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
    tile = _tile(*rows.shape)
    linears = []
    for weight, bias in layers:
        shift = (weight[0], 0) if bias is None else (bias, len(bias))
        linears.append(projection.Linear(weight, *shift, rows.new_empty(len(rows), len(weight)), len(weight)))
    launch = Launch(projection.project, rows.device, (sum(ceil_div(each.size, tile.outputs) for each in linears), 1))
    launch(rows, len(rows), *(linears * 3)[:3], projection.Tile(*map(tl.constexpr, tile)))  # no program gets a repeat
    return [each.out.view(*inputs.shape[:-1], -1) for each in linears]
