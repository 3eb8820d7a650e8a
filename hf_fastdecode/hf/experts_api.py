"""transformers' interface for MoE layers."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .as_shipped import home_of

_INTERFACE = "transformers.integrations.moe"
# What the experts interface calls on a layer of experts.
EXPERT_METHODS = ("_apply_gate", "_apply_post_expert_norm")


def chooses_experts(module: torch.nn.Module) -> bool:
    """Whether it is a layer of experts whose class transformers has decorated to have several implementations."""
    return home_of(type(module).forward) == _INTERFACE


@functools.cache
def experts_table() -> Any:
    return importlib.import_module(_INTERFACE).ALL_EXPERTS_FUNCTIONS


def experts_function(module: Any) -> Any:
    """None for the loop that each modeling file has."""
    return experts_table().get(module.config._experts_implementation)


class ExpertLayer(NamedTuple):
    up: tuple[torch.Tensor, torch.Tensor | None]  # (expert, outputs, inputs), and the bias
    down: tuple[torch.Tensor, torch.Tensor | None]
    is_gated: bool
    activate: Callable[[torch.Tensor], torch.Tensor]
    finish: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None  # takes each pair's result and expert


def expert_layer(module: Any) -> ExpertLayer:
    """What a module that `chooses_experts` promises to every implementation."""

    def bank(name: str) -> tuple[torch.Tensor, torch.Tensor | None]:
        weight, bias = getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None
        return weight.mT if module.is_transposed else weight, bias

    up, activate = ("gate_up_proj", module._apply_gate) if module.has_gate else ("up_proj", module.act_fn)
    finish = module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None
    return ExpertLayer(bank(up), bank("down_proj"), module.has_gate, activate, finish)
