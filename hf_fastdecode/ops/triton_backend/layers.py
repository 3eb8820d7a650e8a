"""Launches the kernels that stand in for small layers. Their twins are the models' own modules."""

import torch
import triton
import triton.language as tl

from ...kernels import layers as kernels
from ...kernels.launch import Launch, ceil_div, extent


def rms_norm(inputs: torch.Tensor, weight: torch.Tensor, epsilon: float, *, around_one: bool) -> torch.Tensor:
    size = inputs.shape[-1]
    rows, block = inputs.reshape(-1, size).contiguous(), triton.next_power_of_2(size)
    out = torch.empty_like(rows)
    launch = Launch(kernels.rms_norm, rows.device, (len(rows), 1), warps=max(min(block // 256, 16), 1))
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
