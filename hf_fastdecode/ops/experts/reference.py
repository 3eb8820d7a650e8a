"""MoE with PyTorch ops, one expert at a time. It reads the routing on the host, so no graph can hold it."""

import torch

from ..dequantising import dequantised
from ..linear import Layer
from . import Gate


def route(chosen: torch.Tensor, live: torch.Tensor, experts: int) -> torch.Tensor:
    """Each pair's expert, or -1."""
    return chosen.where(live[:, None].bool() & (chosen < experts), -1).T.flatten()


def zeros_for(inputs: torch.Tensor, routes: torch.Tensor, layer: Layer, gate: Gate | None) -> torch.Tensor:
    return inputs.new_zeros(len(routes), layer.size // (1 if gate is None else 2))


def project(
    inputs: torch.Tensor, routes: torch.Tensor, layer: Layer, gate: Gate | None, shares: torch.Tensor | None
) -> torch.Tensor:
    out = zeros_for(inputs, routes, layer, gate)
    with torch.autocast(inputs.device.type, enabled=False):
        for expert in routes[routes >= 0].unique().tolist():
            (pairs,) = (routes == expert).nonzero(as_tuple=True)
            own = layer.of_expert(expert)
            bias = None if own.bias is None else own.bias.to(inputs.dtype)
            results = torch.nn.functional.linear(inputs[pairs % len(inputs)], dequantised(own, inputs.dtype), bias)
            results = results if gate is None else gate(results)
            out[pairs] = results if shares is None else (results * shares.T.flatten()[pairs, None]).to(out.dtype)
    return out
