"""Implements transformers' experts interface for a step, on the MoE kernels."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from ...fallbacks import UnsupportedStep
from ...hf import experts_api
from ...ops.experts import Bank, Gate
from ..observations import Observations
from ..step import Step
from ..wrappers import foreign_author
from .stand_ins import values_of
from .variants import agree, recall, spread_noise


def _gate_of(layer: experts_api.ExpertLayer, module: Any) -> Gate | None:
    """The kernel's gated activation that equals the layer's on random float32 inputs, if there is one."""
    both = spread_noise(layer.up[0].shape[1]).to(layer.up[0].device)
    actual, numbers = layer.activate(both.clone()), {each for each in vars(module).values() if type(each) is float}
    for interleaved in (False, True):
        if layer.is_gated and (interleaved or layer.up[0].is_contiguous()):  # or its loads would be narrow
            clamped = itertools.product({1.0, *numbers}, numbers, (0.0, 1.0))
            gates = [Gate(interleaved), Gate(interleaved, True), *(Gate(interleaved, False, *each) for each in clamped)]
            if found := next((each for each in gates if agree(actual, each(both))), None):
                return found
    return None


def _bank(weight: torch.Tensor, bias: torch.Tensor | None, inputs: torch.Tensor) -> Bank:
    if (
        weight.ndim != 3
        or weight.shape[2] != inputs.shape[1]
        or not (weight.is_contiguous() or weight.mT.is_contiguous())
    ):
        raise UnsupportedStep("the experts' weights are laid out in a way that the kernel does not know")
    return Bank(weight, bias)


def moe_forward(
    step: Step,
    observations: Observations,
    key: Any,
    add_up: Callable[[torch.Tensor], torch.Tensor],
    module: Any,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    """The forward of an MoE layer's experts. `key` tells the layers apart, and `add_up` sums over a first dimension."""
    if (function := experts_api.experts_function(module)) and (culprit := foreign_author(function)):
        raise UnsupportedStep(f"the experts' implementation is `{culprit}`", "use transformers' own")
    if any(type(each) not in (torch.nn.Parameter, torch.Tensor) for each in module.parameters(recurse=False)):
        raise UnsupportedStep("the experts' weights are quantised, and their kernel reads only plain ones")
    layer = experts_api.expert_layer(module)
    tokens, dtype = len(hidden_states), layer.up[0].dtype
    gate = recall(observations.moe_gates, key, lambda: _gate_of(layer, module))
    if tokens != len(step.live) or not top_k_index.shape == top_k_weights.shape == (tokens, top_k_index.shape[-1]):
        raise UnsupportedStep("the experts are given other rows than the step's tokens")

    experts = step.experts
    inputs, chosen, shares = map(values_of, (hidden_states.to(dtype), top_k_index, top_k_weights))
    with torch._C.DisableTorchFunction():
        routes = experts.route(chosen, step.live, len(layer.up[0]))
        inner = experts.project(inputs, routes, _bank(*layer.up, inputs), gate, None)
    inner = values_of(layer.activate(inner).to(dtype)) if gate is None else inner
    with torch._C.DisableTorchFunction():
        parts = experts.project(inner, routes, _bank(*layer.down, inner), None, None if layer.finish else shares)
    if layer.finish:
        parts = layer.finish(parts, top_k_index.T.flatten()) * top_k_weights.T.reshape(-1, 1)
    return add_up(parts.unflatten(0, (-1, tokens))).to(hidden_states.dtype)
