"""Implements transformers' experts interface for a step, on the MoE kernels."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from ...fallbacks import UnsupportedStep
from ...hf import experts_api
from ...ops.experts import Gate
from ..formats import experts
from ..formats.reading import Unreadable
from ..observations import Observations
from ..step import Step
from ..wrappers import foreign_author
from .stand_ins import values_of
from .variants import agree, recall, spread_noise


def _gate_of(layer: experts.ExpertLayer, module: Any) -> Gate | None:
    """The kernel's gated activation that equals the layer's on random float32 inputs, if there is one."""
    both = spread_noise(layer.up.size).to(layer.up.weight.device)
    actual, numbers = layer.activate(both.clone()), {each for each in vars(module).values() if type(each) is float}
    for interleaved in (False, True):
        if layer.is_gated and (interleaved or not layer.up.is_transposed):  # or its loads would be narrow
            clamped = itertools.product({1.0, *numbers}, numbers, (0.0, 1.0))
            gates = [Gate(interleaved), Gate(interleaved, True), *(Gate(interleaved, False, *each) for each in clamped)]
            if found := next((each for each in gates if agree(actual, each(both))), None):
                return found
    return None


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
    tokens = len(hidden_states)
    if tokens != len(step.live) or not top_k_index.shape == top_k_weights.shape == (tokens, top_k_index.shape[-1]):
        raise UnsupportedStep("the experts are given other rows than the step's tokens")
    try:
        layer = experts.read(module)
        gate = recall(observations.moe_gates, key, lambda: _gate_of(layer, module))
        dtype = layer.up.weight.dtype if layer.up.quantisation is None else hidden_states.dtype
        inputs, chosen, shares = map(values_of, (hidden_states.to(dtype), top_k_index, top_k_weights))
        parts = experts.results_of_pairs(step.experts, layer, gate, inputs, chosen, shares, step.live, values_of)
    except Unreadable as error:
        raise UnsupportedStep(*error.args) from None
    return add_up(parts).to(hidden_states.dtype)
