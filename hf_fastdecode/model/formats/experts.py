"""The weights of an MoE layer in any format, and its forward on the MoE kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...hf import experts_api, quantisers
from ...ops.experts import Experts, Gate
from ...ops.linear import Layer
from . import fine_grained
from .reading import Unreadable
from .repacking import Repacked, holds_repacked, runs_own_experts

_UNKNOWN_LAYOUT = "the experts' weights are laid out in a way that the kernel does not know"


class ExpertLayer(NamedTuple):
    up: Layer
    down: Layer
    is_gated: bool
    activate: Callable[[torch.Tensor], torch.Tensor]
    finish: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None  # takes each pair's result and expert


def _bank(module: Any, name: str) -> Layer:
    weight, bias = getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None
    if type(weight) is Repacked:
        return weight.layer._replace(bias=bias)
    if type(weight) not in (torch.nn.Parameter, torch.Tensor):
        raise Unreadable(
            f"the experts' weights are quantised as a {type(weight).__name__}, which their kernel cannot read"
        )
    if quantisers.is_in_fp8(module) and weight.itemsize == 1:
        return fine_grained.layer_of(weight, getattr(module, f"{name}_scale_inv"), bias, module.block_size)
    weight = weight.mT if module.is_transposed else weight
    if weight.ndim != 3 or not (weight.is_contiguous() or weight.mT.is_contiguous()):
        raise Unreadable(_UNKNOWN_LAYOUT)
    return Layer(weight, bias)


def read(module: Any) -> ExpertLayer:
    """Of a module that `chooses_experts`. Raises `Unreadable`."""
    up, down, activate, finish = experts_api.parts_of(module)
    return ExpertLayer(_bank(module, up), _bank(module, down), module.has_gate, activate, finish)


def are_packed(module: Any) -> bool:
    """Whether it is a layer of quantised experts that runs transformers' own code."""
    is_packed = "down_proj" in module._parameters and (quantisers.is_in_fp8(module) or holds_repacked(module))
    return is_packed and runs_own_experts(module)


def results_of_pairs(
    kernels: Experts,
    layer: ExpertLayer,
    gate: Gate | None,
    inputs: torch.Tensor,
    chosen: torch.Tensor,
    shares: torch.Tensor,
    live: torch.Tensor,
    values_of: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor,
) -> torch.Tensor:
    """As (choice, token, size). With no `gate` the layer's own activation runs."""

    def project(inputs: torch.Tensor, bank: Layer, gate: Gate | None, shares: torch.Tensor | None) -> torch.Tensor:
        if inputs.shape[1] != bank.depth:
            raise Unreadable(_UNKNOWN_LAYOUT)
        with torch._C.DisableTorchFunction():
            return kernels.project(inputs, routes, bank, gate, shares)

    with torch._C.DisableTorchFunction():
        routes = kernels.route(chosen, live, len(layer.up.weight))
    inner = project(inputs, layer.up, gate, None)
    inner = values_of(layer.activate(inner).to(inputs.dtype)) if gate is None else inner
    parts = project(inner, layer.down, None, None if layer.finish else shares)
    if layer.finish:
        parts = layer.finish(parts, chosen.T.flatten()) * shares.T.reshape(-1, 1)
    return parts.unflatten(0, (-1, len(inputs)))
