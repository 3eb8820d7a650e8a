"""PyTorch references of the kernels that `layers.py` and `projections.py` launch, with the same arguments."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from .dequantising import dequantised
from .experts import Gate
from .linear import Layer
from .norms import Norm


def normalise(
    parts: torch.Tensor,
    residual: torch.Tensor | None,
    norm: Norm,
    dtype: torch.dtype,
    gates: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    total = (parts[0] if len(parts) == 1 else parts.sum(0, dtype=torch.float32)).to(dtype)
    total = total if residual is None else (total + residual).to(dtype)
    out = norm(total)
    return (out if gates is None else gate(gates, out, gelu=False)).to(out_dtype or dtype), total


def gate(gates: torch.Tensor, ups: torch.Tensor, *, gelu: bool) -> torch.Tensor:
    return Gate(gelu=gelu)(torch.cat([gates, ups], -1).float()).to(gates.dtype)


def _product(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    dtype = torch.promote_types(inputs.dtype, weight.dtype)
    return functional.linear(inputs.to(dtype), weight.to(dtype)).float()


def _apply(inputs: torch.Tensor, layer: Layer) -> torch.Tensor:
    with torch.autocast(inputs.device.type, enabled=False):
        result = _product(inputs, layer.weight if layer.quantisation is None else dequantised(layer, torch.float32))
        for down, up, scale in layer.adapters:
            result += _product(_product(inputs, down), up) * scale
        return result if layer.bias is None else result + layer.bias


def project(inputs: torch.Tensor, layers: Sequence[Layer], dtype: torch.dtype) -> list[torch.Tensor]:
    return [_apply(inputs, layer).to(dtype) for layer in layers]


def project_in_parts(inputs: torch.Tensor, layer: Layer) -> torch.Tensor:
    return _apply(inputs, layer)[None]


def project_gated(inputs: torch.Tensor, gates: Layer, ups: Layer, dtype: torch.dtype, *, gelu: bool) -> torch.Tensor:
    return gate(*project(inputs, (gates, ups), dtype), gelu=gelu)
