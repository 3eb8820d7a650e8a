"""transformers' interface for MoE layers."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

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


def parts_of(module: Any) -> tuple[str, str, Callable[..., torch.Tensor], Callable[..., torch.Tensor] | None]:
    """What a module that `chooses_experts` promises to every implementation.

    That is the names of its two weights, its activation, and any function of each pair's result and expert.
    """
    up, activate = ("gate_up_proj", module._apply_gate) if module.has_gate else ("up_proj", module.act_fn)
    finish = module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None
    return up, "down_proj", activate, finish
