"""Launches the kernels that replace small layers. Their references are the models' own modules."""

import torch
import triton
import triton.language as tl

from ..kernels.language import ceil_div
from ..kernels.launch import Launch, Size, extent
from ..kernels.model import layers as kernels
from .device_profile import profile_of
from .norms import Norm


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
    out_dtype: torch.dtype | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the norm of `parts.sum(0)` plus any `residual`, and that sum. Both are in `dtype` by default.

    The norm is multiplied by the SiLU of any `gates`.
    """
    size, out = parts.shape[-1], parts.new_empty(parts.shape[1:], dtype=out_dtype or dtype)
    is_whole = residual is None and len(parts) == 1 and parts.dtype == dtype
    total = None if is_whole else torch.empty_like(out, dtype=dtype)
    residual, gates = (None if each is None else each.contiguous() for each in (residual, gates))
    bias = None if norm.bias is None else norm.bias.contiguous()[None]
    block, overlaps = triton.next_power_of_2(size), profile_of(out.device).overlaps
    warps = max(min(block // 256, 16), 1)
    launch = Launch(kernels.normalise, out.device, (out.numel() // size, 1), size=Size(warps, overlaps=overlaps))
    rows = kernels.Rows(*map(tl.constexpr, (len(parts), size, block, norm.centred, overlaps)))
    launch(parts.contiguous(), residual, gain_of(norm), bias, gates, total, out, float(norm.epsilon), rows)
    return out, parts[0] if total is None else total


def gate(gates: torch.Tensor, ups: torch.Tensor, *, gelu: bool) -> torch.Tensor:
    shape, size = gates.shape, gates.shape[-1]
    gates, ups = ((each if each.stride(-1) == 1 else each.contiguous()).reshape(-1, size) for each in (gates, ups))
    out, overlaps = gates.new_empty(gates.shape), profile_of(gates.device).overlaps
    launch = Launch(kernels.gate, out.device, (len(out), ceil_div(size, 1024)), size=Size(4, overlaps=overlaps))
    launch(gates, ups, out, extent(gates.stride(0)), extent(ups.stride(0)), extent(size), gelu, overlaps)
    return out.view(shape)
